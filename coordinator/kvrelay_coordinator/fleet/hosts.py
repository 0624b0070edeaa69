"""A coordinator's lines to its hosts: their reports come in, and its wants go out."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import grpc

from kvrelay.v1 import host_pb2 as hpb
from kvrelay.v1.host_pb2_grpc import HostServiceStub
from kvrelay_coordinator.core.cluster.hosts import HostView
from kvrelay_coordinator.fleet.connection import Connection

log = logging.getLogger(__name__)


class HostLine:
    """A member of the cluster that may be a host. It is known to be one once it has reported."""

    def __init__(self, connection: Connection) -> None:
        self.view = HostView(connection.view.address)
        self.stub: Any = HostServiceStub(connection.channel)
        self._wanted = hpb.AttendRequest()
        self._has_news = asyncio.Event()

    def want(self, wants: Sequence[hpb.Want]) -> None:
        """Replaces what this coordinator wants of the host."""
        if (wanted := hpb.AttendRequest(wants=wants)) == self._wanted:
            return
        earlier = {want.model: want.need for want in self._wanted.wants}
        for want in wants:
            if want.need and want.need != earlier.get(want.model):
                what = "a further replica of " if want.need == hpb.Want.NEED_SPARE else ""
                log.info("asking host %s for %s%s", self.view.id, what, want.model)
        self._wanted = wanted
        self._has_news.set()

    @asynccontextmanager
    async def attending(self) -> AsyncIterator[grpc.aio.StreamStreamCall[Any, hpb.AttendResponse]]:
        """An Attend call, which carries the wants for as long as the block runs."""
        call = self.stub.Attend()
        writing = asyncio.create_task(self._write(call))
        try:
            yield call
        finally:
            writing.cancel()
            call.cancel()

    async def _write(self, call: grpc.aio.StreamStreamCall[hpb.AttendRequest, Any]) -> None:
        try:
            # A write that crosses a refusal would hide its status.
            await call.initial_metadata()
            while not call.done():
                self._has_news.clear()
                await call.write(self._wanted)
                await self._has_news.wait()
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            return  # the reader learns why

    def take(self, report: hpb.AttendResponse) -> None:
        """Updates the view, and logs what has changed."""
        view = self.view
        state, earlier = view.state, view.models
        view.update(report)
        if view.state != state:
            log.info("host %s at %s is %s, and offers %d model(s)", view.id, view.address, view.state, len(view.offers))
        for model in view.models.values():
            before = earlier.get(model.name, hpb.HostedModel(status="unloaded"))
            if model.failure and model.failure != before.failure:
                log.warning("host %s cannot load %s: %s", view.id, model.name, model.failure)
            elif model.status != before.status:
                took = f", which took {model.load_s:.1f} s" if model.status == "loaded" else ""
                log.info("on host %s, %s is %s%s", view.id, model.name, model.status, took)
            elif model.status == "loading" and int(4 * model.progress) > int(4 * before.progress):
                log.info("on host %s, %s is loading: %.0f%%", view.id, model.name, 100 * model.progress)
