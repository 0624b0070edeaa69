"""Real workers and coordinators on loopback, each of which can be killed, frozen and started again.

It signals only the processes that it started.
"""

import json
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from kvrelay import Client, CredentialOptions, Status, UnavailableError
from kvrelay._child import Child, environment, flags
from kvrelay.errors import ClusterStartError
from kvrelay_chaos.switchboard import Switchboard

T = TypeVar("T")

_START_S = 60.0
_QUIET = {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0", "OPENBLAS_NUM_THREADS": "1"}


def wait_until(check: Callable[[], T | None], what: str, timeout_s: float = 30.0) -> T:
    """Calls `check` until its result is true, and returns that. Raises TimeoutError."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := check()):
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"waited {timeout_s:g} s for {what}")
        time.sleep(0.01)
    return result


def leaks(status: Status) -> list[str]:
    """What is still held. With no request under way, that should be nothing."""
    held = {"queued choices": status.queued, "running choices": status.running}
    for worker in status.workers:
        held |= {
            f"slots on {worker.id}": worker.slots_busy,
            f"cells on {worker.id}": worker.cells_used,
            f"calls on {worker.id}": worker.open_calls,
        }
    return [f"{count} {what}" for what, count in held.items() if count]


class Node:
    """One server. It keeps its ports over restarts."""

    _address_flag: str
    _announced_flags: tuple[str, ...] = ()

    def __init__(self, name: str, folder: Path, options: dict[str, Any]) -> None:
        self.name, self.options = name, options
        self.log_path = folder / f"{name}.log"
        self.start()

    def _command(self) -> list[str]:
        raise NotImplementedError

    def start(self) -> None:
        """Starts the process and returns at once. Reading `address` waits until the server listens."""
        with self.log_path.open("ab") as log:
            self.child = Child([sys.executable, "-P", "-m", *self._command()], log, _QUIET | environment())
        self._announced = False

    @property
    def address(self) -> str:
        if not self._announced:
            if (addresses := self.child.addresses(_START_S)) is None:
                raise ClusterStartError(f"{self.name} did not start:\n{self.log()[-2000:]}")
            self.options |= addresses
            self._announced_flags = tuple(addresses)
            self._announced = True
        return str(self.options[self._address_flag])

    def forget_ports(self) -> None:
        """Has the next start take free ports, since over a long run an outgoing connection would take an old one."""
        for flag in self._announced_flags:
            self.options[flag] = "127.0.0.1:0"

    @property
    def alive(self) -> bool:
        return self.child.process.poll() is None

    def children(self, *, recursive: bool = False) -> list[psutil.Process]:
        """The processes that it has started."""
        with suppress(psutil.Error):
            if self.alive:
                return psutil.Process(self.child.process.pid).children(recursive)
        return []

    @property
    def log_bytes(self) -> int:
        return self.log_path.stat().st_size

    def log(self, after_bytes: int = 0) -> str:
        with self.log_path.open("rb") as file:
            file.seek(after_bytes)
            return file.read().decode(errors="replace")

    def freeze(self) -> None:
        self.child.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.child.process.send_signal(signal.SIGCONT)

    def drain(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self.child.process.terminate()
        self.child.process.wait(_START_S)
        return self.child.stop()

    def kill(self) -> None:
        self.child.process.kill()
        self.child.stop()

    def restart(self) -> None:
        self.kill()
        self.start()


class WorkerNode(Node):
    """A worker whose engine and frames obey `faults`."""

    _address_flag = "listen"

    def __init__(self, name: str, folder: Path, options: dict[str, Any]) -> None:
        self.faults = Switchboard(folder / name)
        super().__init__(name, folder, {"id": name, "listen": "127.0.0.1:0", **options})

    def _command(self) -> list[str]:
        return ["kvrelay_chaos.faulty_worker", str(self.faults.folder), json.dumps(self.options, default=str)]


class CoordinatorNode(Node):
    """A coordinator, with a client for it."""

    _address_flag = "grpc"
    _client: Client | None = None

    def _command(self) -> list[str]:
        return ["kvrelay_cli", "coordinator", "--supervised", *flags(self.options)]

    @property
    def client(self) -> Client:
        """A client with the coordinator's own credentials."""
        own = {name: self.options[name] for name in CredentialOptions.__annotations__ if name in self.options}
        self._client = self._client or Client(self.address, **own)
        return self._client

    def close_client(self) -> None:
        if self._client:
            self._client.close()

    def wait_for(self, check: Callable[[Status], object], what: str, timeout_s: float = 30.0) -> Status:
        def look() -> Status | None:
            try:
                status = self.client.status(timeout=timeout_s)
            except UnavailableError:
                return None
            return status if check(status) else None

        return wait_until(look, what, timeout_s)

    def wait_ready(self, timeout_s: float = _START_S) -> Status:
        return self.wait_for(lambda status: {w.healthy for w in status.workers} == {True}, "every worker", timeout_s)

    def wait_idle(self, timeout_s: float = 30.0) -> Status:
        try:
            return self.wait_for(lambda status: not leaks(status), "an idle cluster", timeout_s)
        except TimeoutError:
            raise TimeoutError(f"still held: {', '.join(leaks(self.client.status()))}") from None


class Rig:
    """Starts servers, whose logs and switchboards go in `folder`. Leaving the block kills every process."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.workers: list[WorkerNode] = []
        self.coordinators: list[CoordinatorNode] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for coordinator in self.coordinators:
            coordinator.close_client()
        for node in (*self.coordinators, *self.workers):
            node.kill()

    def worker(self, model: str | Path, role: str, **config: Any) -> WorkerNode:
        """Starts a worker, named as decode-0. `config` has WorkerConfig's fields, and flags for TLS, etcd and logs."""
        name = f"{role}-{sum(worker.options['role'] == role for worker in self.workers)}"
        self.workers.append(WorkerNode(name, self.folder, {"model": str(model), "role": role, **config}))
        return self.workers[-1]

    def coordinator(self, workers: Sequence[WorkerNode | str] | None = None, **options: Any) -> CoordinatorNode:
        """Starts a coordinator, by default with all the workers so far. `options` are its flags."""
        nodes = self.workers if workers is None else workers
        addresses = [node if isinstance(node, str) else node.address for node in nodes]
        options = {"grpc": "127.0.0.1:0", "workers": addresses, **options}
        self.coordinators.append(CoordinatorNode(f"coordinator-{len(self.coordinators)}", self.folder, options))
        return self.coordinators[-1]
