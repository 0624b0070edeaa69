"""Ends jobs, and keeps their slots fit for the next. A slot is reused only once it is provably empty."""

import logging

import numpy as np

from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import START
from kvrelay_worker.engine.context import Run
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.errors import EngineError, ModelError, UnfitError
from kvrelay_worker.scheduler.archive import Archive
from kvrelay_worker.scheduler.jobs import Job, State
from kvrelay_worker.scheduler.outbox import Outbox
from kvrelay_worker.scheduler.slots import Slots
from kvrelay_worker.scheduler.speculation.speculation import Speculation
from kvrelay_worker.scheduler.totals import Totals
from kvrelay_worker.state.cache import Cache

log = logging.getLogger(__name__)

_CLEAR_TRIES = 3
_TEST_PROMPT = [0] * 4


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
        if archive and (job.is_running or job.state is State.WAITING):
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
        if not self._comes_clean(job.slot):
            self._rebuild(job, f"slot {job.slot} does not come clean")

    def met_non_finite(self, broken: list[Job]) -> None:
        """Fails the jobs whose logits were not finite, and scrubs their contexts."""
        for job in broken:
            self.fail(job, Fault(Reason.NON_FINITE_LOGITS, "the model gave non-finite logits"))
        self.scrub(broken)

    def scrub(self, broken: list[Job]) -> None:
        """Zeroes the whole contexts of jobs that met a NaN, since one left in a free cell can spoil any sequence."""
        for job in broken:
            self._cache.evict([*job.sources, *job.chain.page_keys(job.n_prompt)])
        for job in self._one_for_each_context(broken):
            try:
                self._packer.scrub(job.slot)
            except EngineError as error:
                self._rebuild(job, f"the engine fails a test prompt after a scrub ({error})")
            else:
                self._end_neighbours(job)

    def step_failed(self, jobs: list[Job], error: EngineError) -> None:
        """Fails the jobs of a step. The engine must then show that the fault was theirs, by running a test prompt."""
        for job in jobs:
            self.fail(job, Fault(Reason.ENGINE_FAILED, str(error)))
        for job in self._one_for_each_context(jobs):
            try:
                self._prove(job.slot)
            except EngineError as failure:
                self._rebuild(job, f"the engine failed a step and then a test prompt ({failure})")

    def _one_for_each_context(self, jobs: list[Job]) -> list[Job]:
        return list({self._packer.engine.context_slots(job.slot): job for job in jobs}.values())

    def _comes_clean(self, slot: int) -> bool:
        return any(self._packer.clear(slot) for _ in range(_CLEAR_TRIES))

    def _prove(self, slot: int) -> None:
        """Evaluates a test prompt as a step would, and leaves the slot empty. Raises EngineError."""
        drafter = self._packer.drafter
        if not self._comes_clean(slot):
            raise EngineError(f"slot {slot} does not come clean")
        for engine in filter(None, (self._packer.engine, drafter.engine if drafter else None)):
            (row,) = engine.evaluate([Run(slot, _TEST_PROMPT, START, True)])
            if row is None or not np.isfinite(row).all():
                raise EngineError("its logits are not finite")
        if not self._comes_clean(slot):
            raise EngineError(f"slot {slot} does not come clean")

    def _rebuild(self, culprit: Job, cause: str) -> None:
        """Makes the job's context anew. Raises UnfitError unless the new one works, so that nothing runs on it."""
        log.error("%s: rebuilding its context", cause)
        try:
            self._packer.rebuild(culprit.slot)
            self._prove(culprit.slot)
        except (EngineError, ModelError) as error:
            raise UnfitError(f"the engine fails even with a new context ({error})") from None
        self._end_neighbours(culprit)

    def _end_neighbours(self, culprit: Job) -> None:
        """Ends every other job that had cells in the wiped context."""
        shared = self._packer.engine.context_slots(culprit.slot)
        for job in self._slots.jobs:
            if job is not culprit and job.slot in shared and job.state not in (State.LEASED, State.POISONED):
                fault = Fault(Reason.NEIGHBOUR_RESET, "another request spoiled the context")
                self.end(job, None if job.is_answered else fault, archive=False)
