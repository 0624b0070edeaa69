"""The samplers that lower the logits of repeats. Their state follows from the tokens alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.sampling import dry_window_tokens, repeat_window_tokens, value_of
from kvrelay_worker.engine.sampling.candidates import Candidates

# By a breaker's first token, each way in which it may go on. No more tokens means that the first is enough.
Breakers = Mapping[int, Sequence[tuple[int, ...]]]

# A ban in effect, yet finite under any temperature: a grammar may leave no other token.
_MOST_PENALTY = 1e15
# These bound DRY's search for a breaker.
_MOST_REPEAT_TOKENS, _MOST_BREAKER_TOKENS = 1024, 21


class Penalties:
    """The repeat, presence and frequency penalties."""

    def __init__(self, settings: pb.Sampling, prompt: Sequence[int], accepted: Sequence[int]) -> None:
        self._repeat, self._window = value_of(settings, "repeat_penalty"), repeat_window_tokens(settings)
        self._presence, self._frequency = settings.presence_penalty, settings.frequency_penalty
        self._recent = np.array([*prompt, *accepted][-self._window :] if self._window else [], np.intp)
        self._counts = Counter(accepted)

    def accept(self, token: int) -> None:
        self._counts[token] += 1
        if self._window:
            self._recent = np.append(self._recent, token)[-self._window :]

    def __call__(self, candidates: Candidates) -> None:
        if self._window:
            candidates.change(self._recent, lambda old: np.where(old > 0, old / self._repeat, old * self._repeat))
        if self._presence or self._frequency:
            ids, counts = np.fromiter(self._counts, np.intp), np.fromiter(self._counts.values(), np.float32)
            candidates.change(ids, lambda old: old - (self._presence + self._frequency * counts))


def _shared_endings(tokens: Sequence[int]) -> list[int]:
    """For each token, the length of the longest run that ends there and also ends the whole: the Z algorithm."""
    backwards = tokens[::-1]
    lengths, left, right = [len(tokens)] * len(tokens), 0, 0
    for start in range(1, len(tokens)):
        length = min(lengths[start - left], right - start) if start < right else 0
        while start + length < len(tokens) and backwards[length] == backwards[start + length]:
            length += 1
        lengths[start] = length
        if start + length > right:
            left, right = start, start + length
    return lengths[::-1]


class Dry:
    """DRY, for "don't repeat yourself": penalizes a token the more, the longer the repeat that it would extend."""

    def __init__(self, settings: pb.Sampling, breakers: Breakers, tokens: Sequence[int]) -> None:
        self._multiplier, self._window = settings.dry_multiplier, dry_window_tokens(settings)
        self._base = settings.dry_base if settings.dry_base >= 1 else value_of(pb.Sampling(), "dry_base")
        self._allowed = value_of(settings, "dry_allowed_length")
        self._breakers = breakers
        recent = list(tokens[-self._window :])
        self._recent = np.array(recent, np.intp)
        self._lengths = np.array(_shared_endings(recent), np.intp)

    def accept(self, token: int) -> None:
        recent = np.append(self._recent, token)
        lengths = np.where(recent == token, np.append(0, self._lengths) + 1, 0)
        self._recent, self._lengths = recent[-self._window :], lengths[-self._window :]

    def _unbroken(self, most: int) -> int:
        """How many tokens have come since the last breaker, up to `most`. No repeat counts as longer."""
        recent = self._recent[-most - _MOST_BREAKER_TOKENS :].tolist()
        for head in reversed(range(len(recent))):
            tails = self._breakers.get(recent[head], ())
            if lengths := [len(tail) for tail in tails if tuple(recent[head + 1 : head + 1 + len(tail)]) == tail]:
                return min(len(recent) - 1 - head - max(lengths), most)
        return most

    def __call__(self, candidates: Candidates) -> None:
        ends = np.flatnonzero(self._lengths[:-1] >= self._allowed)
        if not len(ends):
            return
        # A repeat counts only as far as it lies inside the window.
        lengths = np.minimum(self._lengths[ends], ends + 1)
        excess = np.minimum(lengths, self._unbroken(min(lengths.max(), _MOST_REPEAT_TOKENS))) - self._allowed
        following, which = np.unique(self._recent[ends + 1], return_inverse=True)
        longest = np.full(len(following), -1)
        np.maximum.at(longest, which, excess)
        breaks = np.array([() in self._breakers.get(token, ()) for token in following.tolist()], bool)
        counted = (longest >= 0) & ~breaks
        growth = np.exp(np.minimum(longest[counted] * math.log(self._base), 100))
        penalty = np.clip(self._multiplier * growth, -_MOST_PENALTY, _MOST_PENALTY).astype(np.float32)
        candidates.change(following[counted], lambda old: old - penalty)
