"""Starts the servers that a benchmark measures, on loopback, for the length of a `with` block."""

import math
import subprocess
import threading
import time
import urllib.request
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from kvrelay import Client
from kvrelay._credentials import Credentials
from kvrelay_cli.bench.target import BenchError, Target
from kvrelay_cli.bench.workloads import Shape
from kvrelay_cli.sharing import share_gpus, share_machine
from kvrelay_cli.supervisor import Supervisor
from kvrelay_common.network import bind

LAYOUTS = (
    "kvrelay",
    "kvrelay-one",
    "kvrelay-one-0ms",
    "kvrelay-pinned",
    "llama-one",
    "llama-one-b64",
    "llama-two",
    "llama-two-sticky",
)
CONTEXT_TOKENS = 8192
FREE_PORT = "127.0.0.1:0"
_START_S = 600
_DEFAULT_SLOTS = 8

# What a probe yields: one set of figures for each repeat.
Figures = Generator[dict[str, float], None, None]


@dataclass(frozen=True)
class Setup:
    """What a workload is measured on."""

    model: Path
    llama_server: Path | None = None
    shape: Shape = field(default_factory=Shape)
    state_mib: int = 512
    # Keeps the state of the `state` workload's long prompt between runs.
    cache_dir: Path | None = None
    # Added each way between a worker and its lenders.
    delay_s: float = 0.0


@dataclass(frozen=True)
class Running:
    """A cluster that a benchmark has started. Its processes and /metrics addresses go by the servers' names."""

    client: Client
    address: str
    url: str
    processes: Mapping[str, psutil.Process]
    metrics: Mapping[str, str | None]
    credentials: Credentials


def cpu_s(process: psutil.Process) -> float:
    """The CPU time that a process and its helpers have used, in all their threads and in the kernel."""
    total_s = 0.0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            times = each.cpu_times()
            total_s += times.user + times.system + times.children_user + times.children_system
    return total_s


@contextmanager
def cluster(model: Path, workers: Mapping[str, Mapping[str, Any]], **coordinator: Any) -> Iterator[Running]:
    """Runs a coordinator and workers. A worker's name starts with its role, and by default it has one thread."""
    common = {"model": model, "threads": 1, "ctx": CONTEXT_TOKENS, "log_level": "warning"}
    named = {
        name: {"role": name.split("-")[0], **common, **gpus, **own}
        for (name, own), gpus in zip(workers.items(), share_gpus(len(workers), {}), strict=True)
    }
    with Supervisor(threading.Event()) as supervisor:
        front = {"grpc": FREE_PORT, "http": FREE_PORT, "log_level": "warning", **coordinator}
        addresses = supervisor.start(named, front)
        assert addresses is not None
        tls_dir = coordinator.get("tls_dir")
        with Client(addresses["grpc"], tls_dir=tls_dir) as client:
            yield Running(
                client=client,
                address=addresses["grpc"],
                url=f"{'https' if tls_dir else 'http'}://{addresses['http']}",
                credentials=Credentials(tls_dir=tls_dir),
                processes={server.name: psutil.Process(server.child.process.pid) for server in supervisor.servers},
                metrics={server.name: server.options.get("metrics") for server in supervisor.servers},
            )


@contextmanager
def llama_server(program: Path, model: Path, flags: Sequence[object]) -> Iterator[tuple[str, psutil.Process]]:
    """Runs the peer, and yields its URL and its process once it is ready."""
    with bind(FREE_PORT) as probe:
        port = probe.getsockname()[1]
    command = list(map(str, [program, "-m", model, "--host", "127.0.0.1", "--port", port, "-fa", "on", *flags]))
    url, deadline_s = f"http://127.0.0.1:{port}", time.monotonic() + _START_S
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                try:
                    fetch(f"{url}/health")
                    break
                except OSError:
                    if server.poll() is not None or time.monotonic() > deadline_s:
                        raise BenchError(f"this did not start: {' '.join(command)}") from None
                    time.sleep(0.1)
            yield url, psutil.Process(server.pid)
        finally:
            server.kill()


def fetch(url: str) -> str:
    """Gets a page of a server on this machine, past any proxy. Raises OSError."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5) as response:
        return str(response.read().decode())


def start_layout(stack: ExitStack, layout: str, setup: Setup, streams: int, longest_tokens: int) -> Target:
    """Starts a layout on the whole machine, with room for this many requests of that length at a time."""
    shares = share_machine(1 if "-one" in layout else 2, {})
    slots = math.ceil(streams / len(shares))
    if layout.startswith("kvrelay"):
        # Any one worker may come to hold every stream.
        flags: dict[str, Any] = {"ctx": max(CONTEXT_TOKENS, streams * longest_tokens)}
        flags["slots"] = min(streams, 255) if streams > _DEFAULT_SLOTS else None
        flags["pin_role"] = layout.endswith("pinned")
        flags["stream_interval_ms"] = 0 if layout.endswith("0ms") else None
        roles = ["both"] if len(shares) == 1 else ["prefill", "decode"]
        workers = {role: share | flags for role, share in zip(roles, shares, strict=True)}
        return Target(layout, [stack.enter_context(cluster(setup.model, workers)).url])
    if setup.llama_server is None:
        raise BenchError(f"the layout {layout} needs --llama-server")
    urls = []
    for share in shares:
        line: list[object] = ["-t", share["threads"], "-np", slots, "-c", max(CONTEXT_TOKENS, slots * longest_tokens)]
        line += ["-dev", ",".join(share["device"])] if "device" in share else []
        line += ["-kvu"] if len(shares) == 1 else []
        line += ["-b", 64, "-ub", 64] if layout.endswith("b64") else []
        urls.append(stack.enter_context(llama_server(setup.llama_server, setup.model, line))[0])
    return Target(layout, urls, sticky=layout.endswith("sticky"))
