"""A job that one worker does by itself, in calls of the job's own."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Awaitable
from typing import TypeVar

import grpc

from kvrelay.errors import DeadlineExceededError, from_rpc_error
from kvrelay_common.faults import Fault, Reason
from kvrelay_coordinator.core.lifecycle.attempt import Abort, Phase, Side
from kvrelay_coordinator.core.placement.tickets import Placement
from kvrelay_coordinator.fleet.fleet import Connection, WorkerLostError, describe
from kvrelay_coordinator.requests.job import Job

T = TypeVar("T")

_CLIENT_STALL_S = 60.0


async def from_client(step: Awaitable[T]) -> T:
    """Waits for a client's read or write, but not for long, since the job holds a slot meanwhile."""
    try:
        return await asyncio.wait_for(step, _CLIENT_STALL_S)
    except TimeoutError:
        raise DeadlineExceededError(f"the client moved no state for {_CLIENT_STALL_S:g} s") from None


class SoloJob(Job):
    """Turns whatever goes wrong with the worker into an Abort for Recovery. Its demand must not allow a handoff."""

    @abstractmethod
    async def run_on(self, worker: Connection, placement: Placement) -> None:
        """Does the job, or raises the worker's Fault. It must cancel its calls however it ends."""

    async def attempt(self, placement: Placement) -> Abort | None:
        worker = self.services.fleet.connections[placement.plan.decode.address]
        # It may go at its client's pace, so no other job is to wait for its prefix.
        self.services.dispatcher.queue.prefilled(placement, whole=False)
        self.tracer.granted(placement.plan, placement.n_prompt, time.monotonic())
        try:
            await worker.ask(asyncio.create_task(self.run_on(worker, placement)))
        except Fault as raised:
            fault = Fault(raised.reason, raised.detail)  # without the traceback, whose frames hold the request
        except WorkerLostError as error:
            fault = Fault(Reason.DECODE_LOST, str(error))
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                raise from_rpc_error(error) from None
            fault = Fault(Reason.DECODE_LOST, describe(error))
        else:
            self.tracer.finished(time.monotonic())
            return None
        return Abort(fault, Side.DECODE, Phase.LEASING if fault.reason is Reason.BUSY else Phase.PREFILLING)
