"""Ends jobs, and keeps their slots fit for the next. A slot is reused only once it is provably empty."""

import logging

from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import START
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.errors import EngineError
from kvrelay_worker.scheduler.archive import Archive
from kvrelay_worker.scheduler.jobs import Job, State
from kvrelay_worker.scheduler.outbox import Outbox
from kvrelay_worker.scheduler.slots import Slots
from kvrelay_worker.scheduler.speculation.speculation import Speculation
from kvrelay_worker.scheduler.totals import Totals
from kvrelay_worker.state.cache import Cache

log = logging.getLogger(__name__)

_CLEAR_TRIES = 3


class SlotHealth:
    """Poisons, clears and frees slots. Where clearing is not enough, it zeroes or rebuilds their context."""

    def __init__(
        self,
        packer: Packer,
        slots: Slots,
        cache: Cache,
        archive: Archive,
        outbox: Outbox,
        totals: Totals,
        speculation: Speculation | None,
    ) -> None:
        self._packer, self._slots, self._cache, self._archive = packer, slots, cache, archive
        self._outbox, self._totals, self._speculation = outbox, totals, speculation

    def poison(self, job: Job, fault: Fault) -> None:
        """Stops the job's slot from computing anything more until it is cleared."""
        if job.state not in (State.FREE, State.POISONED):
            log.warning("request %s: slot %d is poisoned: %s", job.work.request_id, job.slot, fault)
            job.become(State.POISONED)
            job.fault, job.load = fault, None

    def fail(self, job: Job, fault: Fault) -> None:
        """Poisons the job's slot, and tells its call."""
        self.poison(job, fault)
        self._outbox.add(job, fault)

    def reset(self, job: Job) -> bool:
        """Ends the job at a coordinator's wish, and caches nothing of it. Returns whether it still held its slot."""
        held = job.state is not State.FREE
        self.poison(job, Fault(Reason.STALE_LEASE, "the coordinator asked for a reset"))
        self.end(job, job.fault)
        return held

    def end(self, job: Job, fault: Fault | None = None, *, archive: bool = True) -> None:
        """Frees the slot, and tells the job's call about `fault`."""
        if job.state is State.FREE:
            return
        if archive and job.is_running:
            try:
                self._archive.answered(job)
            except EngineError as error:
                log.warning("request %s: its answer is not cached: %s", job.work.request_id, error)
        self.clear(job)
        self._slots.free(job)
        job.load, job.fault = None, job.fault or fault
        self._outbox.note_freed_slot()
        if fault:
            self._outbox.add(job, fault)

    def clear(self, job: Job) -> None:
        """Empties the job's slot, which the job keeps."""
        if job.state is State.POISONED:
            assert job.fault is not None
            self._totals.resets[job.fault.reason] += 1
        job.n_tokens, job.next_pos = 0, START
        job.patches.clear()
        if self._speculation:
            self._speculation.clear(job.slot)
        if not any(self._packer.clear(job.slot) for _ in range(_CLEAR_TRIES)):
            log.error("slot %d does not come clean: rebuilding its context", job.slot)
            self._packer.rebuild(job.slot)
            self._end_neighbours(job)

    def scrub(self, broken: list[Job]) -> None:
        """Zeroes the whole contexts of jobs that met a NaN, since one left in a free cell can spoil any sequence."""
        for job in broken:
            self._cache.evict([*job.sources, *job.chain.page_keys(job.n_prompt)])
        for job in {self._packer.engine.context_slots(job.slot): job for job in broken}.values():
            try:
                self._packer.scrub(job.slot)
            except EngineError as error:
                log.error("rebuilding the context: %s", error)
                self._packer.rebuild(job.slot)
            self._end_neighbours(job)

    def _end_neighbours(self, culprit: Job) -> None:
        """Ends every other job that had cells in the wiped context."""
        shared = self._packer.engine.context_slots(culprit.slot)
        for job in self._slots.jobs:
            if job is not culprit and job.slot in shared and job.state not in (State.LEASED, State.POISONED):
                self.end(job, Fault(Reason.NEIGHBOUR_RESET, "another request spoiled the context"), archive=False)
