"""The Prefill call of an attempt that hands off."""

from collections.abc import Callable

import grpc

from kvrelay.errors import from_rpc_error
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.network import describe_failure
from kvrelay_coordinator.fleet.connection import Connection


async def call_prefill(
    worker: Connection, request: wpb.PrefillRequest, on_event: Callable[[wpb.PrefillResponse], None]
) -> None:
    """Passes the call's events on. Its end, or the worker's loss, comes as one more fault, even after a manifest.

    Raises InvalidRequestError if the worker finds the request invalid.
    """

    def lost(detail: str) -> None:
        on_event(wpb.PrefillResponse(fault=Fault(Reason.PREFILL_LOST, detail).to_proto()))

    call = worker.stub.Prefill(request)
    try:
        with worker.watching(lost):
            async for event in call:
                on_event(event)
        lost("the stream ended early")
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
            raise from_rpc_error(error) from None
        lost(describe_failure(error))
    finally:
        call.cancel()
