"""Whether a worker is loading, ready or draining, and what it holds. Its services all ask here."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from kvrelay.errors import InvalidRequestError, UnavailableError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.observe.metrics import Metrics
from kvrelay_worker.pooling.runtime import PoolingRuntime
from kvrelay_worker.rpc.report import describe
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import Event, Job, Leave

log = logging.getLogger(__name__)


class Standing:
    """A worker's state, on the event loop. It grants slots, and tells those who watch of each change."""

    def __init__(self, config: WorkerConfig, worker_id: str, set_serving: Callable[[bool], Awaitable[None]]) -> None:
        self._config, self._set_serving = config, set_serving
        self.id, self.instance = worker_id, secrets.token_hex(8)
        # Its --model. A host puts the model's name here, so that no path leaves the machine.
        self.source = config.model
        # Once the model is loaded, one of these two is set: the second if it embeds or reranks.
        self.runtime: Runtime | None = None
        self.pooling: PoolingRuntime | None = None
        self.draining = self.stopping = False
        self._watchers: set[asyncio.Event] = set()
        self.open_calls = 0
        # The models that the cluster has served, in order, kept for coordinators that start later. It only grows.
        self.served_models: dict[str, None] = {}
        self.describe_lenders: Callable[[wpb.WatchResponse], None] = lambda _: None
        self.metrics = Metrics(lambda: (self.report().status, self.runtime))

    def report(self, coordinator_id: str = "") -> wpb.WatchResponse:
        report = describe(
            self._config, self.id, self.runtime, coordinator_id, draining=self.draining, open_calls=self.open_calls
        )
        report.status.source = self.source
        if self.pooling:
            self.pooling.describe(report, coordinator_id, draining=self.draining)
        self.describe_lenders(report)
        return report

    @property
    def model(self) -> Runtime | PoolingRuntime | None:
        return self.runtime or self.pooling

    def changed(self) -> None:
        for watcher in self._watchers:
            watcher.set()

    def dispatch(self, events: list[tuple[Job, Event]], freed: bool) -> None:
        """Hands the engine thread's events to their calls."""
        for job, event in events:
            job.deliver(event)
        if freed:
            self.changed()

    async def set_runtime(self, runtime: Runtime | PoolingRuntime) -> None:
        if isinstance(runtime, PoolingRuntime):
            self.pooling = runtime
        else:
            self.runtime = runtime
        await self.set_draining(self.draining)

    async def set_draining(self, draining: bool) -> None:
        """Starts or ends a drain, during which the worker refuses new work and fails its health check."""
        if draining != self.draining:
            log.info("draining" if draining else "taking work again")
        self.draining = draining
        self.changed()
        await self._set_serving(self.model is not None and not draining)

    @property
    def _jobs(self) -> list[Job]:
        return list(self.runtime.scheduler.slots.jobs) if self.runtime else []

    async def hand_back(self, why: Fault, move_s: float) -> int:
        """Has the coordinators continue elsewhere what is running. Returns how many slots that is.

        Streams get `move_s` to move with their state. What is still here then is ended, to be rebuilt from its tokens.
        """
        if self.pooling:
            return self.pooling.hand_back(why)
        jobs = self._jobs
        if move_s:
            for job in jobs:
                job.deliver(Leave(why))
            with suppress(TimeoutError):
                await asyncio.wait_for(self.drained(), move_s)
        for job in self._jobs if self.draining else ():
            job.deliver(why)
        return len(jobs)

    async def drained(self) -> None:
        """Waits until the worker holds nothing, or is no longer draining."""
        with self.changes() as changed:
            while self.draining and (self.open_calls or self._jobs):
                await changed.wait()
                changed.clear()

    async def calls_ended(self) -> None:
        with self.changes() as changed:
            while self.open_calls:
                await changed.wait()
                changed.clear()

    @contextmanager
    def changes(self) -> Iterator[asyncio.Event]:
        """Gives an event that is set at each change."""
        changed = asyncio.Event()
        self._watchers.add(changed)
        try:
            yield changed
        finally:
            self._watchers.remove(changed)

    def model_with(self, weights: str | None) -> Runtime | PoolingRuntime:
        """The loaded model of either kind. Raises UnavailableError unless it has those weights, if any are named."""
        if (model := self.model) is None:
            raise UnavailableError("the worker is still loading its model")
        if weights not in (None, model.engine.fingerprint["weights"]):
            raise UnavailableError("the worker now has other weights")
        return model

    def loaded(self, weights: str | None = None) -> Runtime:
        if isinstance(model := self.model_with(weights), PoolingRuntime):
            raise InvalidRequestError("this model embeds or reranks, and cannot generate text", field="model")
        return model

    def pooling_with(self, weights: str) -> PoolingRuntime:
        if not isinstance(model := self.model_with(weights), PoolingRuntime):
            raise InvalidRequestError(
                "this model generates text: for embeddings, start it with --embedding", field="model"
            )
        return model

    def grant(self, job: Job) -> None:
        """Gives the job a slot, or raises a Fault."""
        if self.draining:
            raise Fault(Reason.BUSY, "the worker is draining")
        self.loaded().scheduler.slots.grant(job)
        self.changed()

    @contextmanager
    def counted(self) -> Iterator[None]:
        """Counts a call as open, so that a drain waits for it."""
        self.open_calls += 1
        try:
            yield
        finally:
            self.open_calls -= 1
            self.changed()
