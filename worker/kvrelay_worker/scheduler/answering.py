"""Turns a stream's logits into tokens, and sees to what follows each: its end, its window, its filled pages."""

import functools
import time
from collections.abc import Sequence

from kvrelay.errors import InvalidRequestError
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_worker.engine.context import Logits, Run
from kvrelay_worker.engine.pickers import Outcome, Pickers
from kvrelay_worker.engine.sampler import NonFiniteLogitsError, Pick, is_finite
from kvrelay_worker.errors import EngineError
from kvrelay_worker.scheduler import rotation
from kvrelay_worker.scheduler.archive import Archive
from kvrelay_worker.scheduler.chores import Chores
from kvrelay_worker.scheduler.health import SlotHealth
from kvrelay_worker.scheduler.jobs import Answer, Job, Sampled, State
from kvrelay_worker.scheduler.outbox import Outbox
from kvrelay_worker.scheduler.speculation.speculation import Speculation


def _answer_of(job: Job) -> Answer:
    assert isinstance(job.goal, Answer)
    return job.goal


class Answerer:
    """Serves the jobs whose goal is an Answer, from their first token on."""

    def __init__(
        self,
        pickers: Pickers,
        health: SlotHealth,
        archive: Archive,
        outbox: Outbox,
        chores: Chores,
        speculation: Speculation | None,
    ) -> None:
        self._pickers, self._health, self._archive = pickers, health, archive
        self._outbox, self._chores, self._speculation = outbox, chores, speculation

    def start(self, job: Job, row: Logits) -> None:
        """Makes a stream of a job whose slot holds all its tokens. `row` is finite, and follows the last of them."""
        job.become(State.DECODING)
        self._take(job, self._pick(job, row), time.monotonic())

    def sample_round(
        self, jobs: Sequence[Job], runs: Sequence[Run], rows: Sequence[Logits], spacing_s: float
    ) -> list[list[int]] | None:
        """Returns the tokens that each stream got; or None, with none sampled, if any row was not finite.

        With a `spacing_s`, the streams are running ahead, and their clients are to get the tokens that far apart.
        """
        entries = []
        for job, run, row in zip(jobs, runs, rows, strict=True):
            answer = _answer_of(job)
            entries.append((answer.sampler, row[0] if run.drafted else row, answer.logprobs))
        outcomes = self._pickers.pick_all(entries)
        broken = [
            job
            for job, run, row, outcome in zip(jobs, runs, rows, outcomes, strict=True)
            if isinstance(outcome, NonFiniteLogitsError) or (run.drafted and not all(map(is_finite, row[1:])))
        ]
        if broken:
            self._health.met_non_finite(broken)
            return None
        now_s = time.monotonic()
        return [self._accept(*entry, now_s, spacing_s) for entry in zip(jobs, runs, rows, outcomes, strict=True)]

    def _accept(self, job: Job, run: Run, rows: Logits, first: Outcome, now_s: float, spacing_s: float) -> list[int]:
        """Takes the run's first token, and then one more for as long as each is the one that was drafted."""
        if job.state is not State.DECODING:  # a neighbour's end took its context along
            return []
        answer, n_before = _answer_of(job), len(job.tokens)
        answer.lead_s = min(max(answer.release_s + spacing_s - now_s, 0), job.work.max_hold_s)
        for index in range(1 + run.drafted):
            job.advance(1)
            draft = run.tokens[index + 1] if index < run.drafted else None
            outcome = self._pick(job, rows[index]) if index else first
            token = self._take(job, outcome, now_s + answer.lead_s, draft, 0 if index else run.drafted)
            if token is None or token != draft or job.is_answered:
                break
        return job.tokens[n_before:]

    def _pick(self, job: Job, row: Logits) -> Outcome:
        answer = _answer_of(job)
        return self._pickers.pick_all([(answer.sampler, row, answer.logprobs)])[0]

    def _take(
        self, job: Job, outcome: Outcome, release_s: float, draft: int | None = None, drafted: int = 0
    ) -> int | None:
        """Adds the token to the job, and tells its call. If no token was allowed, it ends the job and returns None."""
        if not isinstance(outcome, Pick):
            assert isinstance(outcome, InvalidRequestError)
            self._health.end(job, Fault(Reason.GRAMMAR_FAILED, outcome.message), archive=False)
            return None
        answer, token = _answer_of(job), outcome.token
        job.tokens.append(token)
        is_end = token in answer.sampler.ends
        answer.tokens_to_come = 0 if is_end else answer.tokens_to_come - 1
        answer.release_s = 0.0 if job.is_answered else release_s
        self._outbox.add(job, Sampled(outcome, is_end, answer.release_s, drafted, token == draft))
        return token

    def make_room(self, job: Job) -> None:
        """After a stream's token: frees the cells that have left its window, or has its state archived."""
        if job.state is not State.DECODING:
            return
        window = _answer_of(job).window
        if job.is_answered:
            job.become(State.WAITING)
            self._outbox.hurry()
            self._chores.add(job, functools.partial(self._health.end, job))
        elif window and len(job.tokens) > window.size:
            try:
                rotation.rotate(job, window)
            except EngineError as error:
                self._health.fail(job, Fault(Reason.ENGINE_FAILED, str(error)))
            if self._speculation:
                self._speculation.rotated(job.slot)
        elif job.n_tokens // PAGE_TOKENS > _answer_of(job).filled_pages:
            _answer_of(job).filled_pages = job.n_tokens // PAGE_TOKENS
            self._chores.add(job, functools.partial(self._store_filled_pages, job))

    def _store_filled_pages(self, job: Job) -> None:
        """One page in each chore. If llama.cpp cannot export it, the answer's end will try again, and say so."""
        try:
            stored = job.state is State.DECODING and self._archive.store_filled_page(job)
        except EngineError:
            return
        if stored:
            self._chores.add(job, functools.partial(self._store_filled_pages, job))
