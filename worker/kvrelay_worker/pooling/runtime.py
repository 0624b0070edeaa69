"""The event loop's side of a worker that embeds or reranks."""

import asyncio
import functools
import logging
import time

import numpy as np

from kvrelay.errors import ContextLengthError, InvalidRequestError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.limits import MAX_MESSAGE_BYTES
from kvrelay_common.pages import Tokens
from kvrelay_worker.engine.pooler import Pooler
from kvrelay_worker.helpers import Helpers
from kvrelay_worker.observe.metrics import Metrics
from kvrelay_worker.pooling.batches import PoolJob, PoolScheduler
from kvrelay_worker.scheduler.thread import EngineThread

log = logging.getLogger(__name__)

# A call holds no cells, so many may be open. A few batches in each keep its overhead small, and its loss too.
DEFAULT_CALLS = 64
_BATCHES_PER_CALL = 8


def _settle(outcome: asyncio.Future[Fault | None], fault: Fault | None) -> None:
    if not outcome.done():
        outcome.set_result(fault)


class PoolingRuntime:
    """Grants or refuses Pool calls, and says what the worker holds."""

    vision = None

    def __init__(
        self,
        model_name: str,
        engine: Pooler,
        scheduler: PoolScheduler,
        thread: EngineThread,
        helpers: Helpers,
        slots: int | None,
    ) -> None:
        self.model_name, self.engine, self.scheduler, self.helpers = model_name, engine, scheduler, helpers
        self._backend = ",".join(engine.weights.gpus) or "CPU"
        self._thread, self.slots = thread, slots or DEFAULT_CALLS
        self._open: dict[PoolJob, asyncio.Future[Fault | None]] = {}
        # Without pooling an input's vectors grow with it, and must still fit a message.
        self._most_rows = (MAX_MESSAGE_BYTES - (1 << 20)) // (4 * engine.dimensions)
        self.input_tokens = (
            min(engine.input_tokens, self._most_rows) if engine.pooling == "none" else engine.input_tokens
        )

    def summary(self, threads: int) -> str:
        work = "reranks" if self.engine.pooling == "rank" else f"embeds with the pooling {self.engine.pooling}"
        return f"{self._backend}, {threads} threads, {work}, inputs of up to {self.input_tokens} tokens"

    def describe(self, report: wpb.WatchResponse, coordinator_id: str, *, draining: bool) -> None:
        """Completes a report that was made as for a worker with no model."""
        engine, status = self.engine, report.status
        stuck = self.scheduler.watchdog.is_stuck(time.monotonic())
        status.state = "stuck" if stuck else "draining" if draining else "ready"
        status.role, status.open_calls = "both", len(self._open)
        report.features.append(wpb.FEATURE_FULL_PROMPTS)
        status.model, status.backend = self.model_name, self._backend
        status.fingerprint.update(engine.fingerprint)
        status.slots, status.slots_busy = self.slots, len(self._open)
        status.evaluated_tokens = self.scheduler.evaluated_tokens
        report.foreign_slots = sum(job.coordinator_id != coordinator_id for job in self._open)
        report.context_tokens, report.n_vocab = self.input_tokens, engine.vocabulary.size
        report.architecture, report.pooling = engine.weights.architecture, engine.pooling
        report.dimensions = engine.dimensions
        report.pool_call_tokens = min(_BATCHES_PER_CALL * engine.batch_tokens, self._most_rows)

    def hand_back(self, why: Fault) -> int:
        """Ends every open call with that fault, so that it is made elsewhere. Returns how many there were."""
        for outcome in self._open.values():
            _settle(outcome, why)
        return len(self._open)

    async def pool(self, request: wpb.PoolRequest, metrics: Metrics, *, draining: bool) -> wpb.PoolResponse:
        """Answers Pool. Cancelling it drops the inputs that have not begun."""
        if draining or len(self._open) >= self.slots:
            metrics.refusals.labels(Reason.BUSY).inc()
            detail = "the worker is draining" if draining else "every slot is taken"
            return wpb.PoolResponse(fault=Fault(Reason.BUSY, detail).to_proto())
        inputs = self._checked(request)
        if not inputs:
            return wpb.PoolResponse()
        outcome: asyncio.Future[Fault | None] = asyncio.get_running_loop().create_future()
        job = PoolJob(request.coordinator_id, inputs, functools.partial(self._thread.post, _settle, outcome))
        self._open[job] = outcome
        try:
            self.scheduler.submit(job)
            fault = await outcome
        finally:
            job.is_over = True
            del self._open[job]
        if fault:
            log.warning("request %s: %s", request.request_id, fault)
            metrics.faults.labels(fault.reason).inc()
            return wpb.PoolResponse(fault=fault.to_proto())
        return wpb.PoolResponse(vectors=job.vectors)

    def _checked(self, request: wpb.PoolRequest) -> list[Tokens]:
        """The inputs, if llama.cpp can take them and their vectors fit a message."""
        inputs = [list(given.ids) for given in request.inputs]
        for index, ids in enumerate(inputs):
            field = f"inputs[{index}]"
            self.engine.vocabulary.check(ids, field)
            if not ids:
                raise InvalidRequestError(f"input {index} is empty", field=field)
            if len(ids) > self.input_tokens:
                message = f"input {index} has {len(ids)} tokens, but the model takes at most {self.input_tokens}"
                raise ContextLengthError(message, field=field, prompt_tokens=len(ids), context_tokens=self.input_tokens)
        if (sum(map(len, inputs)) if self.engine.pooling == "none" else len(inputs)) > self._most_rows:
            raise InvalidRequestError(f"one call gives at most {self._most_rows} vectors", field="inputs")
        return [np.array(ids, np.int32) for ids in inputs]
