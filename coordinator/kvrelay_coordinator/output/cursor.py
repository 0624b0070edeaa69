"""Lets a parser read a growing text from top to bottom: it is a generator, and yields when it needs more."""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from kvrelay_common.answer_forms import BLANK, ID_BLANK, MAX_GAP, pieces

_T = TypeVar("_T")
Reading: TypeAlias = Generator[None, None, _T]

_FILLING = re.compile(r"[\w.:/-]*")
_MAX_FILLING = 256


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


@functools.lru_cache(maxsize=1024)
def _solid_pieces(spelling: str) -> list[str]:
    return [piece for piece in pieces(spelling) if not piece.isspace()]


class Cursor:
    """A place in a growing text. Once the text has ended, no method waits, so a parser runs to its end."""

    def __init__(self) -> None:
        self.ended = False
        # Set when a literal does not come only because the text has ended.
        self.was_cut_off = False
        # What filled the last id's blank in a spelling that was taken.
        self.model_id = ""
        self._text = ""
        self._at = 0
        # Where each attempt in progress began. Text before the first is dropped.
        self._marks: list[int] = []

    def extend(self, text: str) -> None:
        keep = self._marks[0] if self._marks else self._at
        self._text = self._text[keep:] + text
        self._at -= keep
        if keep and self._marks:
            self._marks = [mark - keep for mark in self._marks]

    def attempt(self, reading: Reading[_T], *, keep: bool = True) -> Reading[_T]:
        """Reads, and goes back if that gives nothing or `keep` is off. The reading must cover a bounded stretch."""
        self._marks.append(self._at)
        result = yield from reading
        mark = self._marks.pop()
        if not (result and keep):
            self._at = mark
        return result

    def skip(self, count: int) -> None:
        """Steps over characters that have been looked at."""
        self._at += count

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def peek_word(self) -> Reading[str]:
        """The characters of a name or an id that come next."""
        while True:
            match = _FILLING.match(self._text, self._at, self._at + _MAX_FILLING)
            assert match
            if self.ended or match.end() < len(self._text):
                return match[0]
            yield

    def next(self) -> Reading[str]:
        character = yield from self.peek()
        self._at += len(character)
        return character

    def take(self, literal: str) -> Reading[bool]:
        """Steps over the literal if it comes next."""
        while not self._text.startswith(literal, self._at):
            if not literal.startswith(self._text[self._at : self._at + len(literal)]):
                return False
            if self.ended:
                self.was_cut_off = True
                return False
            yield
        self._at += len(literal)
        return True

    def take_spelling(self, spelling: str) -> Reading[bool]:
        """Steps over a spelling, whatever its white space and whatever fills its blanks, or else over nothing."""
        return self.attempt(self._take_pieces(spelling))

    def _take_pieces(self, spelling: str) -> Reading[bool]:
        model_id = self.model_id
        for piece in _solid_pieces(spelling):
            yield from self.gap()
            if BLANK.fullmatch(piece):
                filling = yield from self.peek_word()
                self.skip(len(filling))
                model_id = filling if piece == ID_BLANK else model_id
            elif not (yield from self.take(piece)):
                return False
        self.model_id = model_id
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

    def up_to(self, markers: Sequence[str], emit: Callable[[str], object]) -> Reading[str]:
        """Emits the text before the first of the markers, and gives that marker. Empty if the text ends first."""
        while True:
            end, found = scan(self._text, markers, self._at)
            if self.ended and not found:
                end = len(self._text)
            if end > self._at:
                emit(self._text[self._at : end])
            self._at = end
            if found or self.ended:
                return found
            yield

    def through(self, marker: str, emit: Callable[[str], object]) -> Reading[bool]:
        """Emits the text before the marker and steps over it. False if the text ends first."""
        found = yield from self.up_to((marker,), emit)
        self._at += len(found)
        return bool(found)
