"""Reads a JSON body. A value of the wrong type is an error that names its field; null is the same as no value."""

import json
import math
from typing import Any, TypeVar

from kvrelay.errors import InvalidRequestError, RequestTooLargeError

T = TypeVar("T")

MAX_DEPTH = 128
# Parsing holds up the event loop, and so every stream, for a time that follows the count of values, not of bytes.
MAX_SEPARATORS = 1 << 21
MAX_OBJECTS = 16_384

_KINDS = {
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
    type(None): "null",
}


def invalid(field: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} {problem}", field=field)


def typed(value: object, kind: type[T], field: str) -> T:
    if type(value) is not kind:
        raise invalid(field, f"must be {_KINDS[kind]}, not {_KINDS[type(value)]}")
    return value


def integer(value: object, field: str, bits: int = 32) -> int:
    # Some languages have only floats, and write 16 as 16.0.
    whole = typed(int(value) if isinstance(value, float) and value.is_integer() else value, int, field)
    if not -(1 << bits - 1) <= whole < 1 << bits - 1:
        raise invalid(field, f"does not fit a signed {bits}-bit integer")
    return whole


def number(value: object, field: str) -> float:
    real = float(integer(value, field, 64)) if type(value) is int else typed(value, float, field)
    if not math.isfinite(real):
        raise invalid(field, "must be a finite number")
    return real


def token_ids(value: object, field: str) -> list[int]:
    ids = typed(value, list, field)
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < 1 << 31:
        return ids
    return [integer(item, field) for item in ids]


class Fields:
    """A JSON object at `path` in the body."""

    def __init__(self, values: dict[str, Any], path: str = "") -> None:
        self._values, self._path = values, path

    def __contains__(self, name: str) -> bool:
        return self.raw(name) is not None

    @property
    def path(self) -> str:
        return self._path.removesuffix(".")

    def raw(self, name: str) -> Any:
        return self._values.get(name)

    def first(self, *names: str) -> str:
        """Which of a parameter's names the client used."""
        return next((name for name in names if name in self), names[0])

    def get(self, name: str, kind: type[T]) -> T | None:
        return typed(self.raw(name), kind, self._path + name) if name in self else None

    def require(self, name: str, kind: type[T]) -> T:
        if name not in self:
            raise invalid(self._path + name, "is missing")
        return typed(self.raw(name), kind, self._path + name)

    def flag(self, name: str, default: bool = False) -> bool:
        return self.require(name, bool) if name in self else default

    def integer(self, name: str, bits: int = 32) -> int | None:
        return integer(self.raw(name), self._path + name, bits) if name in self else None

    def number(self, name: str) -> float | None:
        return number(self.raw(name), self._path + name) if name in self else None

    def child(self, name: str) -> "Fields":
        return Fields(self.get(name, dict) or {}, f"{self._path}{name}.")

    def objects(self, name: str) -> list[dict[str, Any]]:
        items, field = self.get(name, list) or [], self._path + name
        if len(items) > MAX_OBJECTS:
            raise invalid(field, f"has more than {MAX_OBJECTS} entries")
        return [typed(item, dict, f"{field}[{index}]") for index, item in enumerate(items)]

    def children(self, name: str) -> list["Fields"]:
        return [Fields(item, f"{self._path}{name}[{index}].") for index, item in enumerate(self.objects(name))]

    def blocks(self, name: str) -> list["Fields"]:
        """Content: a list of typed blocks, or a string, which is one block of text."""
        if isinstance(text := self.raw(name), str):
            return [Fields({"type": "text", "text": text}, f"{self._path}{name}.")]
        return self.children(name)

    def unsupported(self, name: str, advice: str = "") -> InvalidRequestError:
        """For a string field that has a value which kvrelay does not know, or cannot honour."""
        return invalid(
            self._path + name, f"{self.require(name, str)[:40]!r} is not supported" + f": {advice}" * bool(advice)
        )


def parse(data: bytes) -> Fields:
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_SEPARATORS:
        raise RequestTooLargeError(f"the body has more than {MAX_SEPARATORS} commas and opening brackets")
    try:
        # Windows tools write a byte order mark, and some write UTF-16.
        values = json.loads(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"the body is not UTF-8 text: byte {error.start} is not valid") from None
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    except ValueError:
        raise InvalidRequestError("the body has a number with too many digits") from None
    except RecursionError:
        raise InvalidRequestError(f"the body is nested more than {MAX_DEPTH} levels deep") from None
    if not isinstance(values, dict):
        raise InvalidRequestError(f"the body must be a JSON object, not {_KINDS[type(values)]}")
    for name, value in values.items():
        if isinstance(value, dict | list) and _is_too_deep(value):
            raise invalid(name[:200], f"is nested more than {MAX_DEPTH} levels deep")
    return Fields(values)


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        if not (level := [child for child in children if type(child) is dict or type(child) is list]):
            return False
    return True
