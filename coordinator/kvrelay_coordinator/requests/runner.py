"""Sees one job through to its end: queue, attempt, recovery, and round again."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress

import grpc

from kvrelay.errors import UnavailableError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.attempt import Abort, Phase
from kvrelay_coordinator.core.lifecycle.recovery import Recovery
from kvrelay_coordinator.core.placement.tickets import Order, Placement, Ticket
from kvrelay_coordinator.fleet.fleet import Connection, WorkerLostError
from kvrelay_coordinator.requests.dispatcher import Placing
from kvrelay_coordinator.requests.job import Job
from kvrelay_coordinator.requests.waiting import LOOK_S, LoadWait, WeightsReplacedError

# Enough to spread out the streams that one death interrupts together.
_JITTER_S = 0.02


class Runner:
    """The one attempt loop, for every kind of job."""

    def __init__(self, job: Job, order: Order, may_rebind: Callable[[], bool]) -> None:
        """Joins the queue at once, so that admission can see whether there was room.

        While `may_rebind` holds, a wait for weights that have been replaced ends in WeightsReplacedError.
        """
        self._may_rebind = may_rebind
        self.job, self.order, self._dispatcher = job, order, job.services.dispatcher
        self._recovery = Recovery(job.services.config.max_failures)
        self._placing: Placing | None = None
        job.tracer.admitted(time.monotonic())
        self._join_queue()

    @property
    def is_queued(self) -> bool:
        return self._placing is not None and not self._placing.done()

    async def run(self) -> None:
        """Returns when the job is done, or raises its error. Call `leave_queue` after cancelling it."""
        while abort := await self._attempt(await self._placed()):
            await self.job.before_retry(abort)
            await asyncio.sleep(random.uniform(0, _JITTER_S))
            self._join_queue()
            self._dispatcher.dispatch()

    def leave_queue(self) -> None:
        if self._placing:
            self._dispatcher.abandon(self._ticket, self._placing)
            self._placing = None

    def _join_queue(self) -> None:
        self._ticket = Ticket(self.order, self.job.demand, self._recovery.history)
        self._placing = self._dispatcher.enqueue(self._ticket)

    async def _placed(self) -> Placement:
        assert self._placing is not None
        if self.is_queued:
            await self._wait(self._placing)
        placement = await self._placing
        self._placing = None
        if placement is None:
            wait_s = self.job.services.config.worker_wait
            raise UnavailableError(f"no worker could serve {self.job.demand.binding.model} for {wait_s:g} s")
        return placement

    async def _wait(self, placing: Placing) -> None:
        """Reports on the wait until the ticket leaves the queue. Raises if its model's fate makes that pointless."""
        job, services = self.job, self.job.services
        binding, load, was_queued = job.demand.binding, LoadWait(services.config, services.fleet), False
        while not placing.done():
            if self._may_rebind() and services.fleet.catalog.is_replaced(binding):
                raise WeightsReplacedError
            is_queued = load.progress(binding.model) is None
            if not (is_queued and was_queued):
                job.report("queued" if is_queued else "loading")
            was_queued = is_queued
            await asyncio.wait([placing], timeout=LOOK_S)

    async def _attempt(self, placement: Placement) -> Abort | None:
        job = self.job
        try:
            abort = await job.attempt(placement)
            if abort is None:
                self._recovery.succeeded(placement.plan)
                return None
            job.tracer.queued(time.monotonic())
            if abort.phase is not Phase.LEASING:
                job.fall_back(abort.fault, placement.plan.worker(abort.side).id)
                job.report("recovering")
            must_evict = self._recovery.after(abort, placement.plan, job.accepted_tokens, time.monotonic())
        finally:
            self._dispatcher.free(placement)
        if must_evict:
            workers = job.services.fleet.connections.values()
            await asyncio.gather(*(self._evict(worker, placement.plan.prefill) for worker in workers))
        return abort

    async def _evict(self, worker: Connection, prefill: WorkerView) -> None:
        demand = self.job.demand
        if demand.binding.reaches(worker.view):
            fingerprints = {worker.view.fingerprint, prefill.fingerprint}
            keys = [key for fingerprint in fingerprints for key in demand.prompt.under(fingerprint).pages]
            # A worker that misses this finds the same fault itself, and evicts the pages then.
            with suppress(WorkerLostError, grpc.aio.AioRpcError):
                await worker.ask(worker.stub.Evict(wpb.EvictRequest(keys=keys)))
