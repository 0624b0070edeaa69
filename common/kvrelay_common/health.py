"""gRPC's health service, with watches that end when the server stops."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

_Answer = health_pb2.HealthCheckResponse
_Context = grpc.aio.ServicerContext[Any, Any]
_LAST_ANSWER_S = 0.2


class Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc, unused-ignore]
    """Gives one answer for all of a server's services.

    The library's servicer cannot end a watch, and a server that stops waits for every open call.
    """

    def __init__(self, services: Sequence[str]) -> None:
        self._services = {"", *services}
        self._serving = self._closed = False
        self._watchers: set[asyncio.Event] = set()
        self._unwatched = asyncio.Event()

    def set_serving(self, serving: bool) -> None:
        self._serving = serving and not self._closed
        for changed in self._watchers:
            changed.set()

    async def close(self) -> None:
        """Tells every watcher NOT_SERVING and ends its call. One that does not read is not waited for."""
        self._closed = True
        self.set_serving(False)
        if self._watchers:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._unwatched.wait(), _LAST_ANSWER_S)

    def _answer(self, service: str) -> health_pb2.HealthCheckResponse:
        if service not in self._services:
            return _Answer(status=_Answer.SERVICE_UNKNOWN)
        return _Answer(status=_Answer.SERVING if self._serving else _Answer.NOT_SERVING)

    async def Check(self, request: health_pb2.HealthCheckRequest, context: _Context) -> health_pb2.HealthCheckResponse:
        if request.service not in self._services:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return self._answer(request.service)

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: _Context) -> None:
        changed, sent = asyncio.Event(), None
        self._watchers.add(changed)
        self._unwatched.clear()
        try:
            while True:
                changed.clear()
                if (answer := self._answer(request.service)) != sent:
                    await context.write(answer)
                    sent = answer
                elif self._closed:
                    return
                else:
                    await changed.wait()
        except (grpc.aio.InternalError, asyncio.InvalidStateError):
            return  # a write to a watcher that has left
        finally:
            self._watchers.discard(changed)
            if not self._watchers:
                self._unwatched.set()
