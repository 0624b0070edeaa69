"""Moves jobs through their slots. Everything here runs on the engine thread, and nothing here waits."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import START, Position
from kvrelay_worker.engine.context import Logits, Patch, Run
from kvrelay_worker.engine.sampler import top_logprobs
from kvrelay_worker.engine.units import Units
from kvrelay_worker.errors import EngineError
from kvrelay_worker.scheduler import restore, rotation
from kvrelay_worker.scheduler.archive import Archive
from kvrelay_worker.scheduler.batching import Batch, Batcher
from kvrelay_worker.scheduler.jobs import Advanced, Ending, Event, Job, Load, Sampled, State
from kvrelay_worker.scheduler.pace import PaceMeter
from kvrelay_worker.scheduler.slots import Slots
from kvrelay_worker.scheduler.speculation.speculation import Speculation
from kvrelay_worker.scheduler.totals import Totals
from kvrelay_worker.scheduler.watchdog import Watchdog
from kvrelay_worker.state.cache import Cache, Staging
from kvrelay_worker.state.sections import Section

log = logging.getLogger(__name__)

_RESET_TRIES = 3
_RUNNING = (State.PREFILLING, State.DECODING)


def _run_of(job: Job, end: int) -> Run:
    start = job.n_tokens
    run = Run(job.slot, job.tokens[start:end], job.next_pos, end in (job.n_prompt, len(job.tokens)))
    if run.tokens[0] >= 0:
        return run
    first = job.chain.cuts.floor(start)
    return run._replace(patch=job.patches[first].part(start - first, end - first))


class Scheduler:
    def __init__(
        self,
        units: Units,
        cache: Cache,
        archive: Archive,
        watchdog: Watchdog,
        publish: Callable[[list[tuple[Job, Event]], bool], None],
        stream_interval_s: float = 0.0,
        speculation: Speculation | None = None,
    ) -> None:
        """`publish` takes events, and whether a slot was freed, to the event loop."""
        self.engine = engine = units.engine
        self.units, self.watchdog, self._speculation = units, watchdog, speculation
        self.slots = Slots(engine.slots, engine.pool_tokens, engine.slot_tokens)
        self.meter = PaceMeter(engine.prompt_token_s, engine.step_s, *units.state_sizes())
        self._batcher = Batcher(self.meter, engine.batch_tokens, exact=engine.exact)
        self.totals, self.evaluated_tokens = Totals(), 0
        self._cache, self.archive, self._publish = cache, archive, publish
        self._events: list[tuple[Job, Event]] = []
        self._freed = False
        self._stream_interval_s, self._flushed_s = stream_interval_s, 0.0

    def step(self) -> bool:
        """Returns False if there was nothing to do."""
        started_s = time.monotonic()
        batches = self._batcher.round(self.slots.jobs)
        for batch in batches:
            self._run(batch, is_chunk=False)
            if self._freed or time.monotonic() - self._flushed_s >= self._stream_interval_s:
                self.flush()
        if chunk := self._batcher.chunk(self.slots.jobs, time.monotonic() - started_s):
            self.flush()
            self._run(chunk, is_chunk=True)
        if chunk or not batches:
            self.flush()
        return bool(batches or chunk)

    def _run(self, batch: Batch, *, is_chunk: bool) -> None:
        # An earlier batch of this step may have ended some of these.
        if not (batch := [entry for entry in batch if entry[0].state in _RUNNING]):
            return
        jobs, runs = [job for job, _ in batch], [_run_of(job, end) for job, end in batch]
        speculation = None if is_chunk else self._speculation
        size = sum(len(run.tokens) for run in runs), sum(end for _, end in batch)
        started_s = time.monotonic()
        try:
            if speculation:
                self.watchdog.begin(started_s, len(runs) * (1 + self.engine.options.draft_tokens), size[1])
                round_s = self.meter.snapshot().round_s(len(runs))
                runs = speculation.extend(jobs, runs, round_s)
            rows = self._evaluate(jobs, runs, size[1], is_chunk=is_chunk)
            # Every row is used before any draft is taken back, which may evaluate.
            sampled = [self._record(*entry) for entry in zip(jobs, runs, rows, strict=True)]
            if speculation:
                for job, run, tokens in zip(jobs, runs, sampled, strict=True):
                    if job.state is State.DECODING:
                        speculation.conclude(run, tokens)
                if lengths := [run.drafted for run in runs if run.drafted]:
                    speculation.governor.took(lengths, ((time.monotonic() - started_s) / round_s - 1) * len(runs))
        except EngineError as error:
            for job in (job for job in jobs if job.state in _RUNNING):
                self.fail(job, Fault(Reason.ENGINE_FAILED, str(error)))
            return
        for job, row in zip(jobs, rows, strict=True):
            self._settle(job, row)
        while victim := self.slots.to_preempt():
            self.end(victim, Fault(Reason.PREEMPTED, "the pool of cells is full"))

    def flush(self) -> None:
        if self._events or self._freed:
            self._publish(self._events, self._freed)
            self._events, self._freed, self._flushed_s = [], False, time.monotonic()

    def _evaluate(
        self, jobs: Sequence[Job], runs: Sequence[Run], depth_tokens: int, *, is_chunk: bool
    ) -> list[Logits | None]:
        """Jobs that are not sound afterwards are no longer running."""
        count, started_s = sum(len(run.tokens) for run in runs), time.monotonic()
        self.watchdog.begin(started_s, count, depth_tokens)
        rows = self.engine.evaluate(runs)
        if self.units.drafter:
            self.units.drafter.note(runs)
        seconds = time.monotonic() - started_s
        self.watchdog.measured(count, depth_tokens, seconds)
        self.totals.busy_s["prefill" if is_chunk else "decode"] += seconds
        if is_chunk:
            beside_streams = any(job.state is State.DECODING for job in self.slots.jobs)
            self.meter.chunk_took(jobs[0].n_tokens, count, seconds, beside_streams=beside_streams)
        elif count == len(runs):
            self.meter.batch_took(count, depth_tokens / count, seconds)
        if broken := [
            job for job, row in zip(jobs, rows, strict=True) if row is not None and not np.isfinite(row).all()
        ]:
            for job in broken:
                self.fail(job, Fault(Reason.NON_FINITE_LOGITS, "the model gave non-finite logits"))
            self._scrub(broken)
        return rows

    def _record(self, job: Job, run: Run, rows: Logits | None) -> list[int]:
        """Returns the tokens that a stream sampled."""
        if job.state is State.DECODING:
            assert rows is not None
            return self._check_drafts(job, run, rows if run.drafted else rows[np.newaxis])
        if job.state is State.PREFILLING:
            count, cuts = len(run.tokens), job.chain.cuts
            if run.patch and cuts.floor(job.n_tokens + count) > job.n_tokens:
                del job.patches[cuts.floor(job.n_tokens)]
            job.n_tokens += count
            job.next_pos = cuts.position(job.n_tokens)
            if job.n_tokens > job.n_prompt:
                job.progress.replayed_tokens += count
            else:
                job.progress.evaluated_tokens += count
                self.evaluated_tokens += count
        return []

    def _check_drafts(self, job: Job, run: Run, rows: Logits) -> list[int]:
        first = len(job.tokens)
        for index, row in enumerate(rows):
            job.n_tokens, job.next_pos = job.n_tokens + 1, Position(job.next_pos + 1)
            draft = run.tokens[index + 1] if index < run.drafted else None
            if not self._sample(job, row, draft, 0 if index else run.drafted) or self._is_answered(job):
                break
        return job.tokens[first:]

    def _settle(self, job: Job, row: Logits | None) -> None:
        if job.state is State.PREFILLING:
            try:
                sections = self.archive.prefilled(job, row) if job.n_tokens <= job.n_prompt else []
            except EngineError as error:
                self.fail(job, Fault(Reason.ENGINE_FAILED, str(error)))
                return
            self._proceed(job, row, sections)
        self._make_room(job)

    def _proceed(self, job: Job, row: Logits | None, sections: list[Section]) -> None:
        """Goes on from known tokens, however they came to be in the slot."""
        progress = wpb.PrefillProgress()
        progress.CopyFrom(job.progress)
        self._events.append((job, Advanced(job.n_tokens, progress, sections)))
        if job.n_tokens < len(job.tokens):
            job.become(State.PREFILLING)
        elif job.answer is None:
            job.become(State.WAITING)
        else:
            assert row is not None
            job.become(State.DECODING)
            self._sample(job, row)

    def _sample(self, job: Job, row: Logits, draft: int | None = None, drafted: int = 0) -> bool:
        """Returns whether the token is the `draft`."""
        assert job.answer is not None
        try:
            token = job.answer.sampler.sample(row)
        except InvalidRequestError as error:
            self.end(job, Fault(Reason.GRAMMAR_FAILED, error.message), archive=False)
            return False
        job.tokens.append(token)
        job.answer.tokens_to_come -= 1
        wanted = job.answer.logprobs
        logprobs = [] if wanted is None else top_logprobs(row, token, wanted)
        self._events.append((job, Sampled(token, logprobs, drafted, token == draft)))
        return token == draft

    def _is_answered(self, job: Job) -> bool:
        return not job.tokens_to_come or job.tokens[-1] in self.engine.vocabulary.ends

    def _make_room(self, job: Job) -> None:
        """After a stream's token: frees its slot, or the cells that have left its window."""
        if job.state is not State.DECODING or job.answer is None:
            return
        if self._is_answered(job):
            self.flush()
            self.end(job)
        elif job.answer.window and len(job.tokens) > job.answer.window.size:
            try:
                rotation.rotate(job, job.answer.window)
            except EngineError as error:
                self.fail(job, Fault(Reason.ENGINE_FAILED, str(error)))
            if self._speculation:
                self._speculation.rotated(job.slot)

    def add_patch(self, job: Job, start: int, patch: Patch) -> None:
        if job.state is not State.PREFILLING:
            raise job.fault or Fault(Reason.STALE_LEASE, "the prefill has ended")
        job.patches[start] = patch
        job.progress.encoded_tiles += 1

    def begin_load(self, job: Job, n_tokens: int, staging: Staging | None) -> None:
        """Empties the slot for the state of the first `n_tokens`. With none, the job will start cold."""
        if job.state is State.FREE:
            return
        if job.state is not State.LEASED:
            self._clear(job)
            job.become(State.LEASED)
        job.fault, job.load, job.sources = None, Load(n_tokens, staging), []
        job.become(State.RESTORING)
        if job.units.drafter:
            job.units.drafter.begin(job.slot)

    @contextmanager
    def _loading(self, job: Job) -> Iterator[Load]:
        if job.state is not State.RESTORING or job.load is None:
            raise job.fault or Fault(Reason.STALE_LEASE, "the lease has ended")
        started_s = time.monotonic()
        try:
            yield job.load
        except Fault as fault:
            self.poison(job, fault)
            if fault.reason is Reason.NON_FINITE_LOGITS:
                self._scrub([job])
            raise
        finally:
            seconds = time.monotonic() - started_s
            job.progress.restore_s += seconds
            self.totals.busy_s["restore"] += seconds

    def restore(self, job: Job, section: Section, *, received: bool) -> None:
        with self._loading(job) as load:
            try:
                restore.restore(job, load, section, received=received)
            except Fault as fault:
                if received:
                    raise
                self._cache.evict([section.header.key])
                raise Fault(Reason.CACHE_DAMAGED, fault.detail) from None
        if received:
            self.totals.received_bytes += section.header.length
        else:
            job.sources.append(section.header.key)
        self._cache.put(section, load.staging if received else None)

    def finish_load(self, job: Job, ending: Ending, manifest: wpb.StateSummary | None) -> None:
        """A pull has no coordinator between its two ends, so its `manifest` is checked here."""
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
        job.stops = [stop for stop in self.archive.stops(job) if stop > job.n_tokens]
        if handoff:
            self._events.append((job, wpb.Receipt(lease=job.lease, state=summary, restore_s=job.progress.restore_s)))
            self.totals.restores["handoff" if ending is Ending.APPLY else "file"] += 1
        else:
            job.progress.cached_tokens = min(job.n_tokens, job.n_prompt)
            self.totals.resumed(job.progress.cached_tokens, pulled=manifest is not None)
        if ending is Ending.PUT:
            job.become(State.WAITING)
        else:
            self._proceed(job, load.row, [section for section in (load.checkpoint, load.logits) if section])
            self._make_room(job)

    def export_page(self, job: Job, end: int) -> Section:
        if job.state not in (State.PREFILLING, State.WAITING):
            raise job.fault or Fault(Reason.STALE_LEASE, "the prefill has ended")
        try:
            return self.archive.page(job, end)
        except EngineError as error:
            raise Fault(Reason.ENGINE_FAILED, str(error)) from None

    def poison(self, job: Job, fault: Fault) -> None:
        """The slot computes nothing more until it is reset."""
        if job.state not in (State.FREE, State.POISONED):
            log.warning("request %s: slot %d is poisoned: %s", job.work.request_id, job.slot, fault)
            job.become(State.POISONED)
            job.fault, job.load = fault, None

    def fail(self, job: Job, fault: Fault) -> None:
        self.poison(job, fault)
        self._events.append((job, fault))

    def reset(self, job: Job) -> bool:
        held = job.state is not State.FREE
        self.poison(job, Fault(Reason.STALE_LEASE, "the coordinator asked for a reset"))
        self.end(job, job.fault)
        return held

    def end(self, job: Job, fault: Fault | None = None, *, archive: bool = True) -> None:
        """Frees the slot, and tells the job's call about `fault`."""
        if job.state is State.FREE:
            return
        if archive and job.state in _RUNNING:
            try:
                self.archive.answered(job)
            except EngineError as error:
                log.warning("request %s: its answer is not cached: %s", job.work.request_id, error)
        self._clear(job)
        self.slots.free(job)
        job.load, job.answer, job.fault, self._freed = None, None, job.fault or fault, True
        if fault:
            self._events.append((job, fault))

    def _clear(self, job: Job) -> None:
        if job.state is State.POISONED:
            assert job.fault is not None
            self.totals.resets[job.fault.reason] += 1
        job.n_tokens, job.next_pos = 0, START
        job.patches.clear()
        if self._speculation:
            self._speculation.clear(job.slot)
        if not any(self.units.clear(job.slot) for _ in range(_RESET_TRIES)):
            log.error("slot %d does not come clean: rebuilding its context", job.slot)
            self.units.rebuild(job.slot)
            self._evict_neighbours(job)

    def _scrub(self, broken: list[Job]) -> None:
        """A NaN left in a free cell can spoil any later sequence, so whole contexts are zeroed."""
        for job in broken:
            self._cache.evict([*job.sources, *job.chain.page_keys(job.n_prompt)])
        for job in {self.engine.context_slots(job.slot): job for job in broken}.values():
            try:
                self.units.scrub(job.slot)
            except EngineError as error:
                log.error("rebuilding the context: %s", error)
                self.units.rebuild(job.slot)
            self._evict_neighbours(job)

    def _evict_neighbours(self, culprit: Job) -> None:
        """Their cells are gone."""
        shared = self.engine.context_slots(culprit.slot)
        for job in self.slots.jobs:
            if job is not culprit and job.slot in shared and job.state not in (State.LEASED, State.POISONED):
                self.end(job, Fault(Reason.NEIGHBOUR_RESET, "another request spoiled the context"), archive=False)
