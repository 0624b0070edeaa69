"""What a job's earlier attempts have taught. Placement reads it, and only Recovery makes a new one."""

from typing import NamedTuple

from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.attempt import Side

# A worker with fewer strikes only ranks last. One with this many is passed over even if that means waiting, since a
# worker that fails every attempt always has room.
STRIKES_TO_AVOID = 2


class Strike(NamedTuple):
    """A mark against a worker on one side of an attempt. Strikes are the one way in which a job avoids a worker."""

    side: Side
    address: str


class History(NamedTuple):
    strikes: tuple[Strike, ...] = ()
    # No cached state is to be used.
    cold: bool = False
    # So many handoffs have failed that no more are tried.
    handoffs_failed: bool = False
    # The address of a prefill worker that still has the state of a failed handoff.
    resend_from: str = ""
    # A prefill is moved at most once: from this address, which has no room for it until that time.
    moved_from: str = ""
    moving_until_s: float = 0.0

    def strikes_against(self, side: Side, worker: WorkerView) -> int:
        return self.strikes.count(Strike(side, worker.address)) if self.strikes else 0

    def avoids(self, side: Side, worker: WorkerView) -> bool:
        return self.strikes_against(side, worker) >= STRIKES_TO_AVOID
