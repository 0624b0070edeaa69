"""Receives bodies and reads their JSON, within limits for each and for all of them together."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from kvrelay.errors import CancelledError, InvalidRequestError, OverloadedError, RequestTooLargeError
from kvrelay_common.limits import MAX_MESSAGE_BYTES
from kvrelay_coordinator.api.http.fields import KINDS, Json, invalid

T = TypeVar("T")

UPLOAD_SILENCE_S = 60.0
# Of all bodies whose requests are not admitted yet.
MAX_UPLOAD_BYTES = 256 << 20
# Such a body is always taken, so that large ones cannot shut out ordinary chats. It is read on the event loop.
_SMALL_BODY_BYTES = 512 << 10
MAX_DEPTH = 128
# Parsing holds up the event loop, and so every stream, for a time that follows the count of values, not of bytes.
MAX_SEPARATORS = 1 << 21


class Uploads:
    """What the uploads of one listener share."""

    def __init__(self) -> None:
        self.held_bytes = 0
        # One thread, so that only one large body at a time has its bytes, its values and its request in memory.
        self.reader = ThreadPoolExecutor(1, "bodies")


class Upload:
    """One request's body. Its bytes count against the limit for all uploads until `release`."""

    def __init__(self, request: Request, uploads: Uploads) -> None:
        self._request, self._uploads = request, uploads
        self._data, self._held_bytes = bytearray(), 0

    async def receive(self) -> None:
        """Waits for the whole body."""
        headers, loop = self._request.headers, asyncio.get_running_loop()
        _check_size(int(headers.get("content-length", 0)))
        if headers.get("content-encoding", "identity") != "identity":
            raise InvalidRequestError("a compressed body is not supported")
        try:
            async with asyncio.timeout(UPLOAD_SILENCE_S) as silence:
                async for part in self._request.stream():
                    self._add(part)
                    silence.reschedule(loop.time() + UPLOAD_SILENCE_S)
        except ClientDisconnect:
            raise CancelledError("the client left") from None
        except TimeoutError:
            raise InvalidRequestError(f"the body stopped after {self._held_bytes} bytes") from None

    def _add(self, part: bytes) -> None:
        self._held_bytes += len(part)
        self._uploads.held_bytes += len(part)
        _check_size(self._held_bytes)
        if self._held_bytes > _SMALL_BODY_BYTES and self._uploads.held_bytes > MAX_UPLOAD_BYTES:
            raise OverloadedError(f"the bodies that are being read have more than {MAX_UPLOAD_BYTES} bytes together")
        self._data += part

    async def read(self, reader: Callable[[Json], T]) -> T:
        """What `reader` makes of the body, which is JSON whatever its content type: curl calls every body a form."""
        if self._held_bytes <= _SMALL_BODY_BYTES:
            return reader(self._take_values())
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._uploads.reader, lambda: reader(self._take_values()))

    def _take_values(self) -> Json:
        data, self._data = self._data, bytearray()
        return parse(data)

    def release(self) -> None:
        """Stops counting the body. Safe to repeat."""
        self._uploads.held_bytes -= self._held_bytes
        self._data, self._held_bytes = bytearray(), 0


def _check_size(body_bytes: int) -> None:
    if body_bytes > MAX_MESSAGE_BYTES:
        raise RequestTooLargeError(f"the body has more than {MAX_MESSAGE_BYTES} bytes")


def parse(data: bytes | bytearray) -> Json:
    """Reads a JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_SEPARATORS:
        raise RequestTooLargeError(f"the body has more than {MAX_SEPARATORS} commas and opening brackets")
    try:
        values = json.loads(data)
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"the body is not UTF-8 text: byte {error.start} is not valid") from None
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    except ValueError:
        raise InvalidRequestError("the body has a number with too many digits") from None
    except RecursionError:
        raise InvalidRequestError(f"the body is nested more than {MAX_DEPTH} levels deep") from None
    if not isinstance(values, dict):
        raise InvalidRequestError(f"the body must be a JSON object, not {KINDS[type(values).__name__]}")
    for name, value in values.items():
        if isinstance(value, dict | list) and _is_too_deep(value):
            raise invalid(name[:200], f"is nested more than {MAX_DEPTH} levels deep")
    return values


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        if not (level := [child for child in children if type(child) is dict or type(child) is list]):
            return False
    return True
