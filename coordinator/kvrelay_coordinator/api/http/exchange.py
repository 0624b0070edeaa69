"""One request and its response. The handler is cancelled, wherever it waits, if the client or the server leaves."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, Protocol

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.errors import CancelledError, InvalidRequestError, KvrelayError, RequestTooLargeError, UnavailableError
from kvrelay_common.limits import MAX_MESSAGE_BYTES
from kvrelay_coordinator.api.http import errors
from kvrelay_coordinator.api.http.body import parse
from kvrelay_coordinator.api.http.fields import Json

log = logging.getLogger(__name__)

PING_S = 1.0
UPLOAD_SILENCE_S = 60.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # else nginx holds the stream back
]

# ASCII, because some clients split a stream's lines at U+2028 and U+0085 too.
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def error_response(error: KvrelayError, headers: Mapping[str, str] | None = None, *, path: str = "") -> Response:
    """An error as a response, in the shape of the API that `path` belongs to."""
    return json_response(errors.body_on(path, error), error.http_status, {**errors.headers(error), **(headers or {})})


def event(value: object) -> str:
    return f"data: {encode(value)}\n\n"


def named_event(value: dict[str, Any]) -> str:
    return f"event: {value['type']}\n{event(value)}"


class Stream(Protocol):
    """Server-sent events, as one API spells them."""

    def events(self) -> AsyncGenerator[str, None]: ...

    def ping(self) -> str: ...

    def failure(self, error: KvrelayError) -> str: ...


class Exchange:
    """Runs one handler, and sends its response, its stream or its error."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send = Request(scope, receive), send
        self._cutoff = asyncio.timeout(None)
        self._helpers: list[asyncio.Task[None]] = []
        self._running = self._spoke = False
        self._stream: Stream | None = None
        self._request_id = ""

    def name(self, request_id: str) -> None:
        """Puts the request's id into the response's headers, whatever its status."""
        self._request_id = request_id

    @property
    def _id_headers(self) -> list[tuple[bytes, bytes]]:
        """OpenAI's SDKs read the first, and Anthropic's the second."""
        return [(name, self._request_id.encode()) for name in (b"x-request-id", b"request-id") if self._request_id]

    async def run(self, handler: "Handler") -> None:
        try:
            response = await self._handle(handler)
        except Exception as cause:
            error = self._explain(cause)
            if self._stream:
                await self._write(self._stream.failure(error))
            response = None if self._stream else error_response(error, path=self.request.scope["path"])
        if response is None:
            await self._send({"type": "http.response.body", "body": b""})
        else:
            response.raw_headers += self._id_headers
            await response(self.request.scope, self.request.receive, self._send)

    async def _handle(self, handler: "Handler") -> Response | None:
        async with self._cutoff:
            self._running = True
            try:
                return await handler(self)
            finally:
                self._running = False
                for helper in self._helpers:
                    helper.cancel()

    def _explain(self, cause: Exception) -> KvrelayError:
        if isinstance(cause, KvrelayError):
            return cause
        if self._cutoff.expired():  # if it was the client that left, nobody reads this
            return UnavailableError("the coordinator is stopping")
        log.error("request %s to %s failed", self._request_id or "-", self.request.scope["path"], exc_info=cause)
        return KvrelayError("the coordinator failed: see its log")

    def cut_off(self) -> None:
        if self._running and not self._cutoff.expired():
            self._cutoff.reschedule(0)

    async def body(self) -> Json:
        """Reads the body as JSON, whatever the content type, since curl calls every body a form."""
        too_large = RequestTooLargeError(f"the body has more than {MAX_MESSAGE_BYTES} bytes")
        if int(self.request.headers.get("content-length", 0)) > MAX_MESSAGE_BYTES:
            raise too_large
        if self.request.headers.get("content-encoding", "identity") != "identity":
            raise InvalidRequestError("a compressed body is not supported")
        data, loop = bytearray(), asyncio.get_running_loop()
        try:
            async with asyncio.timeout(UPLOAD_SILENCE_S) as silence:
                async for part in self.request.stream():
                    data += part
                    if len(data) > MAX_MESSAGE_BYTES:
                        raise too_large
                    silence.reschedule(loop.time() + UPLOAD_SILENCE_S)
        except ClientDisconnect:
            raise CancelledError("the client left") from None
        except TimeoutError:
            raise InvalidRequestError(f"the body stopped after {len(data)} bytes") from None
        self._helpers.append(asyncio.create_task(self._watch()))
        return parse(data)

    async def _watch(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        self.cut_off()

    @property
    def is_streaming(self) -> bool:
        return self._stream is not None

    async def stream(self, stream: Stream) -> None:
        headers = [*_STREAM_HEADERS, *self._id_headers]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._stream = stream
        self._helpers.append(asyncio.create_task(self._ping(stream)))
        async with aclosing(stream.events()) as events:
            async for text in events:
                await self._write(text)

    async def _write(self, events: str) -> None:
        self._spoke = True
        await self._send({"type": "http.response.body", "body": events.encode(), "more_body": True})

    async def _ping(self, stream: Stream) -> None:
        """Keeps a silent stream alive. It is a task of its own, so that no token pays for a timer."""
        while True:
            self._spoke = False
            await asyncio.sleep(PING_S)
            if not self._spoke:
                await self._write(stream.ping())


# Returns the response, or None after a stream.
Handler = Callable[[Exchange], Awaitable[Response | None]]


class Endpoint:
    """A handler as an ASGI application. Its exchanges are in `under_way` while they last."""

    def __init__(self, handler: Handler, under_way: set[Exchange]) -> None:
        self._handler, self._under_way = handler, under_way

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._under_way.add(exchange := Exchange(scope, receive, send))
        try:
            await exchange.run(self._handler)
        finally:
            self._under_way.remove(exchange)
