"""Measures a real coordinator against simulated workers, which cost next to nothing and run no model."""

import asyncio
import statistics
import sys
import time
from collections.abc import AsyncIterator, Generator
from typing import Any, NamedTuple

import psutil
import uvloop

from kvrelay._child import Child, environment
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from kvrelay_cli.bench.target import Target, open_session
from kvrelay_common.limits import HEARTBEAT_S
from kvrelay_common.network import Listener
from kvrelay_common.pace import Line, Pace
from kvrelay_coordinator.core.cluster.catalog import Binding
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.placement.policies.auto import Auto
from kvrelay_coordinator.core.placement.queue import Queue
from kvrelay_coordinator.core.placement.tickets import Order, Ticket

_SLOTS, _CELLS = 64, 1 << 26
_PACE = Pace(Line(0.0005), Line(0.0005), step_s=0.02, stream_s=0.0002)
# Over all workers. It is slow enough that no reader falls behind, so every token is an event of its own to its client:
# the coordinator's worst case.
_TOKENS_PER_S = 5000
_WORD = wpb.Token(id=1, piece=b" word")


class _Cost(NamedTuple):
    """What a load has cost the coordinator."""

    cpu_s: float
    growth_mib: float
    # The events with text that its clients got.
    n_events: int


def _report(name: str, role: str) -> wpb.WatchResponse:
    status = pb.WorkerStatus(id=name, role=role, state="ready", model="simulated", slots=_SLOTS, cells=_CELLS)
    status.fingerprint["weights"] = "simulated"
    return wpb.WatchResponse(
        status=status, context_tokens=_CELLS, n_vocab=1 << 20, pace=_PACE.to_proto(), features=[wpb.FEATURE_FEED]
    )


class _SimulatedWorker(WorkerServiceServicer):
    """Gives each of its streams a token in every step, on one feed."""

    def __init__(self, name: str, step_s: float) -> None:
        self._name, self._step_s = name, step_s
        self.has_feed = asyncio.Event()
        # By stream, the tokens that are still to come.
        self._streams: dict[int, int] = {}
        self._next = wpb.FeedResponse()

    async def Watch(self, request: wpb.WatchRequest, context: Any) -> AsyncIterator[wpb.WatchResponse]:
        while True:
            yield _report(self._name, "both")
            await asyncio.sleep(HEARTBEAT_S)

    async def Prepare(self, request: wpb.PrepareRequest, context: Any) -> wpb.PrepareResponse:
        return wpb.PrepareResponse(tokens=request.prompt.tokens.ids)

    async def Feed(self, request: wpb.FeedRequest, context: Any) -> AsyncIterator[wpb.FeedResponse]:
        yield wpb.FeedResponse()
        while True:
            await asyncio.sleep(self._step_s)
            self.has_feed.set()
            if self._streams:
                step, self._next = self._next, wpb.FeedResponse()
                step.streams.extend(self._streams)
                step.tokens.extend([_WORD] * len(self._streams))
                self._streams = {stream: left - 1 for stream, left in self._streams.items() if left > 1}
                yield step

    async def Decode(self, commands: Any, context: Any) -> None:  # type: ignore[override]
        async for command in commands:
            self._next.events.add(stream=command.open.stream, event=wpb.DecodeResponse(grant=wpb.Grant(lease=b"lease")))
            self._streams[command.open.stream] = command.open.max_tokens


async def _load(
    process: psutil.Process, address: str, *, streams: int, prompt_tokens: int, max_tokens: int, rounds: int
) -> _Cost:
    target = Target("the coordinator", [f"http://{address}"])
    async with open_session() as session:

        async def client(index: int) -> int:
            await asyncio.sleep(0.002 * index)
            prompt = [index] * prompt_tokens
            return sum([len((await target.ask(session, max_tokens, prompt=prompt)).arrivals_s) for _ in range(rounds)])

        await target.ask(session, 1, prompt=[0])
        before_s, before_bytes = sum(process.cpu_times()[:2]), process.memory_info().rss
        n_events = sum(await asyncio.gather(*map(client, range(streams))))
    return _Cost(sum(process.cpu_times()[:2]) - before_s, (process.memory_info().rss - before_bytes) / 2**20, n_events)


async def _relay(*, streams: int, prompt_tokens: int, max_tokens: int, rounds: int = 1) -> _Cost:
    """Starts a coordinator and as many workers as the streams fill, and sends it the load over HTTP."""
    n_workers = streams // _SLOTS
    workers = [_SimulatedWorker(f"worker-{n}", streams / _TOKENS_PER_S) for n in range(n_workers)]  # type: ignore[abstract]
    listeners = [Listener("127.0.0.1:0", []) for _ in workers]
    for worker, listener in zip(workers, listeners, strict=True):
        add_WorkerServiceServicer_to_server(worker, listener.server)
        await listener.server.start()
    flags = [
        "--grpc=127.0.0.1:0",
        "--http=127.0.0.1:0",
        f"--workers={','.join(listener.address for listener in listeners)}",
        "--log-level=warning",
        "--worker-timeout=60",
        "--route=local",
    ]
    child = Child([sys.executable, "-P", "-m", "kvrelay_cli", "coordinator", "--supervised", *flags], env=environment())
    try:
        addresses = await asyncio.to_thread(child.addresses)
        assert addresses is not None
        await asyncio.gather(*(worker.has_feed.wait() for worker in workers))
        return await _load(
            psutil.Process(child.process.pid),
            addresses["http"],
            streams=streams,
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens,
            rounds=rounds,
        )
    finally:
        await asyncio.to_thread(child.stop)
        await asyncio.gather(*(listener.server.stop(None) for listener in listeners))


def _plan_ms(workers: int) -> float:
    """The median, as the fleet fills to two requests for each worker."""
    directory = Directory([f"worker-{index}" for index in range(workers)])
    for index, view in enumerate(directory.views):
        view.update(_report(view.address, "decode" if index % 2 else "prefill"))
    queue, view, times_s = Queue(directory, Auto(0.25), 30), directory.views[0], []
    binding = Binding(view.model, view.weights, _CELLS, 1)
    for number in range(2 * workers):
        ticket = Ticket(Order(number, 0), Demand(binding, PromptKeys([number] * 2048, ""), 128))
        started_s = time.perf_counter()
        queue.add(ticket, 0)
        queue.dispatch(0)
        times_s.append(time.perf_counter() - started_s)
    return 1000 * statistics.median(times_s)


def scale(_: object) -> Generator[dict[str, float], None, None]:
    """What tokens, requests and planning cost a coordinator, and how that grows with ten times as much."""
    while True:
        figures = {"plan_1000_workers_ms": _plan_ms(1000)}
        # As many tokens on one worker as on ten. Tokens that shared an event count as one.
        for name, streams, rounds in (("tokens_per_cpu_s", 64, 10), ("x10_tokens_per_cpu_s", 640, 1)):
            cost = uvloop.run(_relay(streams=streams, prompt_tokens=64, max_tokens=128, rounds=rounds))
            figures[name] = cost.n_events / cost.cpu_s
        for name, streams, prompt_tokens in (
            ("base", 256, 2000),
            ("streams_x10", 2560, 2000),
            ("prompt_x10", 256, 20000),
        ):
            cost = uvloop.run(_relay(streams=streams, prompt_tokens=prompt_tokens, max_tokens=8))
            figures[f"{name}_cpu_s"], figures[f"{name}_growth_mib"] = cost.cpu_s, cost.growth_mib
        yield figures
