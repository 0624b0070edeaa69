"""What a worker has to do, and what that costs those who wait for it. Placing and moving both seek the least cost.

Costs are in seconds of waiting for a first token. A second by which a running answer ends later counts for less.
"""

from typing import NamedTuple

from kvrelay_common.pace import Pace, slack_s
from kvrelay_coordinator.core.cluster.workers import WorkerView

# An answer's length is unknown, so each is taken to have this many tokens to go.
ANSWER_TOKENS = 64
_ANSWER_WEIGHT = 0.25


class Budget(NamedTuple):
    """How long prompts may pause a stream, and how long its tokens may be held to hide more."""

    gap_s: float
    hold_s: float


class Load(NamedTuple):
    """One worker's streams and prompts at one moment."""

    pace: Pace
    budget: Budget
    streams: int
    # Streams that will run here once their prompts are evaluated, here or elsewhere.
    coming: int
    # What each prompt would still take alone, the shortest first.
    prompts_s: tuple[float, ...]
    # What is left of the longest of them.
    longest: range

    @classmethod
    def of(cls, worker: WorkerView, budget: Budget, priority: int | None = None) -> "Load":
        """With a `priority`, less urgent prompts are left out, since the worker puts them last."""
        streams, coming, prompts = worker.report.foreign_slots, 0, []
        for claim in worker.claims:
            if claim.decodes:
                streams += claim.has_started
                coming += not claim.has_started
            if claim.unread and (priority is None or claim.priority <= priority):
                prompts.append(claim.unread)
        prompts_s = sorted(worker.pace.prefill_s(unread.start, unread.stop) for unread in prompts)
        return cls(worker.pace, budget, streams, coming, tuple(prompts_s), max(prompts, key=len, default=range(0)))

    def _slowdown(self, streams: int, unread: range) -> float:
        return self.pace.slowdown(streams, self.budget.gap_s, unread.start, unread.stop, self.budget.hold_s)

    def _stall_s(self, streams: int, busy_s: float) -> float:
        """How much later each answer ends if prompts keep the worker busy for so long, and its tokens far apart."""
        round_s = self.pace.round_s(streams)
        idle_s = slack_s(self.budget.gap_s, round_s)
        return min(busy_s / (round_s + idle_s), ANSWER_TOKENS) * idle_s

    def prefill_cost_s(self, start: int, end: int) -> tuple[float, float]:
        """The time that one more prefill adds to first tokens, and what it costs the streams here.

        A shorter prompt goes first, so it waits for some and delays the others.
        """
        own_s = self.pace.prefill_s(start, end)
        others_s = sum(min(other_s, own_s) for other_s in self.prompts_s)
        if not self.streams:
            return own_s + others_s, 0.0
        slowdown = self._slowdown(self.streams, range(start, end))
        # The stall counts once and not for each stream, or prompts would queue elsewhere while this worker had slack.
        return (own_s + others_s) * slowdown, _ANSWER_WEIGHT * self._stall_s(self.streams, own_s * slowdown)

    def cost_s(self, streams: int) -> float:
        """What the worker's prompts and this many streams would cost together."""
        answer_s = ANSWER_TOKENS * self.pace.round_s(streams)
        if not self.prompts_s:
            return _ANSWER_WEIGHT * streams * answer_s
        slowdown = self._slowdown(streams, self.longest)
        waits_s = sum(own_s * behind for behind, own_s in enumerate(reversed(self.prompts_s), 1))
        stall_s = self._stall_s(streams, sum(self.prompts_s) * slowdown)
        return waits_s * slowdown + _ANSWER_WEIGHT * streams * (answer_s + stall_s)

    @property
    def lone_stream_cost_s(self) -> float:
        return _ANSWER_WEIGHT * ANSWER_TOKENS * self.pace.step_s

    def stream_cost_s(self, after_s: float = 0.0) -> float:
        """What one more stream costs if it starts after so long, beside the coming ones and the prompts left then."""
        streams, left_s = self.streams + self.coming, sum(self.prompts_s) - after_s
        later = self._replace(prompts_s=(left_s,) if left_s > 0 else ())
        return later.cost_s(streams + 1) - later.cost_s(streams)
