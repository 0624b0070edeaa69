"""The worker's gRPC service: it checks who may do what, and leaves the work to the calls."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress
from typing import Any

import grpc

from kvrelay.errors import InvalidRequestError, UnavailableError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.limits import HEARTBEAT_S
from kvrelay_common.logs import fields
from kvrelay_common.network import INSTANCE_HEADER, typed_errors
from kvrelay_worker.restore.pull import offer
from kvrelay_worker.restore.receiver import Inbox
from kvrelay_worker.rpc.decode import DecodeCall
from kvrelay_worker.rpc.outlets import Feed
from kvrelay_worker.rpc.prefill import PrefillCall
from kvrelay_worker.rpc.preparing import prepare, prepare_inputs, spell
from kvrelay_worker.rpc.report import add_page_changes
from kvrelay_worker.rpc.standing import Standing
from kvrelay_worker.transfer.frames import Encoder

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

# Changes that come faster than this share a report.
_REPORT_GAP_S = 0.005
_MAX_SERVED_MODELS = 4096


class WorkerService:
    """Implements the calls of worker.proto."""

    def __init__(self, standing: Standing, new_encoder: Callable[[bytes, bytes], Encoder]) -> None:
        self._standing, self._metrics, self._new_encoder = standing, standing.metrics, new_encoder
        # By lease, and by name.
        self._inboxes: dict[bytes, Inbox] = {}
        self._feeds: dict[bytes, Feed] = {}

    def _refused(self, work: wpb.Work, fault: Fault) -> None:
        self._metrics.refusals.labels(fault.reason).inc()
        # A coordinator that shares its workers is told "busy" many times a second.
        level = logging.DEBUG if fault.reason is Reason.BUSY else logging.INFO
        log.log(level, "request %s: refused", work.request_id, extra=fields(reason=fault.reason))

    async def Watch(self, request: wpb.WatchRequest, context: Context) -> AsyncIterator[wpb.WatchResponse]:
        await context.send_initial_metadata(((INSTANCE_HEADER, self._standing.instance),))
        with self._standing.changes() as changed, ExitStack() as stack:
            page_changes, n_models_told = None, 0
            while True:
                changed.clear()
                report = self._standing.report(request.coordinator_id)
                if self._standing.runtime:
                    page_changes = page_changes or stack.enter_context(self._standing.runtime.cache.follow())
                    add_page_changes(report, page_changes())
                report.served_models.extend(itertools.islice(self._standing.served_models, n_models_told, None))
                n_models_told = len(self._standing.served_models)
                yield report
                await asyncio.sleep(_REPORT_GAP_S)
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), HEARTBEAT_S - _REPORT_GAP_S)

    async def Remember(self, request: wpb.RememberRequest, context: Context) -> wpb.RememberResponse:
        for model in request.models:
            if len(self._standing.served_models) < _MAX_SERVED_MODELS:
                self._standing.served_models[model] = None
        return wpb.RememberResponse()

    @typed_errors
    async def Prepare(self, request: wpb.PrepareRequest, context: Context) -> wpb.PrepareResponse:
        return await prepare(self._standing.model_with(request.weights), request)

    @typed_errors
    async def PrepareInputs(self, request: wpb.PrepareInputsRequest, context: Context) -> wpb.PrepareInputsResponse:
        pooling = self._standing.pooling_with(request.weights)
        return await prepare_inputs(pooling.helpers, request, pooling.input_tokens)

    @typed_errors
    async def Pool(self, request: wpb.PoolRequest, context: Context) -> wpb.PoolResponse:
        with self._standing.counted():
            return await self._standing.pooling_with(request.weights).pool(
                request, self._metrics, draining=self._standing.draining
            )

    @typed_errors
    async def Spell(self, request: wpb.SpellRequest, context: Context) -> wpb.SpellResponse:
        return await spell(self._standing.model_with(request.weights).helpers, request)

    @typed_errors
    async def Decode(self, commands: AsyncIterator[wpb.DecodeRequest], context: Context) -> None:
        with self._standing.counted():
            commands = aiter(commands)
            first = await anext(commands, wpb.DecodeRequest())
            try:
                call = DecodeCall(
                    self._standing.loaded(),
                    self._metrics,
                    first.open,
                    inboxes=self._inboxes,
                    feed=self._feeds.get(first.open.feed),
                    new_encoder=self._new_encoder,
                )
                await call.prepare()
                self._standing.grant(call.job)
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
        with self._standing.counted():
            encoder = self._new_encoder(request.grant.lease, request.work.fingerprint)
            try:
                call = PrefillCall(self._standing.loaded(), self._metrics, request, encoder)
                self._standing.grant(call.job)
            except Fault as fault:
                self._refused(request.work, fault)
                await context.write(wpb.PrefillResponse(fault=fault.to_proto()))
            else:
                await call.run(context.write)

    @typed_errors
    async def Transfer(self, frames: AsyncIterator[wpb.TransferRequest], context: Context) -> None:
        with self._standing.counted():
            frames = aiter(frames)
            try:
                first = await anext(frames, None)
                if first is None:
                    raise Fault(Reason.TRUNCATED, "the transfer has no frames")
                inbox = self._inboxes.get(first.lease)
                if first.fingerprint != (
                    inbox.fingerprint if inbox else self._standing.loaded().engine.fingerprint_digest
                ):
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
        with self._standing.counted():
            encoder = self._new_encoder(request.lease, request.work.fingerprint)
            state_bytes = 0
            try:
                async for response in offer(self._standing.loaded(), request, encoder):
                    await context.write(response)
                    frame = response.frame
                    state_bytes += frame.raw_length
                    self._metrics.sent(wpb.Sent(state_bytes=frame.raw_length, wire_bytes=frame.ByteSize()))
            except Fault as fault:
                await context.write(wpb.StateGetResponse(fault=fault.to_proto()))
            if state_bytes:
                log.info("request %s: sent cached state", request.work.request_id, extra=fields(sent_bytes=state_bytes))

    @typed_errors
    async def ResetSlot(self, request: wpb.ResetSlotRequest, context: Context) -> wpb.ResetSlotResponse:
        runtime = self._standing.loaded()
        job = runtime.scheduler.slots.find(request.lease)
        try:
            was_held = job is not None and await runtime.thread.call(runtime.scheduler.health.reset, job)
        except Fault as fault:  # the engine thread was abandoned, and the worker is leaving
            raise UnavailableError(str(fault)) from None
        return wpb.ResetSlotResponse(was_held=was_held)

    @typed_errors
    async def Evict(self, request: wpb.EvictRequest, context: Context) -> wpb.EvictResponse:
        self._standing.loaded().cache.evict(request.keys)
        return wpb.EvictResponse()
