"""Placement's third stage: what a policy is given, and the costs that policies share."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.lifecycle.plan import RouteReason
from kvrelay_coordinator.core.placement.load import Budget, Load

# Below this, a handoff's round trips cost more than the pause that it spares other streams.
SHORT_TOKENS = 128
# A role that is not pinned decides only between workers that are about as good. Work of the other role counts as this
# factor and this margin dearer, and a stream on a prefill worker as dearer by this share of a stream that runs alone.
_ROLE_FACTOR, _ROLE_MARGIN_S, _ROLE_STREAMS = 1.1, 0.02, 0.75


class Candidate(NamedTuple):
    """Workers that are eligible for a job and have room for it. Without a handoff, `prefill` is `decode`."""

    prefill: WorkerView
    decode: WorkerView
    first_token_s: float
    # What the prefill costs the streams that run beside it.
    stall_s: float
    # The decode worker's.
    load: Load
    # The decode worker evaluates the prompt itself, and has fewer than SHORT_TOKENS to do.
    is_short: bool = False

    @property
    def hands_off(self) -> bool:
        return self.prefill is not self.decode


def against_role(seconds: float) -> float:
    """What a prefill is taken to cost on a worker that is not meant for it."""
    return seconds * _ROLE_FACTOR + _ROLE_MARGIN_S


@dataclass(frozen=True)
class Policy:
    """Ranks candidates. It sees only eligible ones, so no policy can break a hard rule."""

    max_gap_s: float
    max_hold_s: float = 0.0

    # Whether a prompt may be handed off at all, and whether a short one is.
    hands_off: ClassVar[bool] = True
    hands_off_short: ClassVar[bool] = False
    # Whether a worker that is not pinned may take the other role's work while a worker of that role is up.
    crosses_roles: ClassVar[bool] = False
    # Whether prefills and streams move when that pays. Under any policy, streams move off a worker that drains.
    rebalances: ClassVar[bool] = False
    # Set if every job is meant to be handed off: the reason that traces give. Any other plan is then a fallback.
    handoff_reason: ClassVar[RouteReason | None] = None

    @property
    def budget(self) -> Budget:
        return Budget(self.max_gap_s, self.max_hold_s)

    def rank(self, candidate: Candidate, demand: Demand) -> tuple[float, ...]:
        """The lowest wins: by default, the earliest first token and answer on a worker that keeps the gap budget."""
        decode, load = candidate.decode, candidate.load
        if demand.pools:  # such workers report no pace, and a request's jobs are about equally large
            return (decode.slots_taken / decode.report.status.slots,)
        round_s = decode.pace.round_s(load.streams + load.coming + 1)
        cost_s = candidate.first_token_s + candidate.stall_s
        if decode.role == "prefill" or not (candidate.is_short or candidate.prefill.role == "prefill"):
            cost_s = against_role(cost_s)
        stream_s = load.stream_cost_s(candidate.first_token_s) if demand.max_tokens else 0.0
        if decode.role == "prefill":
            stream_s += _ROLE_STREAMS * load.lone_stream_cost_s
        return round_s > self.max_gap_s, cost_s + stream_s
