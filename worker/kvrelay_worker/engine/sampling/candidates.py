"""The tokens that may still be drawn from one row."""

import math
from collections.abc import Callable

import numpy as np

from kvrelay_worker.engine.context import Logits
from kvrelay_worker.engine.sampling import rows
from kvrelay_worker.engine.sampling.rows import Indices


class Candidates:
    """Tokens and their logits, in the order of their ids. At least one logit is finite."""

    def __init__(self, row: Logits, *, owned: bool) -> None:
        """Unless the row is `owned`, it is copied before any change."""
        self.logits, self._owned = row, owned
        # None while every token is left.
        self.ids: Indices | None = None
        # Whether the draw counts from the likeliest token. llama.cpp's does after top_k and top_p, and following it
        # gives a seed the same answer on a worker that draws with llama.cpp.
        self.by_rank = False

    def __len__(self) -> int:
        return len(self.logits)

    def token(self, index: int) -> int:
        return index if self.ids is None else int(self.ids[index])

    def keep(self, indices: Indices) -> None:
        """Drops all but those, which must be ascending."""
        self.ids = indices if self.ids is None else self.ids[indices]
        self.logits, self._owned = self.logits[indices], True

    def keep_highest(self, count: int) -> None:
        if count < len(self):
            self.keep(rows.highest(self.logits, count))

    def drop_impossible(self) -> None:
        if self.logits.min() == -np.inf:
            self.keep(np.flatnonzero(self.logits > -np.inf))

    def divide(self, temperature: float) -> None:
        self.logits, self._owned = self.logits / np.float32(temperature), True

    def change(self, tokens: Indices, new_logits: Callable[[Logits], Logits]) -> None:
        """Replaces the logits of those `tokens` that are left. `new_logits` gets an old logit for each of `tokens`."""
        if not self._owned:
            self.logits, self._owned = self.logits.copy(), True
        if self.ids is None:
            self.logits[tokens] = new_logits(self.logits[tokens])
            return
        indices = np.minimum(self.ids.searchsorted(tokens), len(self) - 1)
        left = self.ids[indices] == tokens
        self.logits[indices[left]] = new_logits(self.logits[indices])[left]

    def weights(self) -> tuple[Logits, float]:
        """Numbers in proportion to the probabilities, of which the highest is 1, and their sum."""
        return rows.weigh(self.logits, self.logits.max())

    def surprises(self) -> tuple[Logits, Logits]:
        """Each token's probability, and its negative logarithm. No logit may be infinite."""
        weights, total = self.weights()
        return weights / np.float32(total), self.logits.max() + np.float32(math.log(total)) - self.logits

    def draw(self, fraction: float) -> int:
        """The index of the token at which the probabilities add up to `fraction`."""
        weights, _ = self.weights()
        if not self.by_rank:
            return rows.index_at(weights, fraction)
        # Sorting values is many times faster than sorting indices.
        descending = np.sort(weights)[::-1]
        rank = rows.index_at(descending, fraction)
        equals = np.flatnonzero(weights == descending[rank])
        return int(equals[rank - np.count_nonzero(weights > descending[rank])])
