"""Constrained decoding through llguidance. To a grammar, control and end tokens are ids and all others are bytes."""

import ctypes
import threading
from collections.abc import Sequence

import llama_cpp
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvrelay.errors import InvalidRequestError
from kvrelay_worker.engine import grammar_trial
from kvrelay_worker.engine.vocabulary import Vocabulary

# llguidance reads a piece that starts with this byte, which UTF-8 never uses, as a special token.
_SPECIAL = b"\xff"
# Verbose errors would quote the whole grammar and answer.
_LIMITS = LLParserLimits(verbose_errors=False)


class Matcher:
    """One answer's place in its grammar. One thread at a time may use it."""

    def __init__(self, matcher: LLMatcher, ends: frozenset[int]) -> None:
        self._matcher = matcher
        self._ends = ends

    def mask(self, logits: np.ndarray) -> None:
        """Sets the logit of every forbidden token to -inf, in place."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        forbidden = np.unpackbits(~bits, count=len(logits), bitorder="little").view(np.bool_)
        np.putmask(logits, forbidden, -np.inf)

    def accept(self, token: int) -> None:
        # An end token changes nothing, so that an answer which goes on after one is offered end tokens again.
        if token not in self._ends or not self._matcher.is_accepting():
            self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidRequestError(f"the grammar cannot go on: {self._matcher.get_error()}", field="grammar")


class Grammars:
    """Compiles grammars for one vocabulary, which must outlive it and its matchers. Any thread may use it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._built: LLTokenizer | None = None

    def problem(self, grammar: str) -> str:
        """Why the grammar cannot be used; empty if it can."""
        if unsafe := grammar_trial.problem(grammar):
            return unsafe
        matcher = self._compile(grammar)
        # A grammar that no text satisfies compiles, and fails at its first mask.
        matcher.compute_bitmask()
        return matcher.get_error()

    def matcher(self, grammar: str, accepted: Sequence[int]) -> Matcher:
        """A matcher that has read `accepted`, for a grammar with no `problem`. Too slow for the engine thread."""
        self._vocabulary.check(accepted, "resume")
        compiled = self._compile(grammar)
        if compiled.is_error():
            raise InvalidRequestError(f"the grammar is not valid: {compiled.get_error()}", field="grammar")
        matcher = Matcher(compiled, self._vocabulary.ends)
        for token in accepted:
            matcher.accept(token)
        return matcher

    def _compile(self, grammar: str) -> LLMatcher:
        with self._lock:
            if self._built is None:
                self._built = _tokenizer(self._vocabulary)
        return LLMatcher(self._built, grammar, log_level=0, limits=_LIMITS)


def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    if not vocabulary.ends:
        raise InvalidRequestError("this model has no end token, so its answers cannot be constrained", field="grammar")
    special = vocabulary.control | vocabulary.ends
    pieces = []
    for token in range(vocabulary.size):
        piece = vocabulary.piece(token)
        if token in special:
            pieces.append(_SPECIAL + piece)
        else:
            # An empty piece is never allowed.
            pieces.append(b"" if _SPECIAL in piece else piece)
    # llguidance's own adapter also makes user-defined tokens special, which would bar <think> or <td> from any text.
    tokenizer: LLTokenizer = LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
        tokens=pieces,
        vocab_ptr=vocabulary.handle,
        tokenize_fptr=ctypes.cast(llama_cpp.llama_tokenize, ctypes.c_void_p).value,
        eos_token=sorted(vocabulary.ends),
        slices=None,
    )
    return tokenizer
