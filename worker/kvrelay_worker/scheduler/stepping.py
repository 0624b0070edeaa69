"""Runs batches through the model, and moves their jobs on toward their goals."""

import time
from collections.abc import Sequence

import numpy as np

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import Position
from kvrelay_worker.engine.context import Logits, Patch, Run
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.engine.sampler import top_logprobs
from kvrelay_worker.errors import EngineError
from kvrelay_worker.models.watch import FileWatch
from kvrelay_worker.scheduler import rotation
from kvrelay_worker.scheduler.archive import Archive
from kvrelay_worker.scheduler.batching import Batch
from kvrelay_worker.scheduler.health import SlotHealth
from kvrelay_worker.scheduler.jobs import Advanced, Answer, Job, Sampled, State
from kvrelay_worker.scheduler.outbox import Outbox
from kvrelay_worker.scheduler.pace import PaceMeter
from kvrelay_worker.scheduler.slots import Slots
from kvrelay_worker.scheduler.speculation.speculation import Speculation
from kvrelay_worker.scheduler.totals import Totals
from kvrelay_worker.scheduler.watchdog import Watchdog
from kvrelay_worker.state.sections import Section


def _run_of(job: Job, end: int) -> Run:
    start = job.n_tokens
    run = Run(job.slot, job.tokens[start:end], job.next_pos, end in (job.n_prompt, len(job.tokens)))
    if run.tokens[0] >= 0:
        return run
    first = job.chain.cuts.floor(start)
    return run._replace(patch=job.patches[first].part(start - first, end - first))


class Stepper:
    """Evaluates the batches that it is given, samples from their logits, and records what each slot then holds."""

    def __init__(
        self,
        packer: Packer,
        slots: Slots,
        health: SlotHealth,
        archive: Archive,
        outbox: Outbox,
        meter: PaceMeter,
        watchdog: Watchdog,
        totals: Totals,
        files: FileWatch,
        speculation: Speculation | None,
    ) -> None:
        self._packer, self._engine, self._slots, self._health = packer, packer.engine, slots, health
        self._archive, self._outbox, self._speculation = archive, outbox, speculation
        self._meter, self._watchdog, self._totals, self._files = meter, watchdog, totals, files

    def run(self, batch: Batch, *, is_chunk: bool) -> None:
        """Evaluates a chunk of prompt, or else a token and its drafts for each stream, and acts on the logits."""
        # An earlier batch of this step may have ended some of these.
        if not (batch := [entry for entry in batch if entry[0].is_running]):
            return
        jobs, runs = [job for job, _ in batch], [_run_of(job, end) for job, end in batch]
        speculation = None if is_chunk else self._speculation
        size = sum(len(run.tokens) for run in runs), sum(end for _, end in batch)
        started_s = time.monotonic()
        try:
            if speculation:
                self._watchdog.begin(started_s, len(runs) * (1 + self._engine.options.draft_tokens), size[1])
                round_s = self._meter.snapshot().round_s(len(runs))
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
            self._files.check()
            self._health.step_failed([job for job in jobs if job.is_running], error)
            return
        for job, row in zip(jobs, rows, strict=True):
            self._settle(job, row)
        while victim := self._slots.to_preempt():
            self._health.end(victim, Fault(Reason.PREEMPTED, "the pool of cells is full"))

    def _evaluate(
        self, jobs: Sequence[Job], runs: Sequence[Run], depth_tokens: int, *, is_chunk: bool
    ) -> list[Logits | None]:
        """Runs the batch through the model, and times it. A job whose logits are not finite is failed."""
        count, started_s = sum(len(run.tokens) for run in runs), time.monotonic()
        self._watchdog.begin(started_s, count, depth_tokens)
        rows = self._engine.evaluate(runs)
        if self._packer.drafter:
            self._packer.drafter.note(runs)
        self._files.check()  # before anything is sampled or cached
        seconds = time.monotonic() - started_s
        self._watchdog.measured(count, depth_tokens, seconds)
        self._totals.busy_s["prefill" if is_chunk else "decode"] += seconds
        if is_chunk:
            beside_streams = any(job.state is State.DECODING for job in self._slots.jobs)
            self._meter.chunk_took(jobs[0].n_tokens, count, seconds, beside_streams=beside_streams)
        elif count == len(runs):
            self._meter.batch_took(count, depth_tokens / count, seconds)
        if broken := [
            job for job, row in zip(jobs, rows, strict=True) if row is not None and not np.isfinite(row).all()
        ]:
            for job in broken:
                self._health.fail(job, Fault(Reason.NON_FINITE_LOGITS, "the model gave non-finite logits"))
            self._health.scrub(broken)
        return rows

    def _record(self, job: Job, run: Run, rows: Logits | None) -> list[int]:
        """Notes in the job what its slot has taken. Returns the tokens that a stream sampled."""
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
                self._totals.evaluated_tokens += count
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
                sections = self._archive.prefilled(job, row) if job.n_tokens <= job.n_prompt else []
            except EngineError as error:
                self._health.fail(job, Fault(Reason.ENGINE_FAILED, str(error)))
                return
            self.proceed(job, row, sections)
        self.make_room(job)

    def proceed(self, job: Job, row: Logits | None, sections: list[Section]) -> None:
        """Goes on from known tokens, however they came to be in the slot."""
        progress = wpb.PrefillProgress()
        progress.CopyFrom(job.progress)
        self._outbox.add(job, Advanced(job.n_tokens, progress, sections))
        if job.n_tokens < len(job.tokens):
            job.become(State.PREFILLING)
        elif not isinstance(job.goal, Answer):
            job.become(State.WAITING)
        else:
            assert row is not None
            self._files.check()  # the logits may come from a cache, with no step before
            job.become(State.DECODING)
            self._sample(job, row)

    def _sample(self, job: Job, row: Logits, draft: int | None = None, drafted: int = 0) -> bool:
        """Chooses the stream's next token. Returns whether that is the `draft`."""
        assert job.answer is not None
        try:
            token = job.answer.sampler.sample(row)
        except InvalidRequestError as error:
            self._health.end(job, Fault(Reason.GRAMMAR_FAILED, error.message), archive=False)
            return False
        job.tokens.append(token)
        job.answer.tokens_to_come -= 1
        wanted = job.answer.logprobs
        logprobs = [] if wanted is None else top_logprobs(row, token, wanted)
        self._outbox.add(job, Sampled(token, logprobs, drafted, token == draft))
        return token == draft

    def _is_answered(self, job: Job) -> bool:
        return not job.tokens_to_come or job.tokens[-1] in self._engine.vocabulary.ends

    def make_room(self, job: Job) -> None:
        """Frees the slot of a stream that has its last token, or the cells that have left a stream's window."""
        if job.state is not State.DECODING or job.answer is None:
            return
        if self._is_answered(job):
            self._outbox.flush()
            self._health.end(job)
        elif job.answer.window and len(job.tokens) > job.answer.window.size:
            try:
                rotation.rotate(job, job.answer.window)
            except EngineError as error:
                self._health.fail(job, Fault(Reason.ENGINE_FAILED, str(error)))
            if self._speculation:
                self._speculation.rotated(job.slot)

    def add_patch(self, job: Job, start: int, patch: Patch) -> None:
        """Gives a prefill the encoded tile that begins at token `start`."""
        if job.state is not State.PREFILLING:
            raise job.fault or Fault(Reason.STALE_LEASE, "the prefill has ended")
        job.patches[start] = patch
        job.progress.encoded_tiles += 1
