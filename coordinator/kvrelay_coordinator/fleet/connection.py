"""A coordinator's line to one worker."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc

from kvrelay._credentials import Credentials
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_common.network import describe_failure, open_channel, with_host
from kvrelay_common.process import cancel, first_of
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.fleet.feed import Feed

T = TypeVar("T")


class WorkerLostError(Exception):
    """The worker went away during a call."""


class Connection:
    """The channel to a worker, and the calls that wait on it. `host` is the DNS name that led to it, if one did."""

    def __init__(self, view: WorkerView, credentials: Credentials, host: str) -> None:
        self.view = view
        self.dns_name = host
        # A host runs it, and knows of its model whether or not it is there.
        self.is_hosted = False
        self.target = with_host(view.address, host) if credentials.tls else view.address
        # What other workers call unless it advertises an address. They verify the same name as we do.
        self.peer_address = self.target
        self.channel = open_channel(self.target, credentials)
        # The worker's process, while it answers, and else why it does not.
        self.instance = self.failure = ""
        self.stub = WorkerServiceStub(self.channel)
        self._on_loss: set[Callable[[str], None]] = set()
        self._feed: Feed | None = None

    @property
    def open_feed(self) -> Feed | None:
        return self._feed if self._feed and self._feed.is_open else None

    def keep_feed(self) -> None:
        """Starts a feed, unless one is running."""
        if self._feed is None or self._feed.reading.done():
            self._feed = Feed(self.stub)

    def end_feed(self) -> None:
        if self._feed:
            self._feed.reading.cancel()
            self._feed = None

    async def close(self) -> None:
        self.end_feed()
        await self.channel.close()

    @property
    def in_use(self) -> bool:
        return bool(self.view.claims or self._on_loss)

    @contextmanager
    def watching(self, on_loss: Callable[[str], None]) -> Iterator[None]:
        """Calls `on_loss` with the cause if the worker is lost during the block. A frozen worker breaks no stream."""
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

    async def ask(self, call: grpc.aio.UnaryUnaryCall[Any, T] | asyncio.Task[T]) -> T:
        """Returns a call's answer, however long it takes. Raises WorkerLostError if the worker is lost first."""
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
                raise WorkerLostError(describe_failure(error)) from None
            raise
        finally:
            call.cancel()
            await cancel(answer)
