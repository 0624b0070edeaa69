"""Takes a slot through a restore: begin, one section at a time, finish."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_worker.scheduler import restore
from kvrelay_worker.scheduler.archive import Archive
from kvrelay_worker.scheduler.health import SlotHealth
from kvrelay_worker.scheduler.jobs import Advanced, Ending, Job, Load, State
from kvrelay_worker.scheduler.outbox import Outbox
from kvrelay_worker.scheduler.stepping import Stepper
from kvrelay_worker.scheduler.totals import Totals
from kvrelay_worker.state.cache import Cache, Staging
from kvrelay_worker.state.sections import Section


class Restorer:
    """Fills slots with state from a cache or a peer. A restore ends in a running job or in a poisoned slot."""

    def __init__(
        self, stepper: Stepper, health: SlotHealth, cache: Cache, archive: Archive, outbox: Outbox, totals: Totals
    ) -> None:
        self._stepper, self._health, self._cache, self._archive = stepper, health, cache, archive
        self._outbox, self._totals = outbox, totals

    def begin_load(self, job: Job, n_tokens: int, staging: Staging | None) -> None:
        """Empties the slot for the state of the first `n_tokens`. With none, the job will start cold."""
        if job.state is State.FREE:
            return
        if job.state is not State.LEASED:
            self._health.clear(job)
            job.become(State.LEASED)
        job.fault, job.load, job.sources = None, Load(n_tokens, staging), []
        job.become(State.RESTORING)
        if job.packer.drafter:
            job.packer.drafter.begin(job.slot)

    @contextmanager
    def _loading(self, job: Job) -> Iterator[Load]:
        if job.state is not State.RESTORING or job.load is None:
            raise job.fault or Fault(Reason.STALE_LEASE, "the lease has ended")
        started_s = time.monotonic()
        try:
            yield job.load
        except Fault as fault:
            self._health.poison(job, fault)
            if fault.reason is Reason.NON_FINITE_LOGITS:
                self._health.scrub([job])
            raise
        finally:
            seconds = time.monotonic() - started_s
            job.progress.restore_s += seconds
            self._totals.busy_s["restore"] += seconds

    def restore(self, job: Job, inspected: restore.Inspected, *, received: bool) -> None:
        """Checks one section and puts it into the slot. A Fault leaves the slot poisoned."""
        section = inspected.section
        with self._loading(job) as load:
            try:
                restore.restore(job, load, inspected, received=received)
            except Fault as fault:
                if received:
                    raise
                self._cache.evict([section.header.key])
                raise Fault(Reason.CACHE_DAMAGED, fault.detail) from None
        if received:
            self._totals.received_bytes += section.header.length
        else:
            job.sources.append(section.header.key)
        # An exact worker computes an answer's tokens in other batches than a prompt's, so it caches only prompts.
        if section.header.n_tokens <= job.n_prompt or not job.packer.engine.exact:
            self._cache.put(section, load.staging if received else None)

    def extend_load(self, job: Job, tokens: list[int]) -> None:
        """Adds tokens that a moving stream has generated since its lease was granted."""
        with self._loading(job) as load:
            engine = job.packer.engine
            if len(job.tokens) + len(tokens) > engine.slot_tokens:
                raise Fault(Reason.UNMOVABLE, f"the stream has outgrown a slot of {engine.slot_tokens} tokens")
            if not all(0 <= token < engine.vocabulary.size for token in tokens):
                raise Fault(Reason.BAD_FRAME, "a page names a token that the model does not have")
            job.tokens += tokens
            job.chain.extend(tokens)
            load.n_tokens = len(job.tokens)

    def skip_load(self, job: Job, sections: list[Section]) -> None:
        """Leaves the slot empty, because all the state that the job is to send is cached. `sections` end it."""
        self.begin_load(job, 0, None)
        with self._loading(job):
            job.load, job.progress.cached_tokens = None, job.n_prompt
        job.become(State.WAITING)
        self._totals.resumed(job.n_prompt, pulled=False)
        self._outbox.add(job, Advanced(job.n_prompt, wpb.PrefillProgress(cached_tokens=job.n_prompt), sections))

    def finish_load(self, job: Job, ending: Ending, manifest: wpb.StateSummary | None) -> None:
        """Seals the state, and starts the job on it. A pull has no coordinator, so its `manifest` is checked here."""
        handoff = ending is not Ending.RESUME
        with self._loading(job) as load:
            summary = restore.seal(job, load, ends_prompt=handoff) if load.n_tokens else None
            if manifest is not None:
                assert load.staging is not None
                if summary != manifest:
                    raise Fault(Reason.RECEIPT_MISMATCH, "what was restored is not what the peer offered")
                job.sources.append(manifest.last_page_key)
                self._cache.settle(load.staging, publish=True)
        job.load, job.archived_tokens = None, job.n_tokens
        job.stops = [stop for stop in self._archive.stops(job) if stop > job.n_tokens]
        if handoff:
            self._outbox.add(job, wpb.Receipt(lease=job.lease, state=summary, restore_s=job.progress.restore_s))
            self._totals.restores["handoff" if ending is Ending.APPLY else "file"] += 1
        else:
            job.progress.cached_tokens = min(job.n_tokens, job.n_prompt)
            self._totals.resumed(job.progress.cached_tokens, pulled=manifest is not None)
        if ending is Ending.PUT:
            job.become(State.WAITING)
        else:
            self._stepper.proceed(job, load.row, [section for section in (load.checkpoint, load.logits) if section])
            self._stepper.make_room(job)
