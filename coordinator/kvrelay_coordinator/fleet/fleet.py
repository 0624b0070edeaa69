"""Keeps a connection to every worker and host, and notices when one joins, dies, freezes, comes back or leaves.

`views` and `connections` change in place. A worker stays in both for as long as a request has a claim or a call on it.
A member counts as a worker until it reports as a host. It is then in `hosts`, and is the source that lists its workers.
"""

import asyncio
import logging
import random
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NoReturn

import grpc

from kvrelay._credentials import Credentials
from kvrelay.v1 import host_pb2 as hpb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.network import INSTANCE_HEADER, ip_of, without_host
from kvrelay_common.network import describe_failure as describe
from kvrelay_common.process import cancel, keep_running
from kvrelay_coordinator.core.cluster.catalog import Catalog
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.hosts import HostView
from kvrelay_coordinator.fleet.connection import Connection, WorkerLostError
from kvrelay_coordinator.fleet.hosts import HostLine
from kvrelay_coordinator.fleet.links import LinkChecks
from kvrelay_coordinator.fleet.served import ServedModels
from kvrelay_coordinator.fleet.silence import SilenceClock
from kvrelay_coordinator.fleet.supply import Supply

__all__ = ["Connection", "Fleet", "WorkerLostError", "describe"]

log = logging.getLogger(__name__)

_RECONNECT_S = 0.2
_SWEEP_S = 0.25
_UNIMPLEMENTED = grpc.StatusCode.UNIMPLEMENTED
# Among several models, one stays listed for this long while its only worker is replaced, and its requests wait.
_LAST_OF_MODEL_S = 60.0


class Fleet:
    """The workers of one coordinator. Its tasks start with it, and start again if a bug ends one."""

    def __init__(
        self,
        silence_s: float,
        credentials: Credentials,
        *,
        strict_models: bool = False,
        default_model: str | None = None,
        expect_models: Sequence[str] = (),
    ) -> None:
        self.coordinator_id = secrets.token_hex(8)
        self.silence_s, self._credentials = silence_s, credentials
        self.directory = Directory([])
        self.views = self.directory.views
        self.hosts: list[HostView] = []
        self._host_lines: dict[str, HostLine] = {}
        self.catalog = Catalog(
            self.views, self.hosts, strict=strict_models, default=default_model or "", expected=expect_models
        )
        self.supply = Supply(self._host_lines, self.hosts, self.directory, self.catalog)
        self._served = ServedModels(self.catalog)
        self._silence = SilenceClock(silence_s)
        self.connections: dict[str, Connection] = {}
        self.links = LinkChecks(self.connections)
        self.on_change: list[Callable[[], None]] = []
        self._next_change = asyncio.Event()
        self._listings: dict[str, set[str]] = {}
        self._followers: dict[Connection, asyncio.Task[None]] = {}
        # Workers that no source lists any more, with the time since when they have been unused.
        self._leaving: dict[Connection, float] = {}
        # Those that stay while they answer, although their source has dropped them.
        self._kept: set[Connection] = set()
        self._by_instance: dict[str, Connection] = {}
        self._tasks = [
            asyncio.create_task(keep_running("removing workers", self._sweep)),
            asyncio.create_task(keep_running("checking links", self.links.run)),
            asyncio.create_task(keep_running("timing silence", self._silence.run)),
            asyncio.create_task(keep_running("asking for models", self.supply.run)),
        ]

    async def close(self) -> None:
        await cancel(*self._tasks, *self._followers.values())
        for connection in self._followers:
            await connection.close()

    async def changed(self) -> None:
        """Waits for the next report, loss or change of members."""
        await self._next_change.wait()

    def answers(self, address: str) -> bool:
        if line := self._host_lines.get(address):
            return line.view.answers
        return address in self.connections and self.connections[address].view.state != "unreachable"

    def listed_by(self, source: str) -> set[str]:
        return self._listings.get(source, set())

    def set_members(self, source: str, addresses: Iterable[str], host: str = "", keep_answering: bool = False) -> None:
        """Replaces what one source lists. A worker that none lists gets no new work, and goes when it has none.

        `host` is given where the source is a DNS name and port.
        """
        addresses = list(dict.fromkeys(addresses))
        earlier, self._listings[source] = self._listings.get(source), set(addresses)
        if earlier == self._listings[source]:
            return
        for address in addresses:
            if address not in self.connections:
                view = self.directory.add(address)
                connection = self.connections[address] = Connection(view, self._credentials, host)
                following = keep_running(f"following worker {address}", partial(self._follow, connection))
                self._followers[connection] = asyncio.create_task(following)
            if host:
                # Our own host's name often leads to loopback here, and to the right place on other hosts.
                own = len(addresses) == 1 and (ip := ip_of(address)) is not None and ip.is_loopback
                self.connections[address].peer_address = source if own else self.connections[address].target
        listed = set().union(*self._listings.values())
        for address, connection in self.connections.items():
            if address in listed:
                self._leaving.pop(connection, None)
                self._kept.discard(connection)
            elif connection not in self._leaving and connection not in self._kept:
                if keep_answering and self.answers(address):
                    self._kept.add(connection)
                else:
                    self._dismiss(connection)
        self._notify()

    def _dismiss(self, connection: Connection) -> None:
        self._kept.discard(connection)
        self._leaving[connection] = time.monotonic()
        if connection.view.ready:
            connection.view.state = "draining"

    async def _sweep(self) -> NoReturn:
        """Removes the workers that are leaving, once nothing uses them."""
        while True:
            await asyncio.sleep(_SWEEP_S)
            now_s = time.monotonic()
            for connection, since_s in list(self._leaving.items()):
                if connection.in_use:
                    self._leaving[connection] = now_s
                elif now_s - since_s > (_LAST_OF_MODEL_S if self._is_last_of_its_model(connection) else _SWEEP_S):
                    self._remove(connection)
            if gone := [each for each in self._followers if self.connections.get(each.view.address) is not each]:
                self._notify()
                await asyncio.sleep(_SWEEP_S)  # for whoever has just taken a connection, and not yet made its call
                for connection in gone:
                    await connection.close()
                    del self._followers[connection]

    def _is_last_of_its_model(self, connection: Connection) -> bool:
        if line := self._host_lines.get(connection.view.address):
            elsewhere = {offer.name for host in self.hosts if host is not line.view for offer in host.offers}
            return any(offer.name not in elsewhere for offer in line.view.offers)
        others = {view.model for view in self.views if view.model and view is not connection.view}
        return (
            not connection.is_hosted and bool(others and connection.view.model) and connection.view.model not in others
        )

    def _remove(self, connection: Connection) -> None:
        view = connection.view
        if line := self._host_lines.get(view.address):
            log.info("host %s has left the cluster", line.view.id)
        elif not connection.is_hosted:
            log.info("worker %s has left the cluster", view.id or view.address)
        self._drop_host(connection)
        self._followers[connection].cancel()
        self._forget_instance(connection)
        del self._leaving[connection], self.connections[view.address]
        self.directory.hide(view)

    def _forget_instance(self, connection: Connection) -> None:
        if self._by_instance.get(connection.instance) is connection:
            del self._by_instance[connection.instance]
        connection.instance = ""

    def _notify(self) -> None:
        self._next_change.set()
        self._next_change = asyncio.Event()
        for callback in self.on_change:
            try:
                callback()
            except Exception:  # no worker is to blame for it
                log.exception("acting on a change in the fleet failed")

    async def _follow(self, connection: Connection) -> NoReturn:
        """Reads a worker's reports, and connects again whenever they stop."""
        try:
            while True:
                detail = await self._watch(connection)
                if detail is not None and connection.view.state != "unreachable" and self._silence.just_resumed:
                    # A worker hangs up on a coordinator that stays paused. That says nothing about the worker.
                    connection.view.index.clear()
                    self._forget_instance(connection)
                    detail = await self._watch(connection)
                if detail is not None:
                    self._lose(connection, detail)
                    await asyncio.sleep(_RECONNECT_S * random.uniform(0.5, 1.5))
        except Exception as error:
            self._lose(connection, f"this coordinator failed to follow it: {error!r}")
            raise

    def _lose(self, connection: Connection, detail: str) -> None:
        """Marks a worker unreachable, and tells all that wait on it."""
        view = connection.view
        if line := self._host_lines.get(view.address):
            self._lose_host(connection, line.view, detail)
            return
        # gRPC words one failure in many ways, so only a new kind is logged.
        refused = _is_about_credentials(detail)
        first = not connection.failure and not view.id
        if first or view.state != "unreachable" or refused != _is_about_credentials(connection.failure):
            expected = (first or view.state == "draining" or view.retiring) and not refused
            level = logging.INFO if expected else logging.WARNING
            log.log(level, "worker %s is unreachable: %s", view.id or view.address, detail)
        view.lost()
        self._forget_instance(connection)
        if connection in self._kept:
            self._dismiss(connection)
        connection.failure = detail
        connection.report_loss(detail)
        connection.end_feed()
        self._notify()

    async def _watch(self, connection: Connection) -> str | None:
        """Takes in the reports of one Watch call. Returns why they stopped, or None after standing by."""
        call = connection.stub.Watch(wpb.WatchRequest(coordinator_id=self.coordinator_id))
        try:
            async with self._silence.listening() as heard:
                instance = str((await call.initial_metadata()).get(INSTANCE_HEADER) or "")
                if not self._yields(connection, instance):
                    if instance:
                        connection.instance, self._by_instance[instance] = instance, connection
                    with self._served.reminding(connection):
                        async for report in call:
                            heard()
                            if connection not in self._leaving and self._yields(connection, instance):
                                return "it is now followed at another address"
                            self._take(connection, report)
                    return "it ended its reports"
        except TimeoutError:
            return f"it was silent for {self.silence_s:g} s"
        except grpc.aio.AioRpcError as error:
            return await self._attend(connection) if error.code() is _UNIMPLEMENTED else describe(error)
        finally:
            call.cancel()
        self._serves_as_worker(connection)
        await self._stand_by(connection, instance)
        return None

    def _yields(self, connection: Connection, instance: str) -> bool:
        """Whether another connection has the same worker, and keeps it."""
        twin = self._by_instance.get(instance, connection)
        return twin is not connection and (twin not in self._leaving or connection in self._leaving)

    async def _stand_by(self, connection: Connection, instance: str) -> None:
        """Hides a second address of one worker until the first is gone, or its slots would count twice."""
        log.info("%s is the same worker as %s", connection.view.address, self._by_instance[instance].view.address)
        self.directory.hide(connection.view)
        self._notify()
        while self._yields(connection, instance):
            await self.changed()
        self.directory.show(connection.view)

    def _take(self, connection: Connection, report: wpb.WatchResponse) -> None:
        view, status = connection.view, report.status
        self._serves_as_worker(connection)
        if not status.address or status.address == view.address == without_host(connection.peer_address):
            status.address = connection.peer_address
        if connection in self._leaving and status.state == "ready":
            status.state = "draining"
        if status.state != view.state:
            log.info("worker %s at %s is %s", status.id, view.address, status.state)
        view.update(report)
        if wpb.FEATURE_FEED in report.features:
            connection.keep_feed()
        self._served.learn(report)
        if view.state == "stuck":
            connection.report_loss("its engine hangs")
        self._notify()

    async def _attend(self, connection: Connection) -> str:
        """Takes in the reports of a member that is no worker, and may be a host. Returns why they stopped."""
        line = self._host_lines.get(connection.view.address) or HostLine(connection)
        try:
            async with self._silence.listening() as heard, line.attending() as call:
                line.view.instance = str((await call.initial_metadata()).get(INSTANCE_HEADER) or "")
                async for report in call:
                    heard()
                    self._take_host(connection, line, report)
                return "it ended its reports"
        except TimeoutError:
            return f"it was silent for {self.silence_s:g} s"
        except grpc.aio.AioRpcError as error:
            return "it is neither a worker nor a host" if error.code() is _UNIMPLEMENTED else describe(error)

    def _take_host(self, connection: Connection, line: HostLine, report: hpb.AttendResponse) -> None:
        host = line.view
        if host.address not in self._host_lines:
            self._host_lines[host.address] = line
            self.directory.hide(connection.view)
        report.draining |= connection in self._leaving
        if host not in self.hosts:
            # A second address of one host stands by, or its room would count twice.
            twin = next((other for other in self.hosts if other.instance == host.instance), None)
            if twin and twin.answers:
                host.update(report)
                self._notify()
                return
            if twin:
                self.hosts.remove(twin)
                self._host_lines[twin.address].want([])
            self.hosts.append(host)
            host.lost("")
        line.take(report)
        self._served.remember(name for offer in host.offers for name in (offer.name, *offer.aliases))
        models = () if connection in self._leaving else report.models
        workers = {host.address_of(worker): worker for model in models for worker in model.workers}
        for earlier in filter(None, map(self.connections.get, workers)):
            # A new worker has the port of one that has ended, whose channel would be slow to try again.
            if earlier in self._leaving and not earlier.in_use:
                self._remove(earlier)
        self.set_members(_source_of(host), workers, connection.dns_name)
        for address, worker in workers.items():
            hosted = self.connections[address]
            hosted.is_hosted, hosted.view.retiring = True, worker.retiring
            hosted.peer_address = f"{connection.peer_address.rpartition(':')[0]}:{worker.port}"
        self.supply.refresh()
        self._notify()

    def _lose_host(self, connection: Connection, host: HostView, detail: str) -> None:
        """Marks a host unreachable. Its workers stay for as long as they answer."""
        if host.answers:
            level = logging.INFO if host.state == "draining" else logging.WARNING
            log.log(level, "host %s is unreachable: %s", host.id, detail)
        host.lost(detail)
        self.set_members(_source_of(host), [], keep_answering=True)
        if connection in self._kept:
            self._dismiss(connection)
        self.supply.refresh()
        self._notify()

    def _drop_host(self, connection: Connection) -> bool:
        """Forgets that the member is a host, and dismisses its workers. Returns whether it was one."""
        if (line := self._host_lines.pop(connection.view.address, None)) is None:
            return False
        if line.view in self.hosts:
            self.hosts.remove(line.view)
        self.set_members(_source_of(line.view), [])
        del self._listings[_source_of(line.view)]
        return True

    def _serves_as_worker(self, connection: Connection) -> None:
        if self._drop_host(connection):
            self.directory.show(connection.view)


def _source_of(host: HostView) -> str:
    return f"host {host.address}"


def _is_about_credentials(detail: str) -> bool:
    # gRPC says "tcp handshaker" of a connection that merely timed out.
    detail = detail.lower().replace("tcp handshaker", "")
    return any(word in detail for word in ("unauthenticated", "handshake", "ssl", "peer name"))
