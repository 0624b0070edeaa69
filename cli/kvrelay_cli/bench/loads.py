"""Drives servers with a workload. They take turns, so that a machine's drift falls on all of them alike."""

import asyncio
import itertools
import math
import random
import secrets
import statistics
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import aiohttp

from kvrelay_cli.bench import samples as figures
from kvrelay_cli.bench.replay import replay
from kvrelay_cli.bench.samples import Sample
from kvrelay_cli.bench.target import Target, open_session
from kvrelay_cli.bench.traces import Recorded, Scaling, at_rate
from kvrelay_cli.bench.workloads import Ask, Shape, asks, pauses_s, words

LOADS = ("mixed", "single", "chat", "poisson", "trace", "goodput")
TRACE_LOADS, SWEPT_LOADS = ("trace", "goodput"), ("poisson", "goodput")
_CHAT_TURN_TOKENS = 48
# Arrival rates are searched between these multiples of one request per unloaded prefill.
_LOWEST_RATE, _HIGHEST_RATE, _SEARCH_STEPS = 1 / 32, 2.0, 4


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The requests of the loads, and how they are sent."""

    shape: Shape
    repeats: int
    rates: tuple[float, ...] = ()
    # An unloaded one-core prefill of a prompt of the mean length. None: the slowest server's unloaded first token.
    prefill_s: float | None = None
    api_key: str | None = None
    trace: Sequence[Recorded] = ()
    scaling: Scaling = Scaling(1.0, 512)  # noqa: RUF009  # it is frozen
    speedup: float = 1.0
    max_idle_s: float = 0.0

    def mean_prompt_tokens(self, load: str) -> int:
        if load not in TRACE_LOADS:
            return self.shape.prompt_tokens
        return round(statistics.fmean(self.scaling.tokens(each.prompt_tokens) for each in self.trace))

    def longest_tokens(self, load: str) -> int:
        """The context that a request of the load may need, with some to spare for a template and split words."""
        shape, tokens = self.shape, self.scaling.tokens
        if load in TRACE_LOADS:
            longest = max(tokens(each.prompt_tokens) + tokens(each.output_tokens) for each in self.trace)
        elif load == "chat":
            turns = math.ceil(shape.requests / shape.clients)
            longest = shape.prompt_tokens + turns * (_CHAT_TURN_TOKENS + shape.output_tokens[1])
        else:
            longest = shape.prompt_tokens + shape.output_tokens[1]
        return round(1.1 * longest) + 256


async def closed_loop(session: aiohttp.ClientSession, target: Target, work: list[Ask], clients: int) -> list[Sample]:
    """Each client sends its next request when its last has been answered."""

    async def client(mine: list[Ask]) -> list[Sample]:
        return [await target.ask(session, ask.max_tokens, prompt=ask.prompt) for ask in mine]

    done = await asyncio.gather(*(client(work[index::clients]) for index in range(clients)))
    return [sample for part in done for sample in part]


async def warm_up(session: aiohttp.ClientSession, target: Target) -> None:
    """The first requests page in the weights."""
    await closed_loop(session, target, asks(Shape(128, (8, 8), requests=4), secrets.token_hex(4)), 4)


async def _chats(session: aiohttp.ClientSession, target: Target, shape: Shape, seed: str) -> list[Sample]:
    system = {"role": "system", "content": words(random.Random(seed), shape.prompt_tokens)}

    async def client(index: int) -> list[Sample]:
        rng, messages, seen = random.Random(f"{seed}-{index}"), [system], []
        for _ in range(index, shape.requests, shape.clients):
            messages = [*messages, {"role": "user", "content": words(rng, _CHAT_TURN_TOKENS)}]
            seen.append(await target.ask(session, rng.randint(*shape.output_tokens), (seed, index), messages=messages))
            messages = [*messages, {"role": "assistant", "content": seen[-1].text}]
        return seen

    return [sample for part in await asyncio.gather(*map(client, range(shape.clients))) for sample in part]


def _conversation(request: Recorded, seed: str) -> Hashable | None:
    """What a sticky balancer goes by. With no session it is the second block, as the first is often common to all."""
    if request.session is not None:
        return seed, request.session
    return (seed, *request.blocks[:2]) if request.blocks else None


class _Run:
    """The runs of one load, with prompts that no server has seen before."""

    def __init__(self, session: aiohttp.ClientSession, load: str, options: LoadOptions) -> None:
        self._session, self._load, self._options = session, load, options
        self._nonce = secrets.token_hex(4)

    async def unloaded_first_token_s(self, target: Target) -> float:
        shape = Shape(self._options.mean_prompt_tokens(self._load), (1, 1), requests=3)
        seen = await closed_loop(self._session, target, asks(shape, f"{self._nonce}-unloaded"), 1)
        return statistics.median(sample.first_token_s for sample in seen)

    async def _replay(self, target: Target, trace: Sequence[Recorded], seed: str, **how: Any) -> dict[int, Sample]:
        scaling = self._options.scaling if self._load in TRACE_LOADS else Scaling(1.0, 1)

        async def send(index: int) -> Sample:
            ask = scaling.ask(trace[index], seed, index)
            return await target.ask(self._session, ask.max_tokens, _conversation(trace[index], seed), prompt=ask.prompt)

        return await replay(trace, send, **how)

    async def once(self, target: Target, repeat: int) -> dict[str, float]:
        options, seed = self._options, f"{self._nonce}-{repeat}"
        shape = replace(options.shape, clients=1, requests=2) if self._load == "single" else options.shape
        if self._load == "chat":
            return figures.summarize(await _chats(self._session, target, shape, seed))
        if self._load == "trace":
            pace = {"speedup": options.speedup, "max_idle_s": options.max_idle_s}
            return figures.summarize(list((await self._replay(target, options.trace, seed, **pace)).values()))
        return figures.summarize(await closed_loop(self._session, target, asks(shape, seed), shape.clients))

    def _arrivals(self, rate: float, repeat: int) -> list[Recorded]:
        if self._load == "goodput":
            return at_rate(self._options.trace, rate)
        shape, rng = self._options.shape, random.Random(repeat)
        return [
            Recorded(prompt_tokens=shape.prompt_tokens, output_tokens=rng.randint(*shape.output_tokens), at_s=at_s)
            for at_s in itertools.accumulate(pauses_s(shape.requests, rate, f"arrivals-{repeat}"))
        ]

    async def _point(self, target: Target, rate: float, repeat: int, prefill_s: float) -> dict[str, float]:
        """The figures at one rate. A search leaves a rate as soon as too many requests have missed their limits."""
        options, trace = self._options, self._arrivals(rate, repeat)
        mean_tokens = statistics.fmean(each.prompt_tokens for each in trace)

        def misses(seen: dict[int, Sample]) -> int:
            limit_s = figures.FIRST_TOKEN_FACTOR * prefill_s
            return sum(
                not sample.is_good(limit_s * max(trace[index].prompt_tokens / max(mean_tokens, 1), 1))
                for index, sample in seen.items()
            )

        def is_lost(seen: dict[int, Sample]) -> bool:
            return not options.rates and (len(trace) - misses(seen)) / len(trace) < figures.GOOD_SHARE

        seen = await self._replay(target, trace, f"{self._nonce}-{repeat}-{rate}", give_up=is_lost)
        # Idle time was skipped, so the run's throughput means nothing.
        summary = {name: value for name, value in figures.summarize([*seen.values()]).items() if name != "tokens_per_s"}
        return {"rate_per_s": rate, "good_share": (len(seen) - misses(seen)) / len(seen), **summary}

    async def sweep(self, target: Target, repeat: int, prefill_s: float) -> list[dict[str, float]]:
        """The figures at the given rates, or else along a bisection for the highest good one."""
        if self._options.rates:
            return [await self._point(target, rate, repeat, prefill_s) for rate in self._options.rates]
        points = []
        low, high = _LOWEST_RATE / prefill_s, _HIGHEST_RATE / prefill_s
        # A cluster of many machines may be good at every rate of the first range.
        for ceiling in (high, high * _HIGHEST_RATE / _LOWEST_RATE):
            high = ceiling
            for _ in range(_SEARCH_STEPS):
                rate = (low * high) ** 0.5
                points.append(await self._point(target, rate, repeat, prefill_s))
                low, high = (rate, high) if points[-1]["good_share"] >= figures.GOOD_SHARE else (low, rate)
            if high < ceiling:
                break
        return points


def _goodput(points: list[dict[str, float]]) -> dict[str, float]:
    """The figures at the highest good rate; with none, a goodput of 0 and the figures at the lowest rate tried."""
    good = [point for point in points if point["good_share"] >= figures.GOOD_SHARE]
    best = max(good, key=lambda p: p["rate_per_s"]) if good else min(points, key=lambda p: p["rate_per_s"])
    return {"goodput_per_s": best["rate_per_s"] if good else 0.0, **best}


async def run_load(load: str, targets: Sequence[Target], options: LoadOptions) -> dict[str, Any]:
    """Runs a load against each target in turn, `repeats` times. Returns every run's figures, and their medians."""
    async with open_session(options.api_key) as session:
        run, result = _Run(session, load, options), dict[str, Any]()
        for target in targets:
            await warm_up(session, target)
        prefill_s = options.prefill_s or 0.0
        if load in SWEPT_LOADS:
            prefill_s = prefill_s or max([await run.unloaded_first_token_s(target) for target in targets])
            result |= {"first_token_limit_s": figures.FIRST_TOKEN_FACTOR * prefill_s, "sweeps": {}}
        runs: dict[str, list[dict[str, float]]] = {target.name: [] for target in targets}
        for repeat in range(options.repeats):
            for target in targets:
                print(f"{load}: {target.name}, run {repeat + 1} of {options.repeats}", file=sys.stderr)
                if load in SWEPT_LOADS:
                    points = await run.sweep(target, repeat, prefill_s)
                    result["sweeps"].setdefault(target.name, []).append(points)
                    runs[target.name].append(_goodput(points))
                else:
                    runs[target.name].append(await run.once(target, repeat))
    return {"medians": {name: figures.medians(each) for name, each in runs.items()}, "runs": runs, **result}
