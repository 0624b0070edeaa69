"""Who holds which slot, and how many cells. Grants happen on the event loop, so that they never wait for a step."""

import threading

from kvrelay_common.faults import Fault, Reason
from kvrelay_common.limits import cells_to_admit
from kvrelay_worker.scheduler.jobs import Job, State


class Slots:
    """The slots and the pool of cells. Any thread may call it."""

    def __init__(self, count: int, pool_tokens: int, slot_tokens: int) -> None:
        self._pool_tokens, self._slot_tokens = pool_tokens, slot_tokens
        self._free = list(reversed(range(count)))
        self._lock = threading.Lock()
        # Oldest first. Replaced and never changed, so that reading needs no lock.
        self.jobs: tuple[Job, ...] = ()

    @property
    def cells_used(self) -> int:
        return sum(len(job.tokens) for job in self.jobs)

    def grant(self, job: Job) -> None:
        """Gives the job a slot, or raises a Fault."""
        needed = cells_to_admit(len(job.tokens), job.tokens_to_come, job.most_tokens(self._slot_tokens))
        with self._lock:
            if not self._free:
                raise Fault(Reason.BUSY, "every slot is taken")
            if len(job.tokens) > needed or self.cells_used + needed > self._pool_tokens:
                raise Fault(Reason.BUSY, f"no room for {len(job.tokens)} tokens")
            job.slot = self._free.pop()
            job.become(State.LEASED)
            self.jobs += (job,)

    def free(self, job: Job) -> None:
        with self._lock:
            job.become(State.FREE)
            self.jobs = tuple(other for other in self.jobs if other is not job)
            self._free.append(job.slot)

    def find(self, lease: bytes) -> Job | None:
        return next((job for job in self.jobs if job.lease == lease), None)

    def to_preempt(self) -> Job | None:
        """The job that has to leave before the next step fits.

        That is one that outgrew its slot, one that has its answer, or else the youngest of the least urgent.
        """
        jobs = self.jobs
        if outgrown := next((job for job in jobs if len(job.tokens) > self._slot_tokens), None):
            return outgrown
        if self.cells_used <= self._pool_tokens:
            return None
        return max(reversed(jobs), key=lambda job: (job.is_answered, job.work.priority))
