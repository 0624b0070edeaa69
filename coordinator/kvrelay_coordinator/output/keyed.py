"""Reads arguments that are written one by one between markers, and passes them on as a JSON object.

A string has no quotes there, so the tool's schema decides a value's type wherever the markers do not.
"""

import functools
import json
import os.path
from collections.abc import Callable
from typing import Any

from kvrelay.v1.worker_pb2 import AnswerForm, KeyedArguments, Notation
from kvrelay_common import json_schemas
from kvrelay_common.answer_forms import KEY_BLANK, value_enders
from kvrelay_common.json_schemas import Shape
from kvrelay_coordinator.output.cursor import Cursor, Reading
from kvrelay_coordinator.output.values import MAX_KEY, ValueReader, as_json, as_string

_MAX_DEPTH = 64
# Where no value shows between two marks, the first of these that the schema allows is meant.
_EMPTY_VALUES = {"null": "null", "string": '""', "array": "[]", "object": "{}"}


@functools.lru_cache(maxsize=64)
def _read_schema(text: str) -> tuple[Any, list[Shape]]:
    root = json.loads(text or "{}")
    return root, json_schemas.shapes(root, root)


class KeyedReader:
    """Reads one call's arguments. Its methods emit what they read, and give False if that is cut off."""

    def __init__(self, cursor: Cursor, form: AnswerForm, schema_json: str, emit: Callable[[str], object]) -> None:
        self._cursor, self._keyed, self._notation, self._emit = cursor, form.keyed, form.notation, emit
        self._values = ValueReader(cursor, form.notation, emit)
        self._root, self._shapes = _read_schema(schema_json)
        self._marks = sorted(form.keyed.marks, key=lambda marks: -len(marks.before))
        self._key_end = os.path.commonprefix([marks.before for marks in self._marks])  # noqa: RUF071 (not paths)

    def arguments(self) -> Reading[bool]:
        cursor, keyed = self._cursor, self._keyed
        self._emit("{")
        end, key_start, separator = keyed.empty, keyed.first_key, ""
        while not (yield from cursor.take_spelling(end)):
            if (key := (yield from self._key(key_start))) is None:
                # Anything else before the end is no argument, and JSON has no place for it.
                if not (yield from cursor.through(end.strip(), lambda _: None)):
                    return False
                break
            self._emit(f"{separator}{as_string(key)}: ")
            if not (yield from self._marked_value(self._member(self._shapes, key), 0)):
                return False
            end, key_start, separator = keyed.end, keyed.next_key, ", "
        self._emit("}")
        return True

    def _key(self, key_start: str) -> Reading[str | None]:
        if not (yield from self._cursor.take_spelling(key_start)):
            return None
        yield from self._cursor.gap()
        return (yield from self._cursor.word(self._key_end, MAX_KEY))

    def _member(self, shapes: list[Shape], key: str) -> list[Shape]:
        schemas = [json_schemas.member_schema(shape, key) for shape in shapes if shape["type"] == "object"]
        # The grammar allows a branch of a union only the parameters that it names, if it names any.
        named = [shape["properties"][key] for shape in shapes if key in json_schemas.properties(shape)]
        return self._union(named or schemas)

    def _item(self, shapes: list[Shape], index: int) -> list[Shape]:
        schemas = []
        for shape in shapes:
            first = shape["prefixItems"] if isinstance(shape.get("prefixItems"), list) else []
            if shape["type"] == "array":
                schemas.append(first[index] if index < len(first) else shape.get("items", True))
        return self._union(schemas)

    def _union(self, schemas: list[Any]) -> list[Shape]:
        """The shapes that any of the schemas allows, or else all shapes."""
        return json_schemas.shapes({"anyOf": schemas}, self._root) or json_schemas.shapes(True, self._root)

    def _marked_value(self, shapes: list[Shape], depth: int) -> Reading[bool]:
        """From just after a key to the end of the value's closing mark."""
        for marks in self._marks:
            if (yield from self._cursor.take(marks.before.removeprefix(self._key_end))):
                break
        else:
            return False
        closing, _, after_key = marks.after.partition(KEY_BLANK)
        if not (yield from self._value(marks, shapes, closing, depth)):
            return False
        return not after_key or (yield from self._cursor.word(after_key, MAX_KEY)) is not None

    def _value(self, marks: KeyedArguments.Marks, shapes: list[Shape], closing: str, depth: int) -> Reading[bool]:
        cursor = self._cursor
        types = ({shape["type"].replace("integer", "number") for shape in shapes} & set(marks.types)) or set(
            marks.types
        )
        if self._notation.kind == Notation.KIND_NESTED and types != {"string"}:
            if (yield from cursor.take(closing)):
                self._emit(next((empty for name, empty in _EMPTY_VALUES.items() if name in types), '""'))
                return True
            if depth < _MAX_DEPTH and (yield from cursor.attempt(cursor.take(self._keyed.first_key), keep=False)):
                return (yield from self._nested(shapes, "array" in types, closing, depth + 1))
        if self._keyed.quotes_strings or "string" not in types:
            is_read = yield from self._values.value(value_enders(self._keyed) if self._keyed.quotes_strings else "")
            return is_read and (not closing or (yield from cursor.through(closing, lambda _: None)))
        if types == {"string"}:
            return (yield from self._values.text(closing))
        # Only the whole text shows whether it is a string.
        parts: list[str] = []
        is_complete = yield from cursor.through(closing, parts.append)
        text = "".join(parts)
        self._emit(self._other_than_string(text, shapes) or as_string(text)[: None if is_complete else -1])
        return is_complete

    def _other_than_string(self, text: str, shapes: list[Shape]) -> str | None:
        """The text as JSON, if it reads as a value that is no string and that one of the shapes allows."""
        if not (converted := as_json(text, self._notation)):
            return None
        try:
            value = json.loads(converted)
        except (ValueError, RecursionError):
            return None
        kinds = {json_schemas.json_type(value), "integer" if type(value) is int else ""} - {"string"}
        fits = any(shape["type"] in kinds and value in shape.get("enum", [value]) for shape in shapes)
        return converted if fits else None

    def _nested(self, shapes: list[Shape], may_be_array: bool, closing: str, depth: int) -> Reading[bool]:
        """An array or an object whose contents are keyed too."""
        count, is_array = 0, False
        while not (yield from self._cursor.take(closing)):
            if (key := (yield from self._key(self._keyed.next_key))) is None:
                return False
            if not count:
                is_array = may_be_array and key == self._notation.item_key
            self._emit(", " if count else "[" if is_array else "{")
            self._emit("" if is_array else f"{as_string(key)}: ")
            inner = self._item(shapes, count) if is_array else self._member(shapes, key)
            if not (yield from self._marked_value(inner, depth)):
                return False
            count += 1
        self._emit("]" if is_array else "}")
        return True
