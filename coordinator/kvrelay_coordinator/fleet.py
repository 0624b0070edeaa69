"""Keeps a connection to every worker, and notices when one dies, freezes or comes back."""

import asyncio
import logging
import random
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import grpc

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_common.network import open_channel
from kvrelay_common.process import cancel, first_of
from kvrelay_coordinator.core.directory import Directory
from kvrelay_coordinator.core.workers import WorkerView

log = logging.getLogger(__name__)
T = TypeVar("T")

_RECONNECT_S = 0.2


class WorkerLostError(Exception):
    """The worker went away during a call."""


def describe(error: grpc.aio.AioRpcError) -> str:
    return f"{error.code().name}: {error.details()}"[:300]


class Connection:
    def __init__(self, view: WorkerView) -> None:
        self.view = view
        self.channel = open_channel(view.address)
        self.stub = WorkerServiceStub(self.channel)
        self._on_loss: set[Callable[[str], None]] = set()

    @contextmanager
    def watching(self, on_loss: Callable[[str], None]) -> Iterator[None]:
        """A frozen worker breaks no stream, so whoever waits on one has to be told."""
        self._on_loss.add(on_loss)
        try:
            if self.view.state not in ("ready", "draining"):
                on_loss(f"the worker is {self.view.state}")
            yield
        finally:
            self._on_loss.discard(on_loss)

    def report_loss(self, detail: str) -> None:
        for on_loss in list(self._on_loss):
            on_loss(detail)

    async def ask(self, call: grpc.aio.UnaryUnaryCall[Any, T]) -> T:
        """Waits for as long as the worker is alive."""
        answer = asyncio.ensure_future(call)
        lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        try:
            with self.watching(lambda detail: None if lost.done() else lost.set_result(detail)):
                await first_of(answer, lost)
            if not answer.done():
                raise WorkerLostError(lost.result())
            return answer.result()
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                raise WorkerLostError(describe(error)) from None
            raise
        finally:
            call.cancel()
            await cancel(answer)


class Fleet:
    def __init__(self, addresses: Sequence[str], silence_s: float) -> None:
        self.coordinator_id = secrets.token_hex(8)
        self.silence_s = silence_s
        self.directory = Directory(addresses)
        self.views = self.directory.views
        self.connections = {view.address: Connection(view) for view in self.views}
        self.on_change: list[Callable[[], None]] = []
        self._next_change = asyncio.Event()
        self._tasks = [asyncio.create_task(self._follow(connection)) for connection in self.connections.values()]

    async def close(self) -> None:
        await cancel(*self._tasks)
        for connection in self.connections.values():
            await connection.channel.close()

    async def changed(self) -> None:
        await self._next_change.wait()

    def _notify(self) -> None:
        self._next_change.set()
        self._next_change = asyncio.Event()
        for callback in self.on_change:
            callback()

    async def _follow(self, connection: Connection) -> None:
        view, first = connection.view, True
        while True:
            detail = await self._watch(connection)
            if first or view.state != "unreachable":
                level = logging.INFO if first or view.state == "draining" else logging.WARNING
                log.log(level, "worker %s is unreachable: %s", view.id or view.address, detail)
            view.lost()
            connection.report_loss(detail)
            self._notify()
            first = False
            await asyncio.sleep(_RECONNECT_S * random.uniform(0.5, 1.5))

    async def _watch(self, connection: Connection) -> str:
        """Returns why the reports stopped."""
        view = connection.view
        call = connection.stub.Watch(wpb.WatchRequest(coordinator_id=self.coordinator_id))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.silence_s) as silence:
                    async for report in call:
                        silence.reschedule(asyncio.get_running_loop().time() + self.silence_s)
                        if report.status.state != view.state:
                            log.info("worker %s at %s is %s", report.status.id, view.address, report.status.state)
                        view.update(report)
                        if view.state == "stuck":
                            connection.report_loss("its engine hangs")
                        self._notify()
                    return "it ended its reports"
            return f"it was silent for {self.silence_s:g} s"
        except grpc.aio.AioRpcError as error:
            return describe(error)
        finally:
            call.cancel()
