"""Sees one choice through to its end, attempt after attempt."""

import asyncio
import time
from contextlib import suppress

import grpc
from tenacity import AsyncRetrying, retry_if_result, wait_random_exponential

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Reason
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.attempt import Phase, Side
from kvrelay_coordinator.core.lifecycle.recovery import Recovery
from kvrelay_coordinator.core.placement.queue import Placement, Ticket
from kvrelay_coordinator.fleet.fleet import Connection, Fleet, WorkerLostError
from kvrelay_coordinator.requests.choice import Choice
from kvrelay_coordinator.requests.dispatcher import Dispatcher
from kvrelay_coordinator.requests.driver import Driver

# Enough to spread out the streams that one death interrupts together.
_JITTER = wait_random_exponential(multiplier=0.01, max=0.2)


class Runner:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, choice: Choice, number: int, max_failures: int) -> None:
        """Joins the queue at once, so that admission can see whether there was room."""
        self._fleet, self._dispatcher, self.choice = fleet, dispatcher, choice
        self._ticket = Ticket((number, choice.index), choice.need)
        self._recovery = Recovery(choice.need, max_failures)
        self._placing: asyncio.Future[Placement] | None = dispatcher.enqueue(self._ticket)

    @property
    def is_queued(self) -> bool:
        return self._placing is not None and not self._placing.done()

    def leave_queue(self) -> None:
        if self._placing:
            self._dispatcher.abandon(self._ticket, self._placing)
            self._placing = None

    async def run(self) -> None:
        """Ends by Recovery's limit, or when the request's deadline cancels it. Call `leave_queue` afterwards."""
        await AsyncRetrying(retry=retry_if_result(lambda finished: not finished), wait=_JITTER)(self._attempt)

    async def _attempt(self) -> bool:
        choice, dispatcher = self.choice, self._dispatcher
        if self._placing is None:
            self._placing = dispatcher.enqueue(self._ticket)
            dispatcher.dispatch()
        if self.is_queued:
            choice.report("queued")
        placement = await self._placing
        self._placing = None
        try:
            abort = await Driver(self._fleet, dispatcher, choice, placement).run()
            if abort is None:
                return True
            plan = placement.plan
            if abort.phase is not Phase.LEASING:
                choice.tracer.interrupted(time.monotonic())
                choice.fall_back(abort.fault, (plan.decode if abort.side is Side.DECODE else placement.prefiller).id)
                choice.report("recovering")
            must_evict = self._recovery.after(abort, plan, time.monotonic())
        finally:
            dispatcher.free(placement)
        if must_evict:
            await asyncio.gather(*(self._evict(worker, plan.reader) for worker in self._fleet.connections.values()))
        if abort.fault.reason is Reason.SLOW_READER:
            await choice.admitted.outbox.drained.wait()
        choice.fit_window()
        return False

    async def _evict(self, worker: Connection, reader: WorkerView) -> None:
        need = self.choice.need
        if need.pin.reaches(worker.view):
            fingerprints = {worker.view.fingerprint, reader.fingerprint}
            keys = [key for fingerprint in fingerprints for key in need.prompt.under(fingerprint).pages]
            # A worker that misses this finds the same fault itself, and evicts the pages then.
            with suppress(WorkerLostError, grpc.aio.AioRpcError):
                await worker.ask(worker.stub.Evict(wpb.EvictRequest(keys=keys)))
