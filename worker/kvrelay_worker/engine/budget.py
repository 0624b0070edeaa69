"""Ends a reasoning block that has had its tokens. It follows the tokens alone, so any worker can go on from any one.

It finds the block where the coordinator's parser does.
"""

import codecs
import enum
from collections.abc import Sequence

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.answer_forms import MAX_GAP
from kvrelay_worker.engine.vocabulary import Vocabulary


class _Place(enum.Enum):
    BEFORE = enum.auto()
    INSIDE = enum.auto()
    PAST = enum.auto()


class ReasoningBudget:
    """Counts one answer's tokens of reasoning, and dictates the end of the block once they are spent."""

    def __init__(self, vocabulary: Vocabulary, limit: wpb.ReasoningLimit, accepted: Sequence[int]) -> None:
        """Reads the tokens in `accepted`, which is too slow for the engine thread."""
        vocabulary.check(limit.close, "reasoning_budget")
        self._vocabulary, self._continuations = vocabulary, vocabulary.continuations
        self._start, self._end, self._close = limit.start, limit.end, list(limit.close)
        self._place = _Place.INSIDE if limit.open else _Place.BEFORE
        self._left_tokens, self._is_closing = limit.max_tokens, False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # As much of the text's end as may be part of a marker.
        self._tail = ""
        for token in accepted:
            self.accept(token)

    def choices(self) -> Sequence[int]:
        """The only tokens that may come next. Empty while the model is free."""
        if self._place is not _Place.INSIDE or self._left_tokens:
            return ()
        return self._continuations if self._owes_bytes() else self._close[:1]

    def accept(self, token: int) -> None:
        if self._place is _Place.PAST:
            return
        if self._place is _Place.INSIDE:
            if self._left_tokens:
                self._left_tokens -= 1
            elif token not in self.choices():  # a grammar forbade them, so it reads no reasoning here
                self._place = _Place.PAST
                return
            elif not self._owes_bytes():
                self._is_closing = True
                del self._close[0]
        self._read(self._vocabulary.piece(token), is_control=token in self._vocabulary.control)

    def _owes_bytes(self) -> bool:
        """Whether a character has begun. It is finished first, since half of one would show as garbage."""
        return bool(self._decoder.getstate()[0] and self._continuations and not self._is_closing)

    def _read(self, piece: bytes, *, is_control: bool) -> None:
        if is_control and not any(piece in marker.encode() for marker in (self._start, self._end)):
            return
        self._tail += self._decoder.decode(piece)
        if self._place is _Place.BEFORE:
            text = self._tail[:MAX_GAP].lstrip(" \t\r\n") + self._tail[MAX_GAP:]
            if not text.startswith(self._start):
                self._place = _Place.BEFORE if self._start.startswith(text) else _Place.PAST
                return
            self._place, self._tail = _Place.INSIDE, text.removeprefix(self._start)
        if self._end in self._tail:
            self._place = _Place.PAST
        self._tail = self._tail[-len(self._end) :]
