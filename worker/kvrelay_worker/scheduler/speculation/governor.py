"""Decides how many tokens to draft, from how often a stream's drafts are right and what drafts have cost here.

It reads no clock. Costs are in plain steps: the time of one token for one stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass

_HIT_SMOOTHING, _COST_SMOOTHING = 0.12, 0.25
# Low, so that each length is tried. A measured cost sinks back to it very slowly, so that one bad step is not for ever.
_HOPED_COST, _FORGETTING = 0.15, 0.0002
_MAX_SURPRISE = 1.5
# A length is judged by the best of its first tries, since one that seems too costly is not tried again for long.
_FIRST_TRIES = 3
_MIN_GAIN = 1.1
_FIRST_REST_STEPS, _MAX_REST_STEPS = 2, 64


@dataclass
class Record:
    """One stream's drafts. Even a draft that is not checked is scored, against the token that was then sampled."""

    hit_rate: float = 0.5
    # A model's drafts take time, so while they do not pay it makes one only now and then.
    rest_steps: int = _FIRST_REST_STEPS
    rested_steps: int = 0

    def score(self, *, hit: bool) -> None:
        self.hit_rate += _HIT_SMOOTHING * (hit - self.hit_rate)
        self.rest_steps = max(self.rest_steps // 2, 1) if hit else min(2 * self.rest_steps, _MAX_REST_STEPS)

    def is_due(self) -> bool:
        self.rested_steps = (self.rested_steps + 1) % self.rest_steps
        return not self.rested_steps


class Governor:
    """Chooses the length of draft that promises the most tokens for its cost."""

    def __init__(self, fewest: int, most: int) -> None:
        self._fewest = min(fewest, most)
        lengths = sorted({*(1 << power for power in range(most.bit_length())), most, self._fewest} - {0})
        # By length: what a draft adds to a step.
        self._costs = {length: _HOPED_COST * length for length in lengths}
        self._first_costs: dict[int, list[float]] = {length: [] for length in lengths}

    def length(self, record: Record, limit: int, longest_steps: float) -> int:
        """A stream's best length: at most `limit`, and within a step that takes at most `longest_steps`."""
        best, best_gain, rate = min(self._fewest, limit), _MIN_GAIN, min(record.hit_rate, 0.995)
        for length, cost in self._costs.items():
            self._costs[length] += _FORGETTING * (_HOPED_COST * length - cost)
            if self._fewest <= length <= limit and 1 + cost <= longest_steps:
                gain = (1 - rate ** (length + 1)) / (1 - rate) / (1 + cost)
                if gain > best_gain:
                    best, best_gain = length, gain
        return best

    def took(self, lengths: Sequence[int], extra_steps: float) -> None:
        """Learns that a batch with drafts of these lengths took this much longer than it would have without."""
        if not all(length in self._costs for length in lengths):
            return
        scale = max(extra_steps, 0.01) / sum(self._costs[length] for length in lengths)
        for length in set(lengths):
            if len(first_costs := self._first_costs[length]) == _FIRST_TRIES:
                self._costs[length] *= 1 + _COST_SMOOTHING * (min(scale, _MAX_SURPRISE) - 1)
                continue
            first_costs.append(scale * self._costs[length])
            if len(first_costs) == _FIRST_TRIES:
                self._costs[length] = min(first_costs)
