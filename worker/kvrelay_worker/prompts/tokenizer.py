"""Tokenizes text of any length in bounded memory, and tells cheaply when it cannot fit the context."""

import itertools
import math
import random
import re
from array import array
from collections.abc import Iterator

from kvrelay.errors import ContextLengthError
from kvrelay_common.runs import has_long_gap
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.prompts.memo import Memo

# llama.cpp takes over 100 bytes of memory for each byte that it is given at once.
_BLOCK_CHARS = 32 * 1024
# How far a token is taken to depend on the text around it.
_REACH_CHARS = 64
_END_OF_WORD = re.compile(r"\w\W")
_REMEMBERED_CHARS = 8 * 1024 * 1024
# Up to here, a text is quick enough to tokenize that its error may as well have the exact count.
_COUNTED_BYTES = 256 * 1024
_SAMPLE_BYTES = 1024
_MIN_SAMPLES = 32


class Tokenizer:
    """Gives the tokens that llama.cpp gives, and remembers them: most of a chat was in its last turn too."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._memo: Memo[array[int]] = Memo(_REMEMBERED_CHARS)

    def tokenize(self, text: str) -> list[int]:
        """Adds no BOS, and reads no control markers."""
        tokens: list[int] = []
        for start, end in itertools.pairwise([0, *self._cuts(text), len(text)]):
            # Alone, a block would be read as the start of a text, which some vocabularies mark.
            before = text[max(0, start - _REACH_CHARS) : start]
            tokens += self._block(before + text[start:end])[len(self._block(before)) :]
        return tokens

    def _block(self, text: str) -> "array[int]":
        return self._memo.get(text, len(text), lambda: array("i", self.vocabulary.tokenize(text, parse_special=False)))

    def _cuts(self, text: str) -> Iterator[int]:
        """Ends of words, about a block apart, at which no token spans the cut or depends on what follows it."""
        position = _BLOCK_CHARS
        while found := _END_OF_WORD.search(text, position):
            cut = found.start() + 1
            before = self._block(text[cut - _REACH_CHARS : cut])
            is_clean = self._block(text[cut - _REACH_CHARS : cut + _REACH_CHARS])[: len(before)] == before
            if is_clean:
                yield cut
            position = cut + (_BLOCK_CHARS if is_clean else _BLOCK_CHARS // 32)

    def refuse_far_above(
        self, context_tokens: int, text: bytes, field: str, *, margin: float = 1.0, parse_special: bool = False
    ) -> None:
        """Raises ContextLengthError if the text is costly to tokenize, and has well over `margin` contexts of tokens.

        It counts the tokens of random samples, until the total that they point to is clearly on one side of the limit.
        A text that is about as long as the limit passes: the exact count is for the caller. It takes UTF-8, because
        one emoji makes a str four times as large.
        """
        if not context_tokens or (len(text) <= _COUNTED_BYTES and not has_long_gap(text)):
            return
        limit = context_tokens * margin
        starts = list(range(0, len(text), _SAMPLE_BYTES))
        random.Random(len(text)).shuffle(starts)
        total = squares = 0
        for taken, start in enumerate(starts, 1):
            count = self._added_tokens(text, start, parse_special)
            total, squares = total + count, squares + count * count
            if taken < min(_MIN_SAMPLES, len(starts)):
                continue
            mean = total / taken
            # Five standard errors, which shrink to nothing as the samples come to cover the text.
            doubt = 5 * math.sqrt(max(squares / taken - mean * mean, 0) * (1 / taken - 1 / len(starts)))
            if (mean - doubt) * len(starts) > 1.05 * limit:
                raise too_long(round(mean * len(starts)), context_tokens, field, exact=False)
            if mean * len(starts) < 1.2 * limit:
                return

    def _added_tokens(self, text: bytes, start: int, parse_special: bool) -> int:
        """How many tokens a sample adds to the text before it. Counted alone, each of its ends would add a few."""
        before = text[max(0, start - _REACH_CHARS) : start]
        shorter, longer = (
            len(self.vocabulary.tokenize(piece.decode(errors="ignore"), parse_special=parse_special))
            for piece in (before, before + text[start : start + _SAMPLE_BYTES])
        )
        return longer - shorter


def too_long(n_tokens: int, context_tokens: int, field: str, *, exact: bool = True) -> ContextLengthError:
    return ContextLengthError(
        f"the prompt has {'' if exact else 'about '}{n_tokens} tokens, but the maximum context length is "
        f"{context_tokens} tokens, the answer included",
        field=field,
        prompt_tokens=n_tokens,
        context_tokens=context_tokens,
    )
