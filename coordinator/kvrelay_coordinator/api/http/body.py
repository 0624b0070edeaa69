"""Turns the bytes of a body into JSON values, within limits that keep that quick."""

import json
from typing import Any

from kvrelay.errors import InvalidRequestError, RequestTooLargeError
from kvrelay_coordinator.api.http.fields import KINDS, Json, invalid

MAX_DEPTH = 128
# Parsing holds up the event loop, and so every stream, for a time that follows the count of values, not of bytes.
MAX_SEPARATORS = 1 << 21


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
