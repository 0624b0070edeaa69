"""The worker's gRPC service: it checks who may do what, and leaves the work to the calls."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import grpc

from kvrelay.errors import InvalidRequestError, UnavailableError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.limits import HEARTBEAT_S
from kvrelay_common.logs import fields
from kvrelay_common.network import INSTANCE_HEADER, typed_errors
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.observe.metrics import Metrics
from kvrelay_worker.pooling.runtime import PoolingRuntime
from kvrelay_worker.restore.pull import offer
from kvrelay_worker.restore.receiver import Inbox
from kvrelay_worker.rpc.decode import DecodeCall
from kvrelay_worker.rpc.outlets import Feed
from kvrelay_worker.rpc.prefill import PrefillCall
from kvrelay_worker.rpc.preparing import prepare, prepare_inputs, spell
from kvrelay_worker.rpc.report import add_page_changes, describe
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import Event, Job, Leave
from kvrelay_worker.transfer.frames import Encoder

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

# Changes that come faster than this share a report.
_REPORT_GAP_S = 0.005
_MAX_SERVED_MODELS = 4096


class WorkerService:
    """Implements WorkerService, and knows whether the worker is loading, ready or draining."""

    def __init__(
        self,
        config: WorkerConfig,
        worker_id: str,
        new_encoder: Callable[[bytes, bytes], Encoder],
        set_serving: Callable[[bool], Awaitable[None]],
    ) -> None:
        self._config, self._new_encoder, self._set_serving = config, new_encoder, set_serving
        self.id, self.instance = worker_id, secrets.token_hex(8)
        # Once the model is loaded, one of these two is set: the second if it embeds or reranks.
        self.runtime: Runtime | None = None
        self.pooling: PoolingRuntime | None = None
        self.draining = self.stopping = False
        self._inboxes: dict[bytes, Inbox] = {}
        self._feeds: dict[bytes, Feed] = {}
        self._watchers: set[asyncio.Event] = set()
        self.open_calls = 0
        # The models that the cluster has served, in order, kept for coordinators that start later. It only grows.
        self.served_models: dict[str, None] = {}
        self.metrics = Metrics(lambda: (self.report().status, self.runtime))

    def report(self, coordinator_id: str = "") -> wpb.WatchResponse:
        report = describe(
            self._config, self.id, self.runtime, coordinator_id, draining=self.draining, open_calls=self.open_calls
        )
        if self.pooling:
            self.pooling.describe(report, coordinator_id, draining=self.draining)
        return report

    @property
    def model(self) -> Runtime | PoolingRuntime | None:
        return self.runtime or self.pooling

    def changed(self) -> None:
        for watcher in self._watchers:
            watcher.set()

    def dispatch(self, events: list[tuple[Job, Event]], freed: bool) -> None:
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
        """A draining worker refuses new work, and fails its health check."""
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
        with self._changes() as changed:
            while self.draining and (self.open_calls or self._jobs):
                await changed.wait()
                changed.clear()

    async def calls_ended(self) -> None:
        with self._changes() as changed:
            while self.open_calls:
                await changed.wait()
                changed.clear()

    @contextmanager
    def _changes(self) -> Iterator[asyncio.Event]:
        changed = asyncio.Event()
        self._watchers.add(changed)
        try:
            yield changed
        finally:
            self._watchers.remove(changed)

    def _model_with(self, weights: str | None) -> Runtime | PoolingRuntime:
        if (model := self.model) is None:
            raise UnavailableError("the worker is still loading its model")
        if weights not in (None, model.engine.fingerprint["weights"]):
            raise UnavailableError("the worker now has other weights")
        return model

    def _loaded(self, weights: str | None = None) -> Runtime:
        if isinstance(model := self._model_with(weights), PoolingRuntime):
            raise InvalidRequestError("this model embeds or reranks, and cannot generate text", field="model")
        return model

    def _pooling_with(self, weights: str) -> PoolingRuntime:
        if not isinstance(model := self._model_with(weights), PoolingRuntime):
            raise InvalidRequestError(
                "this model generates text: for embeddings, start it with --embedding", field="model"
            )
        return model

    def _grant(self, job: Job) -> None:
        if self.draining:
            raise Fault(Reason.BUSY, "the worker is draining")
        self._loaded().scheduler.slots.grant(job)
        self.changed()

    def _refused(self, work: wpb.Work, fault: Fault) -> None:
        self.metrics.refusals.labels(fault.reason).inc()
        # A coordinator that shares its workers is told "busy" many times a second.
        level = logging.DEBUG if fault.reason is Reason.BUSY else logging.INFO
        log.log(level, "request %s: refused", work.request_id, extra=fields(reason=fault.reason))

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self.open_calls += 1
        try:
            yield
        finally:
            self.open_calls -= 1
            self.changed()

    async def Watch(self, request: wpb.WatchRequest, context: Context) -> AsyncIterator[wpb.WatchResponse]:
        await context.send_initial_metadata(((INSTANCE_HEADER, self.instance),))
        with self._changes() as changed, ExitStack() as stack:
            page_changes, n_models_told = None, 0
            while True:
                changed.clear()
                report = self.report(request.coordinator_id)
                if self.runtime:
                    page_changes = page_changes or stack.enter_context(self.runtime.cache.follow())
                    add_page_changes(report, page_changes())
                report.served_models.extend(itertools.islice(self.served_models, n_models_told, None))
                n_models_told = len(self.served_models)
                yield report
                await asyncio.sleep(_REPORT_GAP_S)
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), HEARTBEAT_S - _REPORT_GAP_S)

    async def Remember(self, request: wpb.RememberRequest, context: Context) -> wpb.RememberResponse:
        for model in request.models:
            if len(self.served_models) < _MAX_SERVED_MODELS:
                self.served_models[model] = None
        return wpb.RememberResponse()

    @typed_errors
    async def Prepare(self, request: wpb.PrepareRequest, context: Context) -> wpb.PrepareResponse:
        return await prepare(self._model_with(request.weights), request)

    @typed_errors
    async def PrepareInputs(self, request: wpb.PrepareInputsRequest, context: Context) -> wpb.PrepareInputsResponse:
        pooling = self._pooling_with(request.weights)
        return await prepare_inputs(pooling.helpers, request, pooling.input_tokens)

    @typed_errors
    async def Pool(self, request: wpb.PoolRequest, context: Context) -> wpb.PoolResponse:
        with self._counted():
            return await self._pooling_with(request.weights).pool(request, self.metrics, draining=self.draining)

    @typed_errors
    async def Spell(self, request: wpb.SpellRequest, context: Context) -> wpb.SpellResponse:
        return await spell(self._model_with(request.weights).helpers, request)

    @typed_errors
    async def Decode(self, commands: AsyncIterator[wpb.DecodeRequest], context: Context) -> None:
        with self._counted():
            commands = aiter(commands)
            first = await anext(commands, wpb.DecodeRequest())
            try:
                call = DecodeCall(
                    self._loaded(),
                    self.metrics,
                    first.open,
                    inboxes=self._inboxes,
                    feed=self._feeds.get(first.open.feed),
                    new_encoder=self._new_encoder,
                )
                await call.prepare()
                self._grant(call.job)
            except Fault as fault:
                self._refused(first.open.work, fault)
                await context.write(wpb.DecodeResponse(fault=fault.to_proto()))
            else:
                await call.run(commands, context.write)

    @typed_errors
    async def Feed(self, request: wpb.FeedRequest, context: Context) -> None:
        if not request.feed or request.feed in self._feeds:
            raise InvalidRequestError("a feed needs a name of its own", field="feed")
        feed = self._feeds[request.feed] = Feed()
        try:
            async for response in feed.messages():
                await context.write(response)
        finally:
            del self._feeds[request.feed]
            feed.close()

    @typed_errors
    async def Prefill(self, request: wpb.PrefillRequest, context: Context) -> None:
        with self._counted():
            encoder = self._new_encoder(request.grant.lease, request.work.fingerprint)
            try:
                call = PrefillCall(self._loaded(), self.metrics, request, encoder)
                self._grant(call.job)
            except Fault as fault:
                self._refused(request.work, fault)
                await context.write(wpb.PrefillResponse(fault=fault.to_proto()))
            else:
                await call.run(context.write)

    @typed_errors
    async def Transfer(self, frames: AsyncIterator[wpb.TransferRequest], context: Context) -> None:
        with self._counted():
            frames = aiter(frames)
            try:
                first = await anext(frames, None)
                if first is None:
                    raise Fault(Reason.TRUNCATED, "the transfer has no frames")
                inbox = self._inboxes.get(first.lease)
                if first.fingerprint != (inbox.fingerprint if inbox else self._loaded().engine.fingerprint_digest):
                    raise Fault(Reason.FINGERPRINT_MISMATCH, "the state comes from another model or other settings")
                if inbox is None:
                    raise Fault(Reason.STALE_LEASE, "no slot waits for this lease")
                del self._inboxes[first.lease]
                await inbox.receive(first, frames, context.write)
            except Fault as fault:
                await context.write(wpb.TransferResponse(fault=fault.to_proto()))
            else:
                await context.write(wpb.TransferResponse(restored=wpb.Restored()))

    @typed_errors
    async def StateGet(self, request: wpb.StateGetRequest, context: Context) -> None:
        with self._counted():
            encoder = self._new_encoder(request.lease, request.work.fingerprint)
            state_bytes = 0
            try:
                async for response in offer(self._loaded(), request, encoder):
                    await context.write(response)
                    frame = response.frame
                    state_bytes += frame.raw_length
                    self.metrics.sent(wpb.Sent(state_bytes=frame.raw_length, wire_bytes=frame.ByteSize()))
            except Fault as fault:
                await context.write(wpb.StateGetResponse(fault=fault.to_proto()))
            if state_bytes:
                log.info("request %s: sent cached state", request.work.request_id, extra=fields(sent_bytes=state_bytes))

    @typed_errors
    async def ResetSlot(self, request: wpb.ResetSlotRequest, context: Context) -> wpb.ResetSlotResponse:
        runtime = self._loaded()
        job = runtime.scheduler.slots.find(request.lease)
        was_held = job is not None and await runtime.thread.call(runtime.scheduler.health.reset, job)
        return wpb.ResetSlotResponse(was_held=was_held)

    @typed_errors
    async def Evict(self, request: wpb.EvictRequest, context: Context) -> wpb.EvictResponse:
        self._loaded().cache.evict(request.keys)
        return wpb.EvictResponse()
