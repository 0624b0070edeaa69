"""The cluster of a run: a rig with a proxy on every link. It knows which servers are meant to be up."""

import asyncio
import shutil
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.errors import ClusterStartError
from kvrelay_chaos.history import History, Incident, IncidentKind, Memory
from kvrelay_chaos.proxy import Proxy
from kvrelay_chaos.rig import CoordinatorNode, Node, Rig, WorkerNode
from kvrelay_chaos.settings import Settings
from kvrelay_chaos.switchboard import Switchboard
from kvrelay_chaos.workload import CONTEXT_TOKENS
from kvrelay_common.network import open_channel
from kvrelay_worker.models.files import ModelFiles

# Client to coordinator, coordinator to worker, worker to worker.
LinkKind = Literal["client", "control", "state"]

_SLOTS = 4
# A few dozen pages, so that the cache evicts and memory levels off early.
_TINY_CACHE_BYTES, _REAL_CACHE_BYTES = 8 << 20, 256 << 20
_POLL_S = 0.05


@dataclass(frozen=True)
class Link:
    kind: LinkKind
    source: str
    target: str
    proxy: Proxy


class Cluster:
    """Starts, stops and inspects the servers of a run, which `stack` owns. Call it from one event loop only."""

    def __init__(
        self,
        stack: ExitStack,
        folder: Path,
        settings: Settings,
        history: History,
        model: ModelFiles,
        other: ModelFiles | None,
        mmproj: Path | None,
    ) -> None:
        self.settings, self._history, self._stack, self._mmproj = settings, history, stack, mmproj
        self._rig = stack.enter_context(Rig(folder))
        self.links: list[Link] = []
        self._stopped: set[Node] = set()
        self.expendable_file: Path | None = None
        self.prefill = [self._worker(model, "prefill", index, _SLOTS) for index in range(settings.prefill)]
        self.decode = [self._worker(model, "decode", index, _SLOTS) for index in range(settings.decode)]
        # It serves other weights under the same name. No fault is aimed at it: it is there to be chosen wrongly.
        self.stranger = self._worker(other, "both", 0, 1) if other else None
        self.workers = [*self.prefill, *self.decode]
        self.coordinators = [self._coordinator(index) for index in range(2)]
        self.nodes: list[Node] = [*self._rig.workers, *self.coordinators]

    def _link(self, kind: LinkKind, source: str, target: str) -> str:
        self.links.append(Link(kind, source, target, self._stack.enter_context(Proxy())))
        return self.links[-1].proxy.address

    def _worker(self, model: ModelFiles, role: str, index: int, slots: int) -> WorkerNode:
        settings, name = self.settings, f"{role}-{index}"
        if settings.sabotage:
            Switchboard(self._rig.folder / name).hold("sabotage", settings.sabotage)
        speculate = settings.speculate or ("off" if settings.is_exact else "ngram")
        return self._rig.worker(
            self._own_copy(model) if name == f"decode-{settings.decode - 1}" else model.paths[0],
            role,
            alias=model.name,
            advertise=self._link("state", "workers", name),
            slots=slots,
            # A shared pool has room for one longest request, so that several preempt each other.
            ctx=CONTEXT_TOKENS * (slots if settings.is_exact else 1),
            exact=settings.is_exact,
            speculate={"off": None, "draft": f"draft:{model.paths[0]}"}.get(speculate, speculate),
            draft_min=2,  # or the drafts for a tiny model would never pay
            # With another decode worker beside it, the first has to be handed every image.
            mmproj=None if name == "decode-0" and settings.decode > 1 else self._mmproj,
            threads=settings.threads,
            cache_ram=_REAL_CACHE_BYTES if settings.model else _TINY_CACHE_BYTES,
            cache_dir=str(self._rig.folder / name / "cache"),
            cache_disk=4 * (_REAL_CACHE_BYTES if settings.model else _TINY_CACHE_BYTES),
            hang_timeout=settings.worker_timeout,
        )

    def _own_copy(self, model: ModelFiles) -> Path:
        """The last decode worker has files that faults may write to, unless the run is to make no copy of a model."""
        if self.settings.model and self.settings.same_weights:
            return model.paths[0]
        folder = Path(self._stack.enter_context(TemporaryDirectory(prefix="weights-", dir=self._rig.folder)))
        for part in model.paths[:-1]:
            (folder / part.name).symlink_to(part.absolute())
        self.expendable_file = Path(shutil.copyfile(model.paths[-1], folder / model.paths[-1].name))
        return folder / model.paths[0].name

    def _coordinator(self, index: int) -> CoordinatorNode:
        name = f"coordinator-{index}"
        self._link("client", "clients", name)
        workers = [self._link("control", name, worker.name) for worker in self._rig.workers]
        return self._rig.coordinator(workers, route="remote", worker_timeout=self.settings.worker_timeout)

    @property
    def addresses(self) -> list[str]:
        """Where clients reach the coordinators."""
        return [link.proxy.address for link in self.links if link.kind == "client"]

    def incident(self, kind: IncidentKind, detail: str) -> None:
        self._history.add(Incident(self._history.now_s(), kind, detail))

    def _point_at(self, node: Node, address: str | None) -> None:
        for link in self.links:
            if link.target == node.name:
                link.proxy.target = address

    def _retire(self, node: Node) -> None:
        # Its port is about to be free for any other program to take.
        self._point_at(node, None)
        self._stopped.add(node)

    def _notice_death(self, node: Node) -> None:
        if node not in self._stopped and not node.alive:
            self.incident("death", f"{node.name} exited unasked with status {node.child.stop()}")
            self._retire(node)

    def kill(self, node: Node) -> None:
        self._notice_death(node)
        self._retire(node)
        node.kill()

    async def drain(self, node: Node) -> None:
        self._notice_death(node)
        if node in self._stopped:
            return
        self._stopped.add(node)
        process = node.child.process
        process.terminate()
        deadline_s = time.monotonic() + self.settings.patience
        while node.alive and time.monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        if process.returncode != 0:
            ending = "did not exit" if node.alive else f"exited with status {process.returncode}"
            self.incident("drain", f"{node.name} {ending} after SIGTERM")
        self.kill(node)

    async def bring_up(self, node: Node) -> None:
        """Starts it again if it was stopped, and returns when it serves. Raises ClusterStartError."""
        if node in self._stopped:
            self._stopped.remove(node)
            node.forget_ports()
            node.start()
        try:
            async with asyncio.timeout(self.settings.patience):
                address = await asyncio.to_thread(lambda: node.address)
                self._point_at(node, address)
                while isinstance(node, WorkerNode) and not await _is_serving(address):
                    if not node.alive:
                        raise ClusterStartError(f"{node.name} did not start:\n{node.log()[-2000:]}")
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            raise ClusterStartError(f"{node.name} did not start in time:\n{node.log()[-2000:]}") from None

    def inspect(self) -> None:
        """Records every server's memory, and any that has died unasked."""
        for node in self.nodes:
            self._notice_death(node)
            if node.alive:
                with suppress(psutil.Error):  # it has exited this instant
                    pid = node.child.process.pid
                    if rss_bytes := psutil.Process(pid).memory_info().rss:
                        self._history.add(Memory(self._history.now_s(), node.name, pid, rss_bytes))

    def inspect_logs(self) -> None:
        for node in self.nodes:
            if count := node.log().count("Traceback (most recent call last)"):
                self.incident("traceback", f"{count} in {node.log_path.name}")


async def _is_serving(address: str) -> bool:
    async with open_channel(address) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            reply = await stub.Check(health_pb2.HealthCheckRequest(), timeout=5)
        except grpc.aio.AioRpcError:
            return False
        return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
