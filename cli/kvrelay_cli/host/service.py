"""A host's gRPC services."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from kvrelay.errors import InvalidRequestError, UnavailableError
from kvrelay.v1 import host_pb2 as hpb
from kvrelay.v1 import operator_pb2 as opb
from kvrelay_cli.host.host import Host
from kvrelay_cli.host.report import describe, without_folders
from kvrelay_common.limits import HEARTBEAT_S
from kvrelay_common.network import INSTANCE_HEADER, typed_errors
from kvrelay_common.process import cancel

Context = grpc.aio.ServicerContext[Any, Any]

# Changes that come faster than this share a report.
_REPORT_GAP_S = 0.005


class HostService:
    """Implements the calls of host.proto."""

    def __init__(self, host: Host) -> None:
        self._host, self.instance = host, secrets.token_hex(8)

    @typed_errors
    async def Attend(self, requests: AsyncIterator[hpb.AttendRequest], context: Context) -> None:
        async def listen() -> None:
            async for request in requests:
                self._host.set_wants(context, request.wants)

        await context.send_initial_metadata(((INSTANCE_HEADER, self.instance),))
        listening, last, sent_s = asyncio.create_task(listen()), None, 0.0
        try:
            while True:
                stepped = asyncio.ensure_future(self._host.stepped())
                report = describe(self._host, now_s := time.monotonic())
                if report != last or now_s - sent_s >= HEARTBEAT_S / 2:
                    await context.write(report)
                    last, sent_s = report, now_s
                await asyncio.sleep(_REPORT_GAP_S)
                await stepped
        finally:
            await cancel(listening)
            self._host.set_wants(context, ())

    @typed_errors
    async def LoadModel(self, request: hpb.LoadModelRequest, context: Context) -> hpb.LoadModelResponse:
        try:
            self._host.load(request.model)
        except InvalidRequestError as error:
            raise InvalidRequestError(without_folders(self._host, error.message), field=error.field) from None
        await _let_reports_go()
        return hpb.LoadModelResponse()

    @typed_errors
    async def UnloadModel(self, request: hpb.UnloadModelRequest, context: Context) -> hpb.UnloadModelResponse:
        self._host.unload(request.model)
        await _let_reports_go()
        return hpb.UnloadModelResponse()


async def _let_reports_go() -> None:
    """So that a coordinator has, as a rule, seen what its call did by the time that it returns."""
    await asyncio.sleep(4 * _REPORT_GAP_S)


class OperatorService:
    """Drains this host, which unloads its models, and lets it load them again."""

    def __init__(self, host: Host, set_serving: Callable[[bool], Awaitable[None]], stop: asyncio.Event) -> None:
        self._host, self._set_serving, self._stop = host, set_serving, stop

    async def _set_draining(self, name: str, draining: bool) -> None:
        if name not in ("", self._host.id):
            raise InvalidRequestError(f"this host is {self._host.id}, not {name[:200]!r}", field="worker")
        self._host.set_draining(draining)
        await self._set_serving(not draining)

    @typed_errors
    async def Drain(self, request: opb.DrainRequest, context: Context) -> opb.DrainResponse:
        if not 0 <= request.grace_s < math.inf:
            raise InvalidRequestError("the grace must be zero or more seconds", field="grace_s")
        await self._set_draining(request.worker, True)
        moved = await self._host.empty(request.grace_s)
        if not self._host.room.draining:
            raise UnavailableError("the drain was undone before the host was empty")
        return opb.DrainResponse(worker=self._host.id, moved=moved)

    @typed_errors
    async def Undrain(self, request: opb.UndrainRequest, context: Context) -> opb.UndrainResponse:
        if self._stop.is_set():
            raise UnavailableError("the host is shutting down")
        await self._set_draining(request.worker, False)
        return opb.UndrainResponse(worker=self._host.id)
