"""The operator's calls, which a coordinator passes on to the worker that they name."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import grpc

from kvrelay.errors import InvalidRequestError, UnavailableError, from_rpc_error
from kvrelay.v1 import operator_pb2 as opb
from kvrelay.v1.operator_pb2_grpc import OperatorServiceStub
from kvrelay_common.network import typed_errors
from kvrelay_coordinator.api.grpc.inference import Context
from kvrelay_coordinator.fleet.connection import Connection, WorkerLostError
from kvrelay_coordinator.fleet.fleet import Fleet

if TYPE_CHECKING:
    from kvrelay.v1.operator_pb2_grpc import OperatorServiceAsyncStub

T = TypeVar("T")


class OperatorService:
    """Drains and undrains a worker or a host that is given by its id or its address."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    @typed_errors
    async def Drain(self, request: opb.DrainRequest, context: Context) -> opb.DrainResponse:
        return await self._pass_on(request.worker, lambda stub: stub.Drain(opb.DrainRequest(grace_s=request.grace_s)))

    @typed_errors
    async def Undrain(self, request: opb.UndrainRequest, context: Context) -> opb.UndrainResponse:
        return await self._pass_on(request.worker, lambda stub: stub.Undrain(opb.UndrainRequest()))

    def _find(self, name: str) -> Connection:
        views = self._fleet.views
        found = (
            [view for view in views if view.address == name]
            or [view for view in views if name and view.id == name]
            or [view for view in views if view.address in self._fleet.listed_by(name)]
        )
        if not found:
            known = ", ".join(view.id or view.address for view in views) or "none"
            raise InvalidRequestError(f"there is no worker {name[:200]!r}: the workers are {known}", field="worker")
        if len(found := [view for view in found if view.state != "unreachable"] or found) > 1:
            addresses = ", ".join(view.address for view in found)
            raise InvalidRequestError(f"several workers are called {name}: name one of {addresses}", field="worker")
        return self._fleet.connections[found[0].address]

    async def _pass_on(
        self, name: str, start: Callable[["OperatorServiceAsyncStub"], grpc.aio.UnaryUnaryCall[Any, T]]
    ) -> T:
        host = next((host for host in self._fleet.hosts if name in (host.id, host.address)), None)
        worker = self._fleet.connections[host.address] if host else self._find(name)
        try:
            call = start(OperatorServiceStub(worker.channel))
            return await (call if host else worker.ask(call))
        except WorkerLostError as error:
            raise UnavailableError(f"{name}: {error}") from None
        except grpc.aio.AioRpcError as error:
            raise from_rpc_error(error) from None
