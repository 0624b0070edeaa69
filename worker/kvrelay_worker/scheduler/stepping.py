"""Runs batches through the model, and moves their jobs on toward their goals."""

import time
from collections.abc import Sequence
from typing import cast

import numpy as np

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_worker.engine.context import Logits, Patch, Run
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.engine.sampler import is_finite
from kvrelay_worker.engine.scorer import Scorer
from kvrelay_worker.errors import EngineError
from kvrelay_worker.models.watch import FileWatch
from kvrelay_worker.scheduler.answering import Answerer
from kvrelay_worker.scheduler.archive import Archive
from kvrelay_worker.scheduler.batching import Batch
from kvrelay_worker.scheduler.departures import Departures
from kvrelay_worker.scheduler.health import SlotHealth
from kvrelay_worker.scheduler.jobs import Advanced, Answer, Job, State
from kvrelay_worker.scheduler.outbox import Outbox
from kvrelay_worker.scheduler.pace import PaceMeter
from kvrelay_worker.scheduler.speculation.speculation import Speculation
from kvrelay_worker.scheduler.totals import Totals
from kvrelay_worker.scheduler.watchdog import Watchdog
from kvrelay_worker.state.sections import Section


def _run_of(job: Job, end: int) -> Run:
    start = job.n_tokens
    run = Run(job.slot, job.tokens[start:end], job.next_pos, end in (job.n_prompt, len(job.tokens)))
    if job.scorer:  # a row for each token, as a draft's have
        return run._replace(wants_logits=True, drafted=end - start - 1)
    if run.tokens[0] >= 0:
        return run
    first = job.chain.cuts.floor(start)
    return run._replace(patch=job.patches[first].part(start - first, end - first))


class Stepper:
    """Evaluates the batches that it is given, records what each slot then holds, and passes the logits on."""

    def __init__(
        self,
        packer: Packer,
        *,
        answerer: Answerer,
        departures: Departures,
        health: SlotHealth,
        archive: Archive,
        outbox: Outbox,
        meter: PaceMeter,
        watchdog: Watchdog,
        totals: Totals,
        files: FileWatch,
        speculation: Speculation | None,
    ) -> None:
        self._packer, self._answerer, self._departures, self._health = packer, answerer, departures, health
        self._archive, self._outbox, self._speculation = archive, outbox, speculation
        self._meter, self._watchdog, self._totals, self._files = meter, watchdog, totals, files

    def run_round(self, batch: Batch, spacing_s: float) -> None:
        """Gives each stream a token, or several from a draft. With a `spacing_s` they are running ahead."""
        # An earlier batch of this step may have ended some of these.
        if not (batch := [entry for entry in batch if entry[0].is_running]):
            return
        jobs, runs = [job for job, _ in batch], [_run_of(job, end) for job, end in batch]
        depth_tokens, started_s = sum(end for _, end in batch), time.monotonic()
        try:
            if jobs[0].state is State.PREFILLING:  # an exact replay, which is alone in its batch
                self._take_known_tokens(jobs, runs, self._evaluate(runs, depth_tokens, "decode"))
            elif self._speculation and not any(job.pause for job in jobs):
                runs = self._speculate(self._speculation, jobs, runs, depth_tokens, spacing_s)
            else:
                self._sample(jobs, runs, self._evaluate(runs, depth_tokens, "decode"), spacing_s)
        except EngineError as error:
            self._failed(jobs, error)
            return
        if not any(run.drafted for run in runs):
            self._meter.batch_took(len(runs), depth_tokens / len(runs), time.monotonic() - started_s)
        for job in jobs:
            self._answerer.make_room(job)

    def run_chunk(self, batch: Batch, *, beside_streams: bool) -> None:
        """Evaluates tokens that are already known. The time of caching their pages counts as the chunk's."""
        if not (batch := [entry for entry in batch if entry[0].state is State.PREFILLING]):
            return
        jobs, runs = [job for job, _ in batch], [_run_of(job, end) for job, end in batch]
        start, started_s = jobs[0].n_tokens, time.monotonic()
        try:
            self._take_known_tokens(jobs, runs, self._evaluate(runs, sum(end for _, end in batch), "prefill"))
        except EngineError as error:
            self._failed(jobs, error)
            return
        count = sum(len(run.tokens) for run in runs)
        self._meter.chunk_took(start, count, time.monotonic() - started_s, beside_streams=beside_streams)
        for job in jobs:
            self._answerer.make_room(job)

    def _failed(self, jobs: Sequence[Job], error: EngineError) -> None:
        self._files.check()
        self._health.step_failed([job for job in jobs if job.is_running], error)

    def _evaluate(self, runs: Sequence[Run], depth_tokens: int, work: str) -> list[Logits | None]:
        count, started_s = sum(len(run.tokens) for run in runs), time.monotonic()
        self._watchdog.begin(started_s, count, depth_tokens)
        rows = self._packer.engine.evaluate(runs)
        if self._packer.drafter:
            self._packer.drafter.note(runs)
        self._files.check()  # before anything is sampled or cached
        seconds = time.monotonic() - started_s
        self._watchdog.measured(count, depth_tokens, seconds)
        self._totals.busy_s[work] += seconds
        return rows

    def _speculate(
        self, speculation: Speculation, jobs: Sequence[Job], runs: list[Run], depth_tokens: int, spacing_s: float
    ) -> list[Run]:
        """Runs the round with drafts added, and returns its runs."""
        started_s, round_s = time.monotonic(), self._meter.snapshot().round_s(len(runs))
        self._watchdog.begin(started_s, len(runs) * (1 + self._packer.engine.options.draft_tokens), depth_tokens)
        runs = speculation.extend(jobs, runs, round_s)
        rows = cast(list[Logits], self._evaluate(runs, depth_tokens, "decode"))
        # Every row is used before any draft is taken back, which may evaluate.
        if (sampled := self._answerer.sample_round(jobs, runs, rows, spacing_s)) is None:
            return runs
        for job, run, tokens in zip(jobs, runs, sampled, strict=True):
            if job.state is State.DECODING:
                speculation.conclude(run, tokens)
        if lengths := [run.drafted for run in runs if run.drafted]:
            self._files.check()
            speculation.governor.took(lengths, ((time.monotonic() - started_s) / round_s - 1) * len(runs))
        return runs

    def _sample(self, jobs: list[Job], runs: list[Run], rows: list[Logits | None], spacing_s: float) -> None:
        """Samples for every stream but those that are to pause, which keep their rows."""
        if self._met_non_finite([(job, row) for job, row in zip(jobs, rows, strict=True) if job.pause]):
            return
        going = [index for index, job in enumerate(jobs) if not job.pause]
        logits = cast(list[Logits], rows)
        self._answerer.sample_round(
            [jobs[index] for index in going],
            [runs[index] for index in going],
            [logits[index] for index in going],
            spacing_s,
        )
        for job, row in zip(jobs, logits, strict=True):
            if (pause := job.pause) and job.state is State.DECODING:
                job.advance(1)
                self._departures.stop_at(job, pause, row)

    def _met_non_finite(self, rows: Sequence[tuple[Job, Logits | None]]) -> bool:
        """Fails the jobs whose logits are not finite. Their neighbours in the context then end too."""
        if broken := [job for job, row in rows if row is not None and not all(map(is_finite, np.atleast_2d(row)))]:
            self._health.met_non_finite(broken)
        return bool(broken)

    def _take_known_tokens(self, jobs: Sequence[Job], runs: Sequence[Run], rows: Sequence[Logits | None]) -> None:
        if self._met_non_finite(list(zip(jobs, rows, strict=True))):
            return
        for job, run, row in zip(jobs, runs, rows, strict=True):
            if job.state is not State.PREFILLING:  # a neighbour's end took its context along
                continue
            self._record(job, run)
            if job.scorer and row is not None:
                self._score(job, job.scorer, np.atleast_2d(row))
            else:
                self._archive_and_proceed(job, row)

    def _archive_and_proceed(self, job: Job, row: Logits | None) -> None:
        self.proceed(job, row, self._archive.prefilled(job, row) if job.n_tokens <= job.n_prompt else [])

    def _score(self, job: Job, scorer: Scorer, rows: Logits) -> None:
        """Reports the logprobs of the chunk that the slot has just taken."""
        self._outbox.add(job, scorer.score(job.n_tokens - len(rows), rows))
        if job.n_tokens == job.n_prompt:
            job.scorer = None
        if not self._packer.engine.exact:
            self._archive_and_proceed(job, rows[-1])
        elif job.scorer is None:
            # These chunks are off the exact grid, so the state for the cache and the answer is computed anew.
            self._health.clear(job)

    def _record(self, job: Job, run: Run) -> None:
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

    def proceed(self, job: Job, row: Logits | None, sections: list[Section]) -> None:
        """Goes on from known tokens, however they came to be in the slot: with the next, or with the job's goal."""
        progress = wpb.PrefillProgress()
        progress.CopyFrom(job.progress)
        self._outbox.add(job, Advanced(job.n_tokens, progress, sections))
        if job.n_tokens < len(job.tokens):
            if job.state is not State.PREFILLING:
                job.set_deadline(self._meter.snapshot().prefill_s(job.n_tokens, len(job.tokens)))
            job.become(State.PREFILLING)
        elif isinstance(job.goal, Answer):
            assert row is not None
            self._files.check()  # the logits may come from a cache, with no step before
            self._answerer.start(job, row)
        else:
            job.become(State.WAITING)

    def make_room(self, job: Job) -> None:
        """Sees to what follows a first token that came without a step."""
        self._answerer.make_room(job)

    def add_patch(self, job: Job, start: int, patch: Patch) -> None:
        """Gives a prefill the encoded tile that begins at token `start`."""
        if job.state is not State.PREFILLING:
            raise job.fault or Fault(Reason.STALE_LEASE, "the prefill has ended")
        job.patches[start] = patch
        job.progress.encoded_tiles += 1
