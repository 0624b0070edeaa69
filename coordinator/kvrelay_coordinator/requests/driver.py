"""The I/O of a choice's attempt: it feeds the workers' events to the core's Attempt, and carries out its actions."""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from typing import Any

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
    Phase,
    PrefillHere,
    Release,
    Side,
)
from kvrelay_coordinator.core.lifecycle.move import Arrived, Failed
from kvrelay_coordinator.core.lifecycle.plan import Plan
from kvrelay_coordinator.core.placement.tickets import Placement
from kvrelay_coordinator.requests.choice import Choice
from kvrelay_coordinator.requests.lease import Lease
from kvrelay_coordinator.requests.mover import Mover
from kvrelay_coordinator.requests.prefill_call import call_prefill

# The reasons for which a sound attempt is ended.
_INTERRUPTIONS = (Reason.REBALANCED, Reason.PREEMPTED)
# How long it then waits for its slot to be free before a first token, and how long if a transfer is under way.
_INTERRUPTED_CLOSE_S, _TRANSFER_CLOSE_S = 0.02, 0.1
_PARKED = Fault(Reason.PREEMPTED, "it made way for other work")
_SLOW_READER = Fault(Reason.SLOW_READER, "the client has stopped reading")


class Driver:
    """Holds the lease of one attempt, and its Prefill call if it hands off. A move puts another lease in its place."""

    def __init__(self, choice: Choice, placement: Placement) -> None:
        """Asks for the lease at once. Call `run` next."""
        self._choice, self._placement, plan = choice, placement, placement.plan
        self._fleet, self._dispatcher = choice.services.fleet, choice.services.dispatcher
        self._work = choice.work(placement)
        expected = Expected.of(choice.demand.prompt, plan.prefill.fingerprint)
        self._attempt = Attempt(expected, remote=plan.hands_off, may_go_local=plan.may_go_local)
        self._outcome: asyncio.Future[Abort | None] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._mover: Mover | None = None
        # Why the worker wants the stream gone, if it does.
        self._leave: Fault | None = None
        self._is_streaming = self._is_parking = False
        opening = choice.opening(self._work, local=not plan.hands_off)
        if not plan.may_go_local:
            del opening.work.images[:]
        if wpb.FEATURE_PREFILL_AHEAD not in plan.decode.profile.features:
            opening.max_tokens = max(opening.max_tokens, 1)  # the token is dropped
        self._is_movable = opening.movable = opening.movable and plan.prefill.fingerprint == plan.decode.fingerprint
        self._lease = Lease(self._fleet.connections[plan.decode.address], opening, self)

    @property
    def _plan(self) -> Plan:
        return self._placement.plan

    async def run(self) -> Abort | None:
        """Returns what ended the attempt, or None if the choice is finished. It lets all its workers go in any case."""
        try:
            abort = await self._outcome
            self._lease.holder = None
            self._drop_mover()
            if abort and abort.phase is not Phase.DECODING and abort.fault.reason in _INTERRUPTIONS:
                # The lease ends first, or the broken transfer would poison it. Its worker may be deep in a step.
                await self._lease.close(_TRANSFER_CLOSE_S if abort.phase is Phase.HANDING_OFF else _INTERRUPTED_CLOSE_S)
                return abort
            await cancel(*self._tasks)
            if abort and abort.needs_reset:
                await self._lease.reset()
            if not abort or abort.fault.reason is not Reason.DECODE_LOST:
                # Closing in order lets a Commit arrive, and tells us when the slot is free.
                await self._lease.close(self._fleet.silence_s)
            return abort
        finally:
            self._attempt.finish()
            self._drop_mover()
            self._lease.cancel()
            await cancel(*self._tasks)

    def move_prefill(self) -> None:
        """Ends the attempt, so that its prompt can go on elsewhere."""
        detail = f"another worker will finish the prompt sooner than {self._plan.prefill.id}"
        self._fail(Fault(Reason.REBALANCED, detail))

    def park(self) -> None:
        """Ends the attempt, and leaves its state in the worker's cache."""
        if self._is_streaming and not self._mover:
            # It takes tokens until the slot is free, since a checkpoint is of no use unless all of them are accepted.
            self._is_parking = True
            self._lease.give_back()
        else:
            self._fail(_PARKED)

    def move(self, target: WorkerView) -> None:
        """Starts to hand the running stream to another worker, whose slot is claimed."""
        if self._outcome.done() or self._is_parking:
            return
        if self._choice.has_rotated:
            # Not from within the dispatcher's own call.
            fault = Fault(Reason.UNMOVABLE, "its window has rotated")
            asyncio.get_running_loop().call_soon(self._stays, fault, target)
        else:
            receiver = self._fleet.connections[target.address]
            self._mover = Mover(self._choice, self._work, self._lease, receiver, self._move_ended)

    def on_tokens(self, tokens: Sequence[wpb.Token], now_s: float) -> None:
        if self._attempt.phase is Phase.DECODING:
            self._release(tokens, now_s)
        else:
            self._act(self._attempt.on_decode(wpb.DecodeResponse(tokens=wpb.Tokens(tokens=tokens))))

    def on_event(self, event: wpb.DecodeResponse) -> None:
        if self._outcome.done():
            return
        match event.WhichOneof("event"):
            case "grant":
                self._choice.tracer.granted(self._plan, self._placement.n_prompt, time.monotonic())
                self._dispatcher.granted(self._placement, self)
                if self._plan.fallback:
                    self._choice.fall_back(self._plan.fallback, self._plan.decode.id)
            case "progress":
                self._on_progress(Side.DECODE, event.progress)
            case "prompt_logprobs" if self._choice.admitted.outbox.is_full:
                self._fail(_SLOW_READER)
            case "prompt_logprobs":
                self._choice.accept_prompt_logprobs(event.prompt_logprobs)
            case "fallback":
                self._on_fallback(event.fallback, self._plan.decode)
            case "pulled":
                self._choice.tracer.sent(event.pulled)
            case "sent":
                self._choice.tracer.sent(event.sent)
            case "committed" if not self._choice.demand.max_tokens:
                self._finish_empty()
            case "moved" | "move_failed" if self._mover:
                self._mover.on_answer(event)
            case "leave":
                self._on_leave(Fault.from_proto(event.leave))
        self._act(self._attempt.on_decode(event))

    def on_end(self, loss: str | None) -> None:
        is_parked = self._is_parking and loss is None
        self._fail(_PARKED if is_parked else Fault(Reason.DECODE_LOST, loss or "the stream ended early"))

    def on_error(self, error: BaseException) -> None:
        self._attempt.finish()
        if not self._outcome.done():
            self._outcome.set_exception(error)

    def _fail(self, fault: Fault) -> None:
        self._act(self._attempt.on_fault(Side.DECODE, fault))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self.on_error(error)

    async def _prefill(self, grant: wpb.Grant) -> None:
        request = wpb.PrefillRequest(work=self._work, decode_address=self._plan.decode.peer_address, grant=grant)
        try:
            await call_prefill(self._fleet.connections[self._plan.prefill.address], request, self._on_prefill)
        finally:
            self._placement.free_prefill_slot()
        if self._attempt.awaits_receipt:
            # The receiver sent its receipt before it answered the sender, so this is not a wait for any work.
            await asyncio.sleep(2 * self._fleet.silence_s)
        if self._attempt.awaits_receipt:
            self._fail(Fault(Reason.RECEIPT_MISMATCH, "no receipt came"))

    def _on_prefill(self, event: wpb.PrefillResponse) -> None:
        kind = event.WhichOneof("event")
        if kind == "progress":
            self._on_progress(Side.PREFILL, event.progress)
        elif kind == "sent":
            self._choice.tracer.sent(event.sent)
        elif kind == "fallback":
            self._on_fallback(event.fallback, self._plan.prefill)
        self._act(self._attempt.on_prefill(event))

    def _on_fallback(self, fallback: wpb.Fault, worker: WorkerView) -> None:
        self._choice.fall_back(Fault.from_proto(fallback), worker.id)
        if fallback.reason == Reason.PULL_FAILED and self._plan.source:
            self._plan.source.link_to(worker).failed(time.monotonic())

    def _on_progress(self, side: Side, progress: wpb.PrefillProgress) -> None:
        done_tokens = self._choice.tracer.progress(side, progress, time.monotonic())
        if done_tokens is not None and not self._is_streaming:
            self._choice.report("prefill", done_tokens, progress.cached_tokens)
            self._dispatcher.queue.advance(self._placement, done_tokens)
            self._dispatcher.dispatch()

    def _act(self, actions: list[Action]) -> None:
        for action in actions:
            if self._outcome.done():
                return
            if isinstance(action, Release):
                if action.tokens:
                    self._release(action.tokens, time.monotonic())
            elif isinstance(action, Abort):
                self._outcome.set_result(action)
            elif isinstance(action, Commit):
                self._lease.send(wpb.DecodeRequest(commit=wpb.Commit()))
                self._choice.tracer.verified(action.receipt, time.monotonic())
                self._choice.services.counters.handoffs += 1
            elif isinstance(action, PrefillHere):
                self._lease.send(wpb.DecodeRequest(prefill_here=wpb.PrefillHere()))
                self._choice.fall_back(action.because, self._plan.prefill.id)
                self._placement.go_local()
                self._choice.tracer.routed(self._plan, time.monotonic())
            else:
                self._spawn(self._prefill(action.grant))

    def _release(self, tokens: Sequence[wpb.Token], now_s: float) -> None:
        choice, is_first = self._choice, not self._is_streaming
        if self._outcome.done():  # it was cancelled, and has not noticed yet
            return
        if is_first:
            if not choice.demand.max_tokens:
                self._finish_empty()
                return
            self._is_streaming = True
            choice.tracer.first_token(now_s)
        choice.accept(tokens, now_s)
        self._placement.generated(choice.accepted_tokens)
        if choice.tracer.is_finished:
            self._finish()
        elif choice.admitted.outbox.is_full:
            self._fail(_SLOW_READER)
        if is_first:
            self._dispatcher.queue.prefilled(self._placement, whole=True)
            self._dispatcher.streaming(self._placement, movable=self._is_movable and not self._outcome.done())
            self._dispatcher.dispatch()

    def _finish_empty(self) -> None:
        self._dispatcher.queue.prefilled(self._placement, whole=True)
        self._choice.finish_empty()
        self._finish()

    def _finish(self) -> None:
        self._attempt.finish()
        self._outcome.set_result(None)

    def _on_leave(self, why: Fault) -> None:
        """A stream that no other worker could take with its state ends now, to be rebuilt from its tokens."""
        self._leave, here = why, self._plan.decode
        has_peer = any(
            view is not here
            and view.ready
            and view.fingerprint == here.fingerprint
            and wpb.FEATURE_MOVES in view.profile.features
            for view in self._fleet.views
        )
        if self._is_streaming and self._is_movable and has_peer:
            self._dispatcher.evacuate(self._placement)
        else:
            self._fail(why)

    def _move_ended(self, lease: Lease, end: Arrived | Failed) -> None:
        self._mover = None
        if isinstance(end, Failed) or self._outcome.done():
            self._retire(lease, reset=isinstance(end, Failed) and end.needs_reset)
            if isinstance(end, Failed):
                self._stays(end.fault, lease.worker.view)
            return
        self._retire(self._lease, reset=False)
        self._lease, self._leave, lease.holder = lease, None, self
        lease.send(wpb.DecodeRequest(commit=wpb.Commit()))
        now_s = time.monotonic()
        self._choice.tracer.moved(lease.worker.view.id, end.receipt, now_s)
        self._choice.services.counters.moves += 1
        self._dispatcher.move_ended(self._placement, moved=True)
        for event in end.events:
            if event.HasField("tokens"):
                self.on_tokens(event.tokens.tokens, now_s)
            else:
                self.on_event(event)

    def _stays(self, fault: Fault, target: WorkerView) -> None:
        """The move has failed, and the stream goes on where it is, unless its worker wants it gone."""
        if self._outcome.done():
            return
        if fault.reason is Reason.UNMOVABLE:
            self._is_movable = self._placement.stream_movable = False
        elif fault.reason is not Reason.BUSY:
            self._choice.fall_back(fault, target.id)
        if self._leave and fault.reason is not Reason.BUSY:
            self._fail(self._leave)
        else:
            self._dispatcher.move_ended(self._placement, moved=False)

    def _drop_mover(self) -> None:
        if mover := self._mover:
            self._mover = None
            mover.abandon()
            mover.lease.cancel()

    def _retire(self, lease: Lease, *, reset: bool) -> None:
        """Gives a lease back in the background."""

        async def close() -> None:
            if reset:
                await lease.reset()
            await lease.close(self._fleet.silence_s)

        lease.holder = None
        self._spawn(close()).add_done_callback(lambda _: lease.cancel())
