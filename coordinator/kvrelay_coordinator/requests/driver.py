"""The I/O of a choice's attempt: it feeds the workers' events to the core's Attempt, and carries out its actions."""

import asyncio
import time
from collections.abc import AsyncIterable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import grpc

from kvrelay.errors import from_rpc_error
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.process import cancel
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.attempt import (
    Abort,
    Action,
    Attempt,
    Commit,
    Expected,
    PrefillHere,
    Release,
    Side,
)
from kvrelay_coordinator.core.lifecycle.plan import Plan
from kvrelay_coordinator.core.placement.tickets import Placement
from kvrelay_coordinator.fleet.fleet import Connection, WorkerLostError, describe
from kvrelay_coordinator.requests.choice import Choice

Event = TypeVar("Event")

_MOVE_CLOSE_S = 0.02
_LOST = {Side.PREFILL: Reason.PREFILL_LOST, Side.DECODE: Reason.DECODE_LOST}


class Driver:
    """Holds the Decode call of one attempt, and its Prefill call if it hands off."""

    def __init__(self, choice: Choice, placement: Placement) -> None:
        self._choice, self._placement, plan = choice, placement, placement.plan
        self._fleet, self._dispatcher = choice.services.fleet, choice.services.dispatcher
        self._decode = self._fleet.connections[plan.decode.address]
        self._work = choice.work(placement)
        expected = Expected.of(choice.demand.prompt, plan.prefill.fingerprint)
        self._attempt = Attempt(expected, remote=plan.hands_off, may_go_local=plan.may_go_local)
        self._commands: asyncio.Queue[wpb.DecodeRequest | None] = asyncio.Queue()
        self._outcome: asyncio.Future[Abort | None] = asyncio.get_running_loop().create_future()
        self._tasks: list[asyncio.Task[None]] = []
        self._released = False

    @property
    def _plan(self) -> Plan:
        return self._placement.plan

    async def run(self) -> Abort | None:
        """Returns what ended the attempt, or None if the choice is finished. It lets both workers go in any case."""
        opening = self._choice.opening(self._work, local=not self._plan.hands_off)
        if not self._plan.may_go_local:
            del opening.work.images[:]
        self._commands.put_nowait(wpb.DecodeRequest(open=opening))
        call = self._decode.stub.Decode()
        self._spawn(self._write(call))
        reader = self._spawn(self._read(Side.DECODE, self._decode, call, self._on_decode))
        try:
            abort = await self._outcome
            if abort and abort.fault.reason is Reason.REBALANCED:
                # The lease ends first, or the broken transfer would poison it. Its worker may be deep in a step.
                self._commands.put_nowait(None)
                await asyncio.wait([reader], timeout=_MOVE_CLOSE_S)
                return abort
            await cancel(*self._tasks[2:])
            if abort and abort.needs_reset:
                with suppress(WorkerLostError, grpc.aio.AioRpcError):  # the end of the lease resets the slot too
                    await self._decode.ask(self._decode.stub.ResetSlot(wpb.ResetSlotRequest(lease=self._attempt.lease)))
            if not abort or abort.fault.reason is not Reason.DECODE_LOST:
                # Closing in order lets a Commit arrive, and tells us when the slot is free.
                self._commands.put_nowait(None)
                await asyncio.wait([reader], timeout=self._fleet.silence_s)
            return abort
        finally:
            self._attempt.finish()
            call.cancel()
            # An ended task's error refers back to this driver, which would keep the request alive in a cycle.
            tasks, self._tasks = self._tasks, []
            await cancel(*tasks)

    async def _write(self, call: grpc.aio.StreamStreamCall[wpb.DecodeRequest, wpb.DecodeResponse]) -> None:
        """Sends the commands, until None. If the call fails, its reader finds out why."""
        with suppress(grpc.RpcError, asyncio.InvalidStateError, grpc.aio.InternalError):
            while command := await self._commands.get():
                await call.write(command)
            await call.done_writing()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def pass_on_error(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self._outcome.done():
                self._outcome.set_exception(error)

        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(pass_on_error)
        return self._tasks[-1]

    async def _read(
        self, side: Side, worker: Connection, call: AsyncIterable[Event], on: Callable[[Event], None]
    ) -> None:
        def lost(detail: str) -> None:
            self._act(self._attempt.on_fault(side, Fault(_LOST[side], detail)))

        try:
            with worker.watching(lost):
                async for event in call:
                    on(event)
            lost("the stream ended early")
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                raise from_rpc_error(error) from None
            lost(describe(error))

    async def _prefill(self, grant: wpb.Grant) -> None:
        worker = self._fleet.connections[self._plan.prefill.address]
        request = wpb.PrefillRequest(work=self._work, decode_address=self._plan.decode.peer_address, grant=grant)
        call = worker.stub.Prefill(request)
        try:
            await self._read(Side.PREFILL, worker, call, self._on_prefill)
        finally:
            call.cancel()
            self._placement.free_prefill_slot()
        if self._attempt.awaits_receipt:
            # The receiver sent its receipt before it answered the sender, so this is not a wait for any work.
            await asyncio.sleep(2 * self._fleet.silence_s)
        if self._attempt.awaits_receipt:
            self._act(self._attempt.on_fault(Side.DECODE, Fault(Reason.RECEIPT_MISMATCH, "no receipt came")))

    def _on_decode(self, event: wpb.DecodeResponse) -> None:
        if self._outcome.done():
            return
        kind = event.WhichOneof("event")
        if kind == "grant":
            self._choice.tracer.granted(self._plan, self._placement.n_prompt, time.monotonic())
            self._dispatcher.allow_move(self._placement, self._move)
            if self._plan.fallback:
                self._choice.fall_back(self._plan.fallback, self._plan.decode.id)
        elif kind == "progress":
            self._on_progress(Side.DECODE, event.progress)
        elif kind == "fallback":
            self._on_fallback(event.fallback, self._plan.decode)
        elif kind == "pulled":
            self._choice.tracer.sent(event.pulled)
        self._act(self._attempt.on_decode(event))

    def _on_prefill(self, event: wpb.PrefillResponse) -> None:
        kind = event.WhichOneof("event")
        if kind == "progress":
            self._on_progress(Side.PREFILL, event.progress)
        elif kind == "sent":
            self._choice.tracer.sent(event.sent)
        elif kind == "fallback":
            self._on_fallback(event.fallback, self._plan.prefill)
        self._act(self._attempt.on_prefill(event))

    def _move(self) -> None:
        detail = f"another worker will finish the prompt sooner than {self._plan.prefill.id}"
        self._act(self._attempt.on_fault(Side.DECODE, Fault(Reason.REBALANCED, detail)))

    def _on_fallback(self, fallback: wpb.Fault, worker: WorkerView) -> None:
        self._choice.fall_back(Fault.from_proto(fallback), worker.id)
        if fallback.reason == Reason.PULL_FAILED and self._plan.source:
            self._plan.source.link_to(worker).failed(time.monotonic())

    def _on_progress(self, side: Side, progress: wpb.PrefillProgress) -> None:
        done_tokens = self._choice.tracer.progress(side, progress, time.monotonic())
        if done_tokens is not None:
            self._choice.report("prefill", done_tokens, progress.cached_tokens)
            self._dispatcher.queue.advance(self._placement, done_tokens)
            self._dispatcher.dispatch()

    def _act(self, actions: list[Action]) -> None:
        for action in actions:
            if self._outcome.done():
                return
            if isinstance(action, Release):
                self._release(action)
            elif isinstance(action, Abort):
                self._outcome.set_result(action)
            elif isinstance(action, Commit):
                self._commands.put_nowait(wpb.DecodeRequest(commit=wpb.Commit()))
                self._choice.tracer.verified(action.receipt, time.monotonic())
                self._choice.services.counters.handoffs += 1
            elif isinstance(action, PrefillHere):
                self._commands.put_nowait(wpb.DecodeRequest(prefill_here=wpb.PrefillHere()))
                self._choice.fall_back(action.because, self._plan.prefill.id)
                self._placement.go_local()
                self._choice.tracer.routed(self._plan, time.monotonic())
            else:
                self._spawn(self._prefill(action.grant))

    def _release(self, release: Release) -> None:
        choice = self._choice
        if not self._released and release.tokens:
            self._released = True
            choice.tracer.first_token(time.monotonic())
            self._dispatcher.queue.prefilled(self._placement, whole=True)
            self._dispatcher.dispatch()
        choice.accept(release.tokens)
        self._placement.decode_claim.cells = choice.demand.tokens_held(choice.accepted_tokens)
        if choice.tracer.is_finished:
            self._attempt.finish()
            self._outcome.set_result(None)
        elif choice.admitted.outbox.is_full:
            self._act(self._attempt.on_fault(Side.DECODE, Fault(Reason.SLOW_READER, "the client has stopped reading")))
