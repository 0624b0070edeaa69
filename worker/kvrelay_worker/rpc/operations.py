"""What a worker does for those who look after the cluster: it drains, says who it is, and tries its links."""

import asyncio
import math
from contextlib import suppress

import grpc

from kvrelay._credentials import Credentials
from kvrelay.errors import InvalidRequestError, UnavailableError
from kvrelay.v1 import operator_pb2 as opb
from kvrelay.v1.operator_pb2_grpc import LinkServiceStub
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.network import PROBE_S, describe_failure, open_channel, typed_errors
from kvrelay_worker.rpc.service import Context
from kvrelay_worker.rpc.standing import Standing

# How long the streams get to move with their state.
_MOVE_S = 10.0


class OperatorService:
    """Drains this worker, and lets it take work again."""

    def __init__(self, worker: Standing) -> None:
        self._worker = worker

    def _check_name(self, name: str) -> None:
        if name not in ("", self._worker.id):
            raise InvalidRequestError(f"this worker is {self._worker.id}, not {name[:200]!r}", field="worker")

    @typed_errors
    async def Drain(self, request: opb.DrainRequest, context: Context) -> opb.DrainResponse:
        worker = self._worker
        self._check_name(request.worker)
        if not 0 <= request.grace_s < math.inf:
            raise InvalidRequestError("the grace must be zero or more seconds", field="grace_s")
        await worker.set_draining(True)
        with suppress(TimeoutError):
            await asyncio.wait_for(worker.drained(), request.grace_s)
        moved = await worker.hand_back(Fault(Reason.DRAINING, "it was drained"), _MOVE_S) if worker.draining else 0
        await worker.drained()
        if not worker.draining:
            raise UnavailableError("the drain was undone before the worker was empty")
        return opb.DrainResponse(worker=worker.id, moved=moved)

    @typed_errors
    async def Undrain(self, request: opb.UndrainRequest, context: Context) -> opb.UndrainResponse:
        self._check_name(request.worker)
        if self._worker.stopping:
            raise UnavailableError("the worker is shutting down")
        await self._worker.set_draining(False)
        return opb.UndrainResponse(worker=self._worker.id)


class LinkService:
    """Lets a coordinator find out whether its workers reach each other."""

    def __init__(self, worker: Standing, credentials: Credentials) -> None:
        self._worker, self._credentials = worker, credentials

    async def Identify(self, request: opb.IdentifyRequest, context: Context) -> opb.IdentifyResponse:
        return opb.IdentifyResponse(worker=self._worker.id, instance=self._worker.instance)

    async def Probe(self, request: opb.ProbeRequest, context: Context) -> opb.ProbeResponse:
        # Not one of the pool's channels: a failure here must leave no backoff for a transfer to meet.
        channel = open_channel(request.address, self._credentials)
        try:
            reached = await LinkServiceStub(channel).Identify(opb.IdentifyRequest(), timeout=PROBE_S)
        except grpc.aio.AioRpcError as error:
            return opb.ProbeResponse(failure=describe_failure(error))
        finally:
            await channel.close()
        return opb.ProbeResponse(reached=reached)
