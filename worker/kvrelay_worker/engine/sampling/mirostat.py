"""Mirostat, which steers an answer's surprise toward a target by cutting off unlikely tokens."""

import math

import numpy as np

from kvrelay_worker.engine.sampling import rows
from kvrelay_worker.engine.sampling.candidates import Candidates

# Version 1 fits Zipf's law to so many of the likeliest tokens.
_FITTED_TOKENS = 100


class Mirostat:
    """Its state `mu` depends on past logits, so it cannot be rebuilt from tokens: it travels with each of them."""

    def __init__(self, version: int, tau: float, eta: float, n_vocab: int, mu: float | None) -> None:
        self._version, self._tau, self._eta, self._n_vocab = version, tau, eta, n_vocab
        self.mu = 2 * tau if mu is None or not math.isfinite(mu) else mu

    def narrow(self, candidates: Candidates) -> None:
        candidates.drop_impossible()
        if len(candidates) == 1:
            return
        if self._version == 1:
            candidates.keep_highest(self._zipf_count(candidates))
            return
        _, surprises = candidates.surprises()
        candidates.keep(np.flatnonzero(surprises <= max(min(self.mu, 1e30) * math.log(2), surprises.min())))

    def _zipf_count(self, candidates: Candidates) -> int:
        """How many tokens to keep for a surprise of `mu`, if their probabilities follow Zipf's law."""
        best = np.sort(candidates.logits[rows.highest(candidates.logits, _FITTED_TOKENS)])[::-1]
        rank_steps = np.diff(np.log(np.arange(1, len(best) + 1)))
        slope = (rank_steps * -np.diff(best)).sum() / (rank_steps**2).sum()
        with np.errstate(all="ignore"):  # a flat row, or a far `mu`, overflows to "all"
            count = ((slope - 1) * np.exp2(self.mu) / (1 - self._n_vocab ** (1 - slope))) ** (1 / slope)
        return max(int(count), 1) if count < len(candidates) else len(candidates)

    def learn(self, candidates: Candidates, index: int) -> None:
        """Moves `mu` by how far the drawn candidate's surprise was from the target."""
        surprise_bits = float(candidates.surprises()[1][index]) / math.log(2)
        self.mu -= self._eta * (surprise_bits - self._tau)
