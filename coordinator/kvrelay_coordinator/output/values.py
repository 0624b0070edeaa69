"""Reads a value in JSON or in a notation like it, and passes it on as JSON while it is still arriving."""

import json
import re
from collections.abc import Callable

from kvrelay.v1.worker_pb2 import Notation
from kvrelay_common.answer_forms import PYTHON_LITERALS
from kvrelay_coordinator.output.cursor import Cursor, Reading

MAX_KEY = 1024

_INSIDE_QUOTES = {quote: re.compile(rf"[^{quote}\\]+") for quote in "'\""}
_OUTSIDE_STRING = re.compile(r'[^"{}]+')
_SCALAR = re.compile(r"[\w.+-]+")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", **{same: same for same in "\\'\"/"}}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def as_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class ValueReader:
    """Each public method emits what it reads, and gives False if that is cut off or cannot be read."""

    def __init__(self, cursor: Cursor, notation: Notation, emit: Callable[[str], object]) -> None:
        self._cursor, self._notation, self._emit = cursor, notation, emit
        # Set when a word that is no literal had to be passed on as a string.
        self.quoted_a_word = False

    def arguments(self) -> Reading[bool]:
        """An object. One in JSON is passed on as it was written."""
        cursor, emit = self._cursor, self._emit
        if self._notation.kind != Notation.KIND_UNSPECIFIED:
            return (yield from self.value())
        yield from cursor.gap()
        depth, in_string = 0, False
        while character := (yield from cursor.next()):
            emit(character)
            if character == '"':
                in_string = not in_string
            elif character == "\\":
                emit((yield from cursor.next()))
            elif not (depth := depth + (1 if character == "{" else -1)):
                return True
            yield from cursor.run(_INSIDE_QUOTES['"'] if in_string else _OUTSIDE_STRING, emit)
        return False

    def value(self, enders: str = "") -> Reading[bool]:
        """With `enders`, a value that is a string ends only at a quote that one of these characters follows."""
        cursor, closers = self._cursor, list[str]()
        if enders and (is_string := (yield from self._string(enders))) is not None:
            return is_string
        while True:
            yield from cursor.gap()
            character = yield from cursor.peek()
            if closers and character in (",", "}", "]"):
                cursor.skip(1)
                self._emit(", " if character == "," else closers.pop())
            elif not character or not (yield from self._member(closers)):
                return False
            if not closers:
                return True

    def text(self, end: str) -> Reading[bool]:
        """A string with no escapes, which `end` closes."""
        self._emit('"')
        if not (yield from self._cursor.through(end, self._emit_inside_string)):
            return False
        self._emit('"')
        return True

    def _member(self, closers: list[str]) -> Reading[bool]:
        """A key, if one is due, and a value. Of an object or an array, it reads only the opening bracket."""
        cursor = self._cursor
        if closers[-1:] == ["}"] and not (yield from self._key()):
            return False
        yield from cursor.gap()
        if (bracket := (yield from cursor.peek())) in ("{", "["):
            cursor.skip(1)
            self._emit(bracket)
            closers.append("}" if bracket == "{" else "]")
            return True
        is_string = yield from self._string()
        return (yield from self._scalar()) if is_string is None else is_string

    def _key(self) -> Reading[bool]:
        if (is_string := (yield from self._string())) is None:
            if (key := (yield from self._cursor.word(":", MAX_KEY))) is None:
                return False
            self.quoted_a_word = True
            self._emit(as_string(key))
        elif not is_string or not (yield from self._cursor.take_spelling(":")):
            return False
        self._emit(": ")
        return True

    def _string(self, enders: str = "") -> Reading[bool | None]:
        """None if no string starts here."""
        cursor = self._cursor
        if quote := self._notation.quote:
            return (yield from self.text(quote)) if (yield from cursor.take(quote)) else None
        if (quote := (yield from cursor.peek())) not in _INSIDE_QUOTES:
            return None
        cursor.skip(1)
        self._emit('"')
        while True:
            yield from cursor.run(_INSIDE_QUOTES[quote], self._emit_inside_string)
            if (character := (yield from cursor.next())) == "\\":
                yield from self._escape()
            elif character and enders and (yield from cursor.peek()) not in enders:
                self._emit_inside_string(character)
            else:
                self._emit('"' if character else "")
                return bool(character)

    def _escape(self) -> Reading[None]:
        """What follows a backslash. As in Python, an escape that means nothing stays as it is."""
        letter, digits = (yield from self._cursor.next()), ""
        wanted = _HEX_DIGITS.get(letter, 0)
        while len(digits) < wanted and re.fullmatch("[0-9a-fA-F]", (yield from self._cursor.peek())):
            digits += yield from self._cursor.next()
        if wanted and len(digits) == wanted and int(digits, 16) < 0x110000:
            # Half of a surrogate pair can only be passed on as an escape.
            self._emit(json.dumps(chr(int(digits, 16)))[1:-1])
        elif letter:
            self._emit_inside_string(_ESCAPES.get(letter, f"\\{letter}{digits}"))

    def _scalar(self) -> Reading[bool]:
        parts: list[str] = []
        yield from self._cursor.run(_SCALAR, parts.append)
        word = "".join(parts)
        if _LITERAL.fullmatch(literal := PYTHON_LITERALS.get(word, word)):
            self._emit(literal)
        elif word and (yield from self._cursor.peek()):
            self.quoted_a_word = True
            self._emit(as_string(word))
        else:
            return False
        return True

    def _emit_inside_string(self, text: str) -> None:
        self._emit(as_string(text)[1:-1])


def as_json(text: str, notation: Notation) -> str | None:
    """The text as JSON, if all of it is one value in the notation."""
    cursor, parts = Cursor(), list[str]()
    cursor.extend(text)
    cursor.ended = True
    reader = ValueReader(cursor, notation, parts.append)

    def whole() -> Reading[None]:
        if not (yield from reader.value()) or reader.quoted_a_word or (yield from cursor.peek()):
            parts.clear()

    next(whole(), None)
    return "".join(parts) or None
