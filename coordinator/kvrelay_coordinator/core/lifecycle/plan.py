"""What placement has decided for one attempt, and why."""

from dataclasses import dataclass
from enum import StrEnum, auto

from kvrelay_common.faults import Fault
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.attempt import Side


class RouteReason(StrEnum):
    """A trace's `route_reason`. The values are public."""

    # The decode worker evaluates the prompt.
    SHORT_PROMPT = auto()
    CACHED = auto()
    LOCAL_IS_SOONER = auto()
    ROUTE_LOCAL = auto()
    NO_PREFILL_WORKER = auto()
    HANDOFFS_FAILED = auto()
    # Another worker does, and hands it off.
    HANDOFF_IS_SOONER = auto()
    PREFILL_ROLE = auto()
    SPARES_STREAMS = auto()
    ROUTE_REMOTE = auto()
    PINNED_ROLES = auto()
    NEEDS_PROJECTOR = auto()
    PREFILL_CAP = auto()
    # A worker of the prefill role answers.
    DECODE_WORKERS_BUSIER = auto()
    NO_DECODE_WORKER = auto()
    ONLY_PREFILL_WORKER = "only_reader"
    # Any of the three.
    NAMED = auto()
    MOVED = auto()


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The workers of one attempt. Without a handoff, `prefill` is `decode`."""

    prefill: WorkerView
    decode: WorkerView
    reason: RouteReason
    first_token_s: float = 0.0
    stall_s: float = 0.0
    # What the prefill worker is expected to find, in its own cache or at `source`.
    cached_tokens: int = 0
    source: WorkerView | None = None
    # Why this is not the plan that a healthy cluster would have made.
    fallback: Fault | None = None
    # Should the prefill worker refuse, the decode worker may evaluate the prompt in the slot that it has leased.
    may_go_local: bool = True

    @property
    def hands_off(self) -> bool:
        return self.prefill is not self.decode

    def worker(self, side: Side) -> WorkerView:
        return self.prefill if side is Side.PREFILL else self.decode
