"""Constrained decoding through llguidance. To a grammar, control and end tokens are ids and all others are bytes."""

import contextlib
import ctypes
import functools
import re
import threading
import time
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
_QUOTED_SOURCE = re.compile(r"^at \d+\(\d+\): |\n *\d+ \| .*|\n<non-verbose/>", re.DOTALL)
# An ambiguous grammar costs more with each token, and llguidance's own limits do not count that work. So a matcher may
# take this much CPU time for a token, and is ended once it has overdrawn that by `_MAX_OVERDRAFT_S`.
_TOKEN_ALLOWANCE_S = 0.03
_MAX_OVERDRAFT_S = 0.1
# An agent sends the same tools with every request.
_REMEMBERED_GRAMMARS = 16


class Matcher:
    """One answer's place in its grammar. One thread at a time may use it."""

    def __init__(self, matcher: LLMatcher, ends: frozenset[int]) -> None:
        self._matcher = matcher
        self._ends = ends
        # CPU time that the next token has taken so far, and what earlier ones took beyond their allowance.
        self._spent_s = self._overdraft_s = 0.0

    def mask(self, logits: np.ndarray) -> None:
        """Sets the logit of every forbidden token to -inf, in place."""
        began_s = time.thread_time()
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._spent_s += time.thread_time() - began_s
        self._check()
        forbidden = np.unpackbits(~bits, count=len(logits), bitorder="little").view(np.bool_)
        np.putmask(logits, forbidden, -np.inf)

    def accept(self, token: int) -> None:
        """Moves past the token. Raises InvalidRequestError if the grammar forbids it, or has become too slow."""
        began_s = time.thread_time()
        # An end token changes nothing, so that an answer which goes on after one is offered end tokens again.
        if token not in self._ends or not self._matcher.is_accepting():
            self._matcher.consume_token(token)
        self._check()
        spent_s, self._spent_s = self._spent_s + time.thread_time() - began_s, 0.0
        # One slow token is forgiven: the lexer builds its states on first use.
        self._overdraft_s = max(0.0, self._overdraft_s + min(spent_s, _MAX_OVERDRAFT_S) - _TOKEN_ALLOWANCE_S)
        if self._overdraft_s > _MAX_OVERDRAFT_S:
            raise InvalidRequestError(
                f"the grammar takes more than {_TOKEN_ALLOWANCE_S * 1000:.0f} ms for each token, which holds up other "
                "requests: rewrite it so that a text can be read in only one way",
                field="grammar",
            )

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidRequestError(f"the grammar cannot go on: {_error(self._matcher)}", field="grammar")


class Grammars:
    """Compiles grammars for one vocabulary, which must outlive it and its matchers. Any thread may use it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._built: LLTokenizer | None = None
        self._unused_matcher = functools.lru_cache(_REMEMBERED_GRAMMARS)(self._compile)

    def warm(self) -> None:
        """Indexes the vocabulary now, which otherwise takes the first grammar up to a second."""
        # A vocabulary that allows no grammars still serves other requests.
        with contextlib.suppress(InvalidRequestError):
            self._tokenizer()

    def problem(self, grammar: str) -> str:
        """Why the grammar cannot be used; empty if it can."""
        if unsafe := grammar_trial.problem(grammar):
            return unsafe
        matcher = self._compile(grammar)
        # A grammar that no text satisfies compiles, and fails at its first mask.
        matcher.compute_bitmask()
        return _error(matcher)

    def matcher(self, grammar: str, accepted: Sequence[int]) -> Matcher:
        """A matcher that has read `accepted`, for a grammar with no `problem`. Too slow for the engine thread."""
        self._vocabulary.check(accepted, "resume")
        compiled = self._unused_matcher(grammar).deep_copy()
        if compiled.is_error():
            raise InvalidRequestError(f"the grammar is not valid: {_error(compiled)}", field="grammar")
        matcher = Matcher(compiled, self._vocabulary.ends)
        for token in accepted:
            matcher.accept(token)
        return matcher

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer(), grammar, log_level=0, limits=_LIMITS)

    def _tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._built is None:
                self._built = _tokenizer(self._vocabulary)
            return self._built


def _error(matcher: LLMatcher) -> str:
    """The matcher's error, without the lines of the grammar that llguidance quotes, which the client did not write."""
    return _QUOTED_SOURCE.sub("", matcher.get_error()).strip()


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
    try:
        tokenizer: LLTokenizer = LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
            tokens=pieces,
            vocab_ptr=vocabulary.handle,
            tokenize_fptr=ctypes.cast(llama_cpp.llama_tokenize, ctypes.c_void_p).value,
            eos_token=sorted(vocabulary.ends),
            slices=None,
        )
    except ValueError as error:  # It cannot read WordPiece.
        raise InvalidRequestError(f"this model's answers cannot be constrained: {error}", field="grammar") from None
    return tokenizer
