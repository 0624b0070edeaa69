"""The gRPC service that lists and cancels requests."""

from kvrelay.v1 import operator_pb2 as opb
from kvrelay_common.network import typed_errors
from kvrelay_coordinator.api.grpc.inference import Context, on_behalf
from kvrelay_coordinator.requests.relay import Relay


class RequestService:
    """Passes each call on to the relay, which knows whose requests the caller may reach."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    async def ListRequests(self, request: opb.ListRequestsRequest, context: Context) -> opb.ListRequestsResponse:
        return opb.ListRequestsResponse(requests=on_behalf(self._relay, context).requests())

    @typed_errors
    async def CancelRequest(self, request: opb.CancelRequestRequest, context: Context) -> opb.CancelRequestResponse:
        return opb.CancelRequestResponse(requests=on_behalf(self._relay, context).cancel(request.id))
