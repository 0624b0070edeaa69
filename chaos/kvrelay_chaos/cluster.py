"""The cluster of a run: a rig with a proxy on every link. It knows which servers are meant to be up."""

import asyncio
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay import AsyncClient, CredentialOptions, Status
from kvrelay._credentials import Credentials
from kvrelay.errors import ClusterStartError, KvrelayError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import operator_pb2 as opb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.operator_pb2_grpc import OperatorServiceStub
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_chaos.history import History, Incident, IncidentKind, Memory, Offer
from kvrelay_chaos.host_node import HostNode
from kvrelay_chaos.lender_node import LenderNode
from kvrelay_chaos.proxy import Proxy
from kvrelay_chaos.rig import CoordinatorNode, Node, Rig, WorkerNode
from kvrelay_chaos.server_files import ServerFiles
from kvrelay_chaos.settings import Settings
from kvrelay_chaos.subjects import Version
from kvrelay_chaos.switchboard import Switchboard
from kvrelay_chaos.workload import CONTEXT_TOKENS
from kvrelay_common.network import open_channel
from kvrelay_worker.models.files import ModelFiles

# Client to coordinator, coordinator to worker, worker to worker, worker to lender.
LinkKind = Literal["client", "control", "state", "loan"]

_SLOTS = 4
# A few dozen pages, so that the cache evicts and memory levels off early.
_TINY_CACHE_BYTES, _REAL_CACHE_BYTES = 8 << 20, 256 << 20
_POLL_S = 0.05
_CALL_S = 5.0
_SETTLED_LOOKS = 3
# How long a busy model keeps its room on a host.
_TURN_S = 1.0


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
        hosted: Mapping[str, list[Version]] | None = None,
    ) -> None:
        self.settings, self._history, self._stack, self._mmproj = settings, history, stack, mmproj
        self._rig = stack.enter_context(Rig(folder))
        self.links: list[Link] = []
        self._stopped: set[Node] = set()
        self._serving: set[Node] = set()
        self.expendable_file: Path | None = None
        self.files = ServerFiles(self._scratch("credentials-")) if settings.reloads else None
        self.operator: CredentialOptions = self.files.operator if self.files else {}
        # By name. A model's first version is the one in the hosts' folders.
        self.hosted = hosted or {}
        self.lenders = [self._lender(index) for index in range(settings.lenders)]
        self.prefill = [self._worker(model, "prefill", index, _SLOTS) for index in range(settings.prefill)]
        self.decode = [self._worker(model, "decode", index, _SLOTS) for index in range(settings.decode)]
        # It serves other weights under the same name. No fault is aimed at it: it is there to be chosen wrongly.
        self.stranger = self._worker(other, "both", 0, 1) if other else None
        self.workers = [*self.prefill, *self.decode]
        self.hosts = [self._host(model, index) for index in range(settings.hosts)]
        self.coordinators = [self._coordinator(model, index) for index in range(2)]
        self.nodes: list[Node] = [*self._rig.workers, *self.hosts, *self.lenders, *self.coordinators]

    def _scratch(self, prefix: str) -> Path:
        return Path(self._stack.enter_context(TemporaryDirectory(prefix=prefix, dir=self._rig.folder))).absolute()

    def _credential_flags(self, name: str) -> dict[str, Any]:
        return self.files.node_flags(name) if self.files else {}

    def _link(self, kind: LinkKind, source: str, target: str) -> str:
        self.links.append(Link(kind, source, target, self._stack.enter_context(Proxy())))
        return self.links[-1].proxy.address

    def _serving_flags(self, model: ModelFiles, name: str, slots: int) -> dict[str, Any]:
        """Those that a worker and a host have in common."""
        settings = self.settings
        speculate = settings.speculate or ("off" if settings.is_exact else "ngram")
        cache_bytes = _REAL_CACHE_BYTES if settings.model else _TINY_CACHE_BYTES
        return {
            "slots": slots,
            # A shared pool has room for one longest request, so that several preempt each other.
            "ctx": CONTEXT_TOKENS * (slots if settings.is_exact else 1),
            "exact": settings.is_exact,
            "speculate": {"off": None, "draft": f"draft:{model.paths[0]}"}.get(speculate, speculate),
            "draft_min": 2,  # or the drafts for a tiny model would never pay
            # With another decode worker beside it, the first has to be handed every image.
            "mmproj": None if name == "decode-0" and settings.decode > 1 else self._mmproj,
            "threads": settings.threads,
            "cache_ram": cache_bytes,
            "cache_dir": str(self._rig.folder / name / "cache"),
            "cache_disk": 4 * cache_bytes,
            "hang_timeout": settings.worker_timeout,
            **self._credential_flags(name),
        }

    def _worker(self, model: ModelFiles, role: str, index: int, slots: int) -> WorkerNode:
        settings, name = self.settings, f"{role}-{index}"
        if settings.sabotage:
            Switchboard(self._rig.folder / name).hold("sabotage", settings.sabotage)
        flags = self._serving_flags(model, name, slots)
        if name == "decode-0" and self.lenders:
            flags["rpc"] = [self._link("loan", name, lender.name) for lender in self.lenders]
            flags |= {"rpc_timeout": settings.worker_timeout, "rpc_wait": 3 * settings.worker_timeout}
        path = self._own_copy(model) if name == f"decode-{settings.decode - 1}" else model.paths[0]
        return self._rig.worker(path, role, alias=model.name, advertise=self._link("state", "workers", name), **flags)

    def _lender(self, index: int) -> LenderNode:
        name = f"lender-{index}"
        flags = {"threads": self.settings.threads, "cache_dir": self._scratch("weights-")}
        node = LenderNode(name, self._rig.folder, flags | self._credential_flags(name))
        self._stack.callback(node.kill)
        return node

    def _host(self, model: ModelFiles, index: int) -> HostNode:
        name, folder = f"host-{index}", self._scratch("weights-")
        for model_name, versions in self.hosted.items():
            versions[0].put(folder, model_name)
        flags = {"models_dir": folder, "models_max": 1, "turn": _TURN_S}
        flags |= self._serving_flags(model, name, _SLOTS)
        flags |= {size: f"{flags[size]}B" for size in ("cache_ram", "cache_disk")}  # a flag's bare number is MiB
        node = HostNode(name, self._rig.folder, flags)
        self._stack.callback(node.kill)
        return node

    def _own_copy(self, model: ModelFiles) -> Path:
        """The last decode worker has files that faults may write to, unless the run is to make no copy of a model."""
        if self.settings.model and self.settings.same_weights:
            return model.paths[0]
        folder = self._scratch("weights-")
        for part in model.paths[:-1]:
            (folder / part.name).symlink_to(part.absolute())
        self.expendable_file = Path(shutil.copyfile(model.paths[-1], folder / model.paths[-1].name))
        return folder / model.paths[0].name

    def _coordinator(self, model: ModelFiles, index: int) -> CoordinatorNode:
        name = f"coordinator-{index}"
        self._link("client", "clients", name)
        workers = [self._link("control", name, member.name) for member in (*self._rig.workers, *self.hosts)]
        flags = {"route": "remote", "worker_timeout": self.settings.worker_timeout}
        if self.hosts:
            flags["default_model"] = model.name
        if self.files:
            return self._rig.coordinator([], **flags, **self.files.coordinator_flags(name, workers))
        return self._rig.coordinator(workers, **flags)

    def client(self, number: int) -> CredentialOptions:
        """The credentials of one of the run's clients."""
        return self.files.client(number) if self.files else {}

    def open_channel(self, node: Node) -> grpc.aio.Channel:
        """An operator's channel to a server that is up, past its proxies."""
        return open_channel(node.address, Credentials(**self.operator))

    def is_up(self, node: Node) -> bool:
        """Whether it has started, and has not been stopped since. It may be frozen."""
        return node in self._serving and node not in self._stopped

    def offer(self, model: str, weights: list[str]) -> None:
        self._history.add(Offer(self._history.now_s(), model, weights))

    async def hosted_stream_begins(self, longest_s: float) -> None:
        """Returns when an answer of a host's model has had its first token, or after `longest_s`."""

        def count() -> int:
            return sum(self._history.begun[name] for name in self.hosted)

        before, deadline_s = count(), time.monotonic() + longest_s
        while count() == before and time.monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(0.005)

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
        self._serving.discard(node)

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
        process, offspring = node.child.process, node.children(recursive=True)
        process.terminate()
        deadline_s = time.monotonic() + self.settings.patience
        while node.alive and time.monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        if process.returncode != 0:
            ending = "did not exit" if node.alive else f"exited with status {process.returncode}"
            self.incident("drain", f"{node.name} {ending} after SIGTERM")
        self.kill(node)
        await self.expect_gone(node, offspring)

    async def expect_gone(self, node: Node, offspring: Sequence[psutil.Process]) -> None:
        """Waits for the end of the processes that a server had started before it ended. Any that stays is a leak."""
        deadline_s = time.monotonic() + self.settings.patience
        while (left := list(filter(_runs, offspring))) and time.monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        for process in left:
            self.incident("leak", f"process {process.pid} outlived {node.name}")
            with suppress(psutil.NoSuchProcess):
                process.kill()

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
                while isinstance(node, WorkerNode) and not await self._is_serving(node):
                    if not node.alive:
                        raise ClusterStartError(f"{node.name} did not start:\n{node.log()[-2000:]}")
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            raise ClusterStartError(f"{node.name} did not start in time:\n{node.log()[-2000:]}") from None
        self._serving.add(node)

    async def _is_serving(self, worker: WorkerNode) -> bool:
        async with self.open_channel(worker) as channel:
            stub: Any = health_pb2_grpc.HealthStub(channel)
            try:
                reply = await stub.Check(health_pb2.HealthCheckRequest(), timeout=_CALL_S)
            except grpc.aio.AioRpcError:
                return False
            return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)

    async def status_of(self, coordinator: CoordinatorNode) -> Status | None:
        """None if it cannot be asked now."""
        if self.is_up(coordinator):
            with suppress(KvrelayError, TimeoutError):
                async with AsyncClient(coordinator.address, **self.operator) as sdk:
                    return await sdk.status(timeout=_CALL_S)
        return None

    async def report_of(self, worker: WorkerNode) -> pb.WorkerStatus | None:
        """What it says of itself. None if it cannot be asked now."""
        async with self.open_channel(worker) as channel:
            with suppress(grpc.aio.AioRpcError):
                async for report in WorkerServiceStub(channel).Watch(wpb.WatchRequest(), timeout=_CALL_S):
                    return report.status
        return None

    async def await_lenders(self) -> None:
        """Returns when the first decode worker serves on all its lenders, if any. Raises ClusterStartError.

        A busy worker would put off taking a lender back for a minute, so then it is drained until it has done so.
        """
        worker, deadline_s = self.decode[0], time.monotonic() + self.settings.patience
        whole_looks = 0
        # A worker notices a loss a moment after the blow, so one look is not enough.
        while self.lenders and whole_looks < _SETTLED_LOOKS:
            if not worker.alive or time.monotonic() > deadline_s:
                raise ClusterStartError(f"{worker.name} did not come back on its lenders:\n{worker.log()[-2000:]}")
            await asyncio.sleep(2 * _POLL_S)
            status = await self.report_of(worker) or pb.WorkerStatus()
            states = {lender.state for lender in status.lenders}
            whole_looks = whole_looks + 1 if (status.state, states) == ("ready", {"ready"}) else 0
            async with self.open_channel(worker) as channel:
                with suppress(grpc.aio.AioRpcError):  # it is between two loads
                    if "spare" in states:
                        await OperatorServiceStub(channel).Drain(opb.DrainRequest(), timeout=_CALL_S)
                    elif status.state == "draining":
                        await OperatorServiceStub(channel).Undrain(opb.UndrainRequest(), timeout=_CALL_S)

    def inspect(self) -> None:
        """Records every server's memory, and any that has died unasked."""
        for node in self.nodes:
            self._notice_death(node)
            if node.alive:
                with suppress(psutil.Error):  # it has exited this instant
                    pid = node.child.process.pid
                    if rss_bytes := psutil.Process(pid).memory_info().rss:
                        self._history.add(Memory(self._history.now_s(), node.name, pid, rss_bytes))
                    if node in self.hosts or node in self.lenders:
                        offspring_bytes = sum(child.memory_info().rss for child in node.children(recursive=True))
                        self._history.add(Memory(self._history.now_s(), f"{node.name} children", pid, offspring_bytes))

    def inspect_logs(self) -> None:
        for node in self.nodes:
            if count := node.log().count("Traceback (most recent call last)"):
                self.incident("traceback", f"{count} in {node.log_path.name}")


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
