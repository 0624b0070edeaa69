"""Measures two choices of the scheduler: whom it serves first, and which machine it gives which phase."""

import asyncio
import random
import secrets
import statistics
import time
from collections import Counter

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from kvrelay_cli.bench.loads import closed_loop, warm_up
from kvrelay_cli.bench.samples import summarize
from kvrelay_cli.bench.servers import FREE_PORT, Figures, Running, Setup, cluster, fetch
from kvrelay_cli.bench.target import BenchError, Target, open_session
from kvrelay_cli.bench.workloads import Shape, asks, words
from kvrelay_cli.sharing import share_machine
from kvrelay_common.process import cancel
from kvrelay_coordinator.config import CoordinatorConfig

_CHAT_TOKENS, _CHUNK_TOKENS, _CHATS = 32, 64, 5
_BATCH_PRIORITY = 10
# More than the queue and every slot hold.
_BATCH_REQUESTS = CoordinatorConfig.max_queue + 160
_FILL_S = 120
# A worker that passes this few tokens through the weights at a time decodes as before, and prefills much more slowly.
_SLOWED = {"ubatch_size": 4}


async def _urgent_figures(running: Running, shape: Shape) -> dict[str, float]:
    target, rng = Target("kvrelay", [running.url]), random.Random()
    async with open_session() as session:

        async def chat_s() -> float:
            messages = [{"role": "user", "content": words(rng, _CHAT_TOKENS)}]
            return (await target.ask(session, 2, messages=messages)).first_token_s

        await warm_up(session, target)
        unloaded_s = statistics.median([await chat_s() for _ in range(_CHATS)])
        chunks = await closed_loop(
            session, target, asks(Shape(_CHUNK_TOKENS, (1, 1), requests=3), str(rng.random())), 1
        )
        chunk_s = statistics.median(sample.first_token_s for sample in chunks)
        work = asks(Shape(shape.prompt_tokens, shape.output_tokens, requests=_BATCH_REQUESTS), secrets.token_hex(4))
        batch = [
            asyncio.create_task(target.ask(session, ask.max_tokens, prompt=ask.prompt, priority=_BATCH_PRIORITY))
            for ask in work
        ]
        try:
            # The queue is full once it has refused a request.
            done, _ = await asyncio.wait(batch, timeout=_FILL_S, return_when=asyncio.FIRST_EXCEPTION)
            status = await asyncio.to_thread(running.client.status)
            if not status.queued:
                raise BenchError(f"the queue did not fill: {[task.exception() for task in done][:1]}")
            loaded_s = []
            for _ in range(_CHATS):
                # Each chat meets the batch at another point of a prompt.
                await asyncio.sleep(chunk_s * rng.uniform(4, 8))
                loaded_s.append(await chat_s())
        finally:
            await cancel(*batch)
    return {
        "queued": status.queued,
        "first_token_s": statistics.median(loaded_s),
        "worst_first_token_s": max(loaded_s),
        "unloaded_first_token_s": unloaded_s,
        "chunk_s": chunk_s,
        "ratio_less_a_chunk": (statistics.median(loaded_s) - chunk_s) / unloaded_s,
    }


def urgent(setup: Setup) -> Figures:
    """A short chat's first token behind a full queue of less urgent requests, against an idle cluster."""
    with cluster(setup.model, dict(zip(("prefill", "decode"), share_machine(2, {}), strict=True))) as running:
        while True:
            yield uvloop.run(_urgent_figures(running, setup.shape))
            while running.client.status().running:
                time.sleep(0.1)


def _tokens(running: Running) -> Counter[tuple[str, str]]:
    """The tokens that each worker has evaluated for prompts, and generated."""
    phases = {"kvrelay_worker_evaluated_tokens": "prompt", "kvrelay_worker_generated_tokens": "answer"}
    return Counter(
        {
            (worker, phases[family.name]): int(family.samples[0].value)
            for worker, address in running.metrics.items()
            if address
            for family in text_string_to_metric_families(fetch(f"http://{address}/metrics"))
            if family.name in phases
        }
    )


async def _mixed_figures(running: Running, shape: Shape, seed: str) -> dict[str, float]:
    target = Target("kvrelay", [running.url])
    async with open_session() as session:
        await warm_up(session, target)
        before = _tokens(running)
        summary = summarize(await closed_loop(session, target, asks(shape, seed), shape.clients))
    tokens = _tokens(running) - before
    figures = {name: summary[name] for name in ("tokens_per_s", "first_token_p50_s", "worst_gap_ms")}
    for phase in ("prompt", "answer"):
        slowed_tokens = tokens["both-slowed", phase]
        figures[f"slowed_{phase}_share"] = slowed_tokens / (slowed_tokens + tokens["both-fast", phase])
    return figures


def slowed(setup: Setup) -> Figures:
    """The mixed load on two workers with no roles, one of them slow at prompts, against the same with no handoffs."""
    fast, slow = share_machine(2, {"metrics": FREE_PORT})
    workers = {"both-fast": fast, "both-slowed": slow | _SLOWED}
    with cluster(setup.model, workers) as free, cluster(setup.model, workers, route="local") as local:
        while True:
            seed = secrets.token_hex(4)
            figures, baseline = (uvloop.run(_mixed_figures(each, setup.shape, seed)) for each in (free, local))
            figures["throughput_ratio"] = figures["tokens_per_s"] / baseline["tokens_per_s"]
            yield figures | {f"local_{name}": value for name, value in baseline.items()}
