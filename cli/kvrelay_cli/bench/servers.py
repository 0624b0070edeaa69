"""Starts the servers that a benchmark measures, on loopback, for the length of a `with` block."""

import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay import Client
from kvrelay_cli.bench.target import BenchError, Target
from kvrelay_cli.supervisor import Supervisor
from kvrelay_common.cores import share_cores, usable_cores
from kvrelay_common.network import bind

LAYOUTS = ("kvrelay", "kvrelay-one", "kvrelay-one-0ms", "kvrelay-pinned", "llama-one", "llama-one-b64", "llama-two")
CONTEXT_TOKENS = 8192
_START_S = 600


@dataclass(frozen=True)
class Running:
    client: Client
    address: str
    url: str


@contextmanager
def cluster(model: Path, workers: Mapping[str, Mapping[str, Any]], **coordinator: Any) -> Iterator[Running]:
    """Each worker's name starts with its role. By default it has one thread."""
    common = {"model": model, "threads": 1, "ctx": CONTEXT_TOKENS, "log_level": "warning"}
    named = {name: {"role": name.split("-")[0], **common, **own} for name, own in workers.items()}
    with Supervisor(threading.Event()) as supervisor:
        free = "127.0.0.1:0"
        addresses = supervisor.start(named, {"grpc": free, "http": free, "log_level": "warning", **coordinator})
        assert addresses is not None
        with Client(addresses["grpc"]) as client:
            yield Running(client, addresses["grpc"], f"http://{addresses['http']}")


@contextmanager
def _llama_server(program: Path, model: Path, flags: Sequence[object]) -> Iterator[str]:
    with bind("127.0.0.1:0") as probe:
        port = probe.getsockname()[1]
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", port, "-c", CONTEXT_TOKENS, "-fa", "on", *flags]
    url, deadline_s = f"http://127.0.0.1:{port}", time.monotonic() + _START_S
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                try:
                    direct.open(f"{url}/health", timeout=5).close()
                    break
                except OSError:
                    if server.poll() is not None or time.monotonic() > deadline_s:
                        raise BenchError(f"this did not start: {' '.join(map(str, command))}") from None
                    time.sleep(0.1)
            yield url
        finally:
            server.kill()


def start_layout(stack: ExitStack, layout: str, model: Path, llama_server: Path | None) -> Target:
    """Every layout has all the cores."""
    cores = usable_cores()
    halves = share_cores(cores, 2)
    if layout.startswith("kvrelay-one"):
        worker = {"threads": cores, "stream_interval_ms": 0 if layout.endswith("0ms") else None}
        return Target(layout, [stack.enter_context(cluster(model, {"both": worker})).url])
    if layout.startswith("kvrelay"):
        pinned = layout == "kvrelay-pinned"
        pair = {role: {"threads": n, "pin_role": pinned} for role, n in zip(("prefill", "decode"), halves, strict=True)}
        return Target(layout, [stack.enter_context(cluster(model, pair)).url])
    if llama_server is None:
        raise BenchError(f"the layout {layout} needs --llama-server")
    one = ["-t", cores, "-np", 4, "-kvu"]
    servers: dict[str, list[list[object]]] = {
        "llama-one": [one],
        "llama-one-b64": [[*one, "-b", 64, "-ub", 64]],
        "llama-two": [["-t", threads, "-np", 2] for threads in halves],
    }
    return Target(layout, [stack.enter_context(_llama_server(llama_server, model, flags)) for flags in servers[layout]])
