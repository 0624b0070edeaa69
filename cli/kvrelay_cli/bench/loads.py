"""Drives servers with a workload. They take turns, so that a machine's drift falls on all of them alike."""

import asyncio
import random
import secrets
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import aiohttp

from kvrelay_cli.bench import samples as figures
from kvrelay_cli.bench.samples import Sample
from kvrelay_cli.bench.target import Target
from kvrelay_cli.bench.workloads import Ask, Shape, asks, pauses_s, words

LOADS = ("mixed", "single", "chat", "poisson")
_CHAT_TURN_TOKENS = 48
# Arrival rates are searched between these multiples of one request per unloaded prefill.
_LOWEST_RATE, _HIGHEST_RATE, _SEARCH_STEPS = 1 / 32, 2.0, 4


@dataclass(frozen=True)
class LoadOptions:
    shape: Shape
    repeats: int
    rates: tuple[float, ...] = ()
    # An unloaded one-core prefill of one prompt. None: the slowest server's unloaded first token.
    prefill_s: float | None = None
    api_key: str | None = None


async def _closed_loop(session: aiohttp.ClientSession, target: Target, work: list[Ask], clients: int) -> list[Sample]:
    async def client(mine: list[Ask]) -> list[Sample]:
        return [await target.ask(session, ask.max_tokens, prompt=ask.prompt) for ask in mine]

    done = await asyncio.gather(*(client(work[index::clients]) for index in range(clients)))
    return [sample for part in done for sample in part]


async def _chats(session: aiohttp.ClientSession, target: Target, shape: Shape, seed: str) -> list[Sample]:
    system = {"role": "system", "content": words(random.Random(seed), shape.prompt_tokens)}

    async def client(index: int) -> list[Sample]:
        rng, messages, seen = random.Random(f"{seed}-{index}"), [system], []
        for _ in range(index, shape.requests, shape.clients):
            messages = [*messages, {"role": "user", "content": words(rng, _CHAT_TURN_TOKENS)}]
            seen.append(await target.ask(session, rng.randint(*shape.output_tokens), messages=messages))
            messages = [*messages, {"role": "assistant", "content": seen[-1].text}]
        return seen

    return [sample for part in await asyncio.gather(*map(client, range(shape.clients))) for sample in part]


async def _arrivals(
    session: aiohttp.ClientSession, target: Target, work: list[Ask], pauses: list[float]
) -> list[Sample]:
    tasks: list[asyncio.Task[Sample]] = []
    for ask, pause_s in zip(work, pauses, strict=True):
        # Once the server is idle, the rest of a pause changes nothing but the length of the run.
        if running := [task for task in tasks if not task.done()]:
            await asyncio.wait(running, timeout=pause_s)
        tasks.append(asyncio.create_task(target.ask(session, ask.max_tokens, prompt=ask.prompt)))
    return await asyncio.gather(*tasks)


class _Run:
    def __init__(self, session: aiohttp.ClientSession, options: LoadOptions) -> None:
        self._session, self._options = session, options
        # A server may still have the prompts of an earlier run in its cache.
        self._nonce = secrets.token_hex(4)

    async def unloaded_first_token_s(self, target: Target) -> float:
        work = asks(replace(self._options.shape, requests=3, output_tokens=(1, 1)), f"{self._nonce}-unloaded")
        return statistics.median(s.first_token_s for s in await _closed_loop(self._session, target, work, 1))

    async def once(self, load: str, target: Target, repeat: int) -> dict[str, float]:
        shape, seed = self._options.shape, f"{self._nonce}-{load}-{repeat}"
        if load == "chat":
            return figures.summarize(await _chats(self._session, target, shape, seed))
        if load == "single":
            shape = replace(shape, clients=1, requests=2)
        return figures.summarize(await _closed_loop(self._session, target, asks(shape, seed), shape.clients))

    async def sweep(self, target: Target, repeat: int, prefill_s: float) -> list[dict[str, float]]:
        """The given rates, or else a bisection for the highest good one."""
        options, points = self._options, list[dict[str, float]]()
        low, high = _LOWEST_RATE / prefill_s, _HIGHEST_RATE / prefill_s
        for step in range(len(options.rates) or _SEARCH_STEPS):
            rate = options.rates[step] if options.rates else (low * high) ** 0.5
            work = asks(options.shape, f"{self._nonce}-poisson-{repeat}-{step}")
            seen = await _arrivals(self._session, target, work, pauses_s(len(work), rate, f"arrivals-{repeat}"))
            good = figures.good_share(seen, figures.FIRST_TOKEN_FACTOR * prefill_s)
            low, high = (rate, high) if good >= figures.GOOD_SHARE else (low, rate)
            # Idle time was skipped, so the run's throughput means nothing.
            summary = {name: value for name, value in figures.summarize(seen).items() if name != "tokens_per_s"}
            points.append({"rate_per_s": rate, "good_share": good, **summary})
        return points


def _goodput(points: list[dict[str, float]]) -> dict[str, float]:
    """The figures at the highest good rate; with none, a goodput of 0 and the figures at the lowest rate tried."""
    good = [point for point in points if point["good_share"] >= figures.GOOD_SHARE]
    best = max(good, key=lambda p: p["rate_per_s"]) if good else min(points, key=lambda p: p["rate_per_s"])
    return {"goodput_per_s": best["rate_per_s"] if good else 0.0, **best}


async def run_load(load: str, targets: Sequence[Target], options: LoadOptions) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {options.api_key}"} if options.api_key else {}
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=10)
    # Some servers close an idle connection just as it is used again.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector) as session:
        run, result = _Run(session, options), dict[str, Any]()
        for target in targets:  # the first requests page in the weights
            await _closed_loop(session, target, asks(Shape(128, (8, 8), requests=4), secrets.token_hex(4)), 4)
        prefill_s = options.prefill_s or 0.0
        if load == "poisson":
            prefill_s = prefill_s or max([await run.unloaded_first_token_s(target) for target in targets])
            result |= {"first_token_limit_s": figures.FIRST_TOKEN_FACTOR * prefill_s, "sweeps": {}}
        runs: dict[str, list[dict[str, float]]] = {target.name: [] for target in targets}
        for repeat in range(options.repeats):
            for target in targets:
                print(f"{load}: {target.name}, run {repeat + 1} of {options.repeats}", file=sys.stderr)
                if load == "poisson":
                    points = await run.sweep(target, repeat, prefill_s)
                    result["sweeps"].setdefault(target.name, []).append(points)
                    runs[target.name].append(_goodput(points))
                else:
                    runs[target.name].append(await run.once(load, target, repeat))
    return {"medians": {name: figures.medians(each) for name, each in runs.items()}, "runs": runs, **result}
