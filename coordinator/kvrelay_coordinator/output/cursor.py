"""Lets a parser read a growing text from top to bottom: it is a generator, and yields when it needs more."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from kvrelay_common.tool_forms import MAX_GAP

_T = TypeVar("_T")
Reading: TypeAlias = Generator[None, None, _T]


def scan(text: str, markers: Sequence[str], start: int) -> tuple[int, str]:
    """Where the marker that is complete first starts, and that marker.

    If there is none: where the longest unfinished marker starts, or else the text's end, and "".
    """
    found, found_end = "", len(text)
    for marker in markers:
        at = text.find(marker, start, found_end)
        if at >= 0 and (at + len(marker) < found_end or len(marker) > len(found)):
            found, found_end = marker, at + len(marker)
    if found:
        return found_end - len(found), found
    settled = len(text)
    for marker in markers:
        at = text.find(marker[0], max(start, len(text) - len(marker) + 1), settled)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, settled)
        if at >= 0:
            settled = at
    return settled, ""


class Cursor:
    """Once the text has ended, no method waits, so a parser runs to its end."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        # Where `rewind` goes back to. Text before it is dropped, so it may be held only over a bounded stretch.
        self._mark: int | None = None

    def extend(self, text: str) -> None:
        keep = self._at if self._mark is None else self._mark
        self._text = self._text[keep:] + text
        self._at -= keep
        if self._mark is not None:
            self._mark = 0

    def mark(self) -> None:
        self._mark = self._at

    def rewind(self) -> None:
        assert self._mark is not None
        self._at, self._mark = self._mark, None

    def commit(self) -> None:
        self._mark = None

    def drop_start_of(self, marker: str) -> None:
        """Steps over the rest of the text if that is the marker, cut off."""
        if marker.startswith(self._text[self._at :]):
            self._at = len(self._text)

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def next(self) -> Reading[str]:
        character = yield from self.peek()
        self._at += len(character)
        return character

    def take(self, literal: str) -> Reading[bool]:
        """Steps over the literal if it comes next."""
        while not self._text.startswith(literal, self._at):
            if self.ended or not literal.startswith(self._text[self._at : self._at + len(literal)]):
                return False
            yield
        self._at += len(literal)
        return True

    def take_spaced(self, *literals: str) -> Reading[bool]:
        """Steps over the literals, and a gap before each, for as long as they come next."""
        for literal in literals:
            yield from self.gap()
            if not (yield from self.take(literal)):
                return False
        return True

    def gap(self) -> Reading[None]:
        for _ in range(MAX_GAP):
            if (yield from self.peek()) not in (" ", "\t", "\r", "\n"):
                return
            self._at += 1

    def word(self, closer: str, max_length: int) -> Reading[str | None]:
        """The text before `closer`, which is stepped over too. None if that does not come in time."""
        while (end := self._text.find(closer, self._at, self._at + max_length + len(closer))) < 0:
            if self.ended or len(self._text) - self._at >= max_length + len(closer):
                return None
            yield
        word, self._at = self._text[self._at : end], end + len(closer)
        return word

    def run(self, characters: re.Pattern[str], emit: Callable[[str], object]) -> Reading[None]:
        """Emits characters for as long as they fit a pattern of the shape [...]+."""
        while (yield from self.peek()) and (match := characters.match(self._text, self._at)):
            self._at = match.end()
            emit(match[0])

    def until(self, marker: str, emit: Callable[[str], object]) -> Reading[bool]:
        """Emits the text before the marker and steps over it. False if the text ends first."""
        markers: Sequence[str] = (marker,) if marker else ()
        while True:
            end, found = scan(self._text, markers, self._at)
            if self.ended and not found:
                end = len(self._text)
            if end > self._at:
                emit(self._text[self._at : end])
            self._at = end + len(found)
            if found or self.ended:
                return bool(found)
            yield
