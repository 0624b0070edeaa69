"""The engine thread's loop in a worker that embeds or reranks."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import Tokens
from kvrelay_worker.engine.context import Rows
from kvrelay_worker.engine.pooler import MOST_INPUTS, Pooler
from kvrelay_worker.errors import EngineError, UnfitError
from kvrelay_worker.models.watch import FileWatch
from kvrelay_worker.scheduler.chores import Chores
from kvrelay_worker.scheduler.watchdog import Watchdog

_MOST_FAILURES_IN_A_ROW = 3


@dataclass(eq=False)
class PoolJob:
    """The inputs of one call."""

    coordinator_id: str
    inputs: list[Tokens]
    # Called on the engine thread, once: with no fault when `vectors` is whole.
    finish: Callable[[Fault | None], None]
    vectors: list[bytes] = field(default_factory=list)
    # Any thread may set it. The inputs that are left are then skipped.
    is_over: bool = False


class PoolScheduler:
    """Fills batches with the inputs of all open calls, which take turns. So a long call holds up no short one."""

    def __init__(self, pooler: Pooler, chores: Chores, files: FileWatch, hang_timeout_s: float) -> None:
        self._pooler, self._chores, self._files = pooler, chores, files
        started_s = time.monotonic()
        pooler.prove()
        self.watchdog = Watchdog(hang_timeout_s, time.monotonic() - started_s)
        self.evaluated_tokens = 0
        self._batch: list[tuple[PoolJob, Tokens]] = []
        self._batch_tokens = self._failures = 0

    def submit(self, job: PoolJob) -> None:
        """Queues the job's inputs. Any thread may call it."""
        for tokens in job.inputs:
            self._chores.add(job, functools.partial(self._add, job, tokens))

    def run(self) -> None:
        """Runs a batch whenever it is full or no input waits, until the chores are closed."""
        while not self._chores.closed:
            if chore := self._chores.take(wait=not self._batch):
                chore()
            else:
                self._run_batch()

    def _add(self, job: PoolJob, tokens: Tokens) -> None:
        if job.is_over:
            return
        if len(self._batch) == MOST_INPUTS or self._batch_tokens + len(tokens) > self._pooler.batch_tokens:
            self._run_batch()
        self._batch.append((job, tokens))
        self._batch_tokens += len(tokens)

    def _run_batch(self) -> None:
        batch, self._batch, self._batch_tokens = [entry for entry in self._batch if not entry[0].is_over], [], 0
        if not batch:
            return
        try:
            results = self._evaluate([tokens for _, tokens in batch])
        except EngineError as error:
            self._files.check()
            for job, _ in batch:
                self._end(job, Fault(Reason.ENGINE_FAILED, str(error)))
            self._failures += 1
            if self._failures >= _MOST_FAILURES_IN_A_ROW:
                raise UnfitError(f"the engine fails every batch: {error}") from None
            return
        self._failures = 0
        for (job, _), rows in zip(batch, results, strict=True):
            job.vectors.append(rows.astype("<f4", copy=False).tobytes())
            if not np.isfinite(rows).all():
                self._end(job, Fault(Reason.NON_FINITE_LOGITS, "the model gave a non-finite vector"))
            elif len(job.vectors) == len(job.inputs):
                self._end(job, None)

    def _evaluate(self, inputs: list[Tokens]) -> list[Rows]:
        n_tokens, started_s = sum(map(len, inputs)), time.monotonic()
        self.watchdog.begin(started_s, n_tokens, n_tokens)
        try:
            results = self._pooler.pool(inputs)
        finally:
            self.watchdog.end()
        self._files.check()  # before any vector leaves
        self.watchdog.measured(n_tokens, n_tokens, time.monotonic() - started_s)
        self.evaluated_tokens += n_tokens
        return results

    @staticmethod
    def _end(job: PoolJob, fault: Fault | None) -> None:
        if not job.is_over:
            job.is_over = True
            job.finish(fault)
