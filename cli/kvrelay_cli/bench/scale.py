"""Measures a real coordinator against simulated workers, which cost next to nothing and run no model."""

import asyncio
import statistics
import sys
import time
from collections.abc import AsyncIterator, Generator
from typing import Any

import psutil
import uvloop

from kvrelay import AsyncClient
from kvrelay._child import Child, environment
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from kvrelay_cli.simulation import Machine, report_of
from kvrelay_common.limits import HEARTBEAT_S
from kvrelay_common.network import Listener
from kvrelay_coordinator.core.cluster.catalog import Binding
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.placement.policies.auto import Auto
from kvrelay_coordinator.core.placement.queue import Queue
from kvrelay_coordinator.core.placement.tickets import Order, Ticket

_MACHINE = Machine(prefill_tokens_per_s=2000, step_tokens_per_s=50, slots=128, cells=1 << 26)
# Slow enough that no reader falls behind, so every token is a message of its own: the coordinator's worst case.
_TOKENS_PER_S = 2500


class _SimulatedWorker(WorkerServiceServicer):
    token_s = 0.0

    async def Watch(self, request: wpb.WatchRequest, context: Any) -> AsyncIterator[wpb.WatchResponse]:
        while True:
            yield report_of(_MACHINE, "simulated", "both")
            await asyncio.sleep(HEARTBEAT_S)

    async def Prepare(self, request: wpb.PrepareRequest, context: Any) -> wpb.PrepareResponse:
        return wpb.PrepareResponse(tokens=request.prompt.tokens.ids)

    async def Decode(self, commands: Any, context: Any) -> AsyncIterator[wpb.DecodeResponse]:
        opening = (await anext(aiter(commands))).open
        yield wpb.DecodeResponse(grant=wpb.Grant(lease=b"lease"))
        token = wpb.DecodeResponse(tokens=wpb.Tokens(tokens=[wpb.Token(id=1, piece=b" word")]))
        for _ in range(opening.max_tokens):
            await asyncio.sleep(self.token_s)
            yield token


async def _relay(streams: int, prompt_tokens: int, max_tokens: int) -> tuple[float, float]:
    """The coordinator's CPU seconds, and the MiB by which its memory grew."""
    worker = _SimulatedWorker()  # type: ignore[abstract]
    worker.token_s = streams / _TOKENS_PER_S
    listeners = [Listener("127.0.0.1:0", []) for _ in range(streams // _MACHINE.slots)]
    for listener in listeners:
        add_WorkerServiceServicer_to_server(worker, listener.server)
        await listener.server.start()
    workers = ",".join(listener.address for listener in listeners)
    flags = [
        "--grpc=127.0.0.1:0",
        f"--workers={workers}",
        "--log-level=warning",
        "--worker-timeout=60",
        "--route=local",
    ]
    child = Child([sys.executable, "-P", "-m", "kvrelay_cli", "coordinator", "--supervised", *flags], env=environment())
    try:
        addresses = await asyncio.to_thread(child.addresses)
        assert addresses is not None
        process = psutil.Process(child.process.pid)
        async with AsyncClient(addresses["grpc"]) as client:
            await client.generate([0], max_tokens=1)
            before_s, before_bytes, tasks = sum(process.cpu_times()[:2]), process.memory_info().rss, []
            for index in range(streams):
                tasks.append(asyncio.create_task(client.generate([index] * prompt_tokens, max_tokens=max_tokens)))
                await asyncio.sleep(0.002)
            await asyncio.gather(*tasks)
            return sum(process.cpu_times()[:2]) - before_s, (process.memory_info().rss - before_bytes) / 2**20
    finally:
        await asyncio.to_thread(child.stop)
        await asyncio.gather(*(listener.server.stop(None) for listener in listeners))


def _plan_ms(workers: int) -> float:
    """The median, as the fleet fills to two requests for each worker."""
    directory = Directory([f"worker-{index}" for index in range(workers)])
    for index, view in enumerate(directory.views):
        view.update(report_of(_MACHINE, view.address, "decode" if index % 2 else "prefill"))
    queue, view, times_s = Queue(directory, Auto(0.25), 30), directory.views[0], []
    binding = Binding(view.model, view.weights, _MACHINE.cells, 1)
    for number in range(2 * workers):
        ticket = Ticket(Order(number, 0), Demand(binding, PromptKeys([number] * 2048, ""), 128))
        started_s = time.perf_counter()
        queue.add(ticket, 0)
        queue.dispatch(0)
        times_s.append(time.perf_counter() - started_s)
    return 1000 * statistics.median(times_s)


def scale(_: object) -> Generator[dict[str, float], None, None]:
    while True:
        figures = {"plan_1000_workers_ms": _plan_ms(1000)}
        figures["tokens_per_cpu_s"] = 256 * 100 / uvloop.run(_relay(256, 768, 100))[0]
        for name, streams, prompt_tokens in (
            ("base", 256, 2000),
            ("streams_x10", 2560, 2000),
            ("prompt_x10", 256, 20000),
        ):
            figures[f"{name}_cpu_s"], figures[f"{name}_growth_mib"] = uvloop.run(_relay(streams, prompt_tokens, 8))
        yield figures
