"""Measures single features of kvrelay, each beside its baseline, in alternation. Workers have one thread each.

A probe yields one set of figures for each repeat.
"""

import asyncio
import itertools
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

from kvrelay import Client, Completion
from kvrelay_chaos.proxy import Proxy
from kvrelay_chaos.rig import wait_until
from kvrelay_cli.bench.servers import CONTEXT_TOKENS, Figures, Setup, cluster
from kvrelay_cli.bench.target import BenchError, Target
from kvrelay_cli.bench.workloads import words
from kvrelay_cli.sample import sample_messages
from kvrelay_worker.engine.reference import Reference
from kvrelay_worker.engine.weights import Weights

_GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
_PAIR: dict[str, dict[str, Any]] = {"prefill": {}, "decode": {}}
_LONG_TOKENS, _SHORT_TOKENS, _ANSWER_TOKENS = 2048, 256, 128
_TURNS, _TURN_TOKENS = 7, 24
_COPIED_CHARS, _LEAD_CHARS = 1200, 260
_LINK_BYTES_PER_S = 100e6 / 8


def _prompt(client: Client, n_tokens: int) -> list[int]:
    return client.tokenize(words(random.Random(), n_tokens))[:n_tokens]


def _first_token(client: Client, prompt: list[int], route: str) -> tuple[float, Completion]:
    started_s = time.perf_counter()
    answer = client.generate(prompt, max_tokens=1, **_GREEDY)
    seconds, trace = time.perf_counter() - started_s, answer.trace
    if trace.route != route or trace.fallbacks:
        raise BenchError(f"a request did not take the {route} route: {trace}")
    return seconds, answer


def _bare_prefill_s(reference: Reference, prompt: list[int]) -> float:
    reference.clear()
    started_s = time.perf_counter()
    reference.prefill(prompt).argmax()
    return time.perf_counter() - started_s


def one_core_prefill_s(model: Path, n_tokens: int) -> float:
    """How long a bare context takes for a prompt, with one thread."""
    weights = Weights([model])
    prompt = weights.vocabulary.tokenize(words(random.Random(0), n_tokens), parse_special=False)
    with Reference(weights, len(prompt), batch_tokens=512) as reference:
        return statistics.median(_bare_prefill_s(reference, prompt) for _ in range(3))


def _arrivals(client: Client, prompt: list[int], streams: int, max_tokens: int) -> list[list[float]]:
    """For each stream, when each of its tokens came."""
    arrivals: list[list[float]] = [[] for _ in range(streams)]
    for delta in client.stream(prompt, n=streams, max_tokens=max_tokens, **_GREEDY):
        arrivals[delta.choice] += [time.perf_counter()] * len(delta.tokens)
    return arrivals


def _tokens_per_s(client: Client, prompt: list[int], streams: int, max_tokens: int = _ANSWER_TOKENS) -> float:
    """The streams' combined speed, during the time when all of them run."""
    arrivals = _arrivals(client, prompt, streams, max_tokens)
    start_s, end_s = max(each[0] for each in arrivals), min(each[-1] for each in arrivals)
    # Stream by stream, since the window's edges fall in the middle of a round.
    inside = [[at_s for at_s in each if start_s <= at_s <= end_s] for each in arrivals]
    return sum((len(each) - 1) / (each[-1] - each[0]) for each in inside)


def _decode_figures(client: Client, bare: Reference, streams: int) -> dict[str, float]:
    """Decodes on both sides in short turns, since a shared machine's speed changes from second to second."""
    prompt = _prompt(client, _SHORT_TOKENS + _TURNS * _TURN_TOKENS)
    bare.clear()
    for sequence in range(streams):
        bare.prefill(prompt[:_SHORT_TOKENS], sequence)
    ours, theirs = [], []
    for start in range(_SHORT_TOKENS, len(prompt), _TURN_TOKENS):
        ours.append(_tokens_per_s(client, prompt[:start], streams, _TURN_TOKENS))
        started_s, tokens = time.perf_counter(), [prompt[start]] * streams
        for _ in range(_TURN_TOKENS):
            tokens = [int(row.argmax()) for row in bare.step(tokens)]
        theirs.append(streams * _TURN_TOKENS / (time.perf_counter() - started_s))
    return {
        f"decode_{streams}_tokens_per_s": statistics.median(ours),
        f"decode_{streams}_bare_tokens_per_s": statistics.median(theirs),
        f"decode_{streams}_ratio": statistics.median(a / b for a, b in zip(ours, theirs, strict=True)),
    }


def handoff(setup: Setup) -> Figures:
    """A handoff's first token and its decoding, against a bare llama.cpp context."""
    with (
        Reference(Weights([setup.model]), CONTEXT_TOKENS, sequences=4, batch_tokens=512) as bare,
        cluster(setup.model, _PAIR, route="remote") as pair,
        # A decode worker with no cache is sent the whole state again, straight from the sender's cache.
        cluster(setup.model, {"prefill": {}, "decode": {"cache_ram": 0}}, route="remote") as resending,
    ):
        client = pair.client
        resent = _prompt(client, _LONG_TOKENS)
        _first_token(resending.client, resent, "remote")
        _first_token(client, _prompt(client, _SHORT_TOKENS), "remote")
        _bare_prefill_s(bare, resent[:_SHORT_TOKENS])
        while True:
            prompt = _prompt(client, _LONG_TOKENS)
            bare_s, handoff_s = _bare_prefill_s(bare, prompt), _first_token(client, prompt, "remote")[0]
            figures = {"first_token_s": handoff_s, "bare_prefill_s": bare_s, "first_token_ratio": handoff_s / bare_s}
            for streams in (1, 4):
                figures |= _decode_figures(client, bare, streams)
            traces = [_first_token(resending.client, resent, "remote")[1].trace for _ in range(5)]
            yield figures | {
                "transfer_mb_per_s": statistics.median(t.state_bytes / t.transfer_ms / 1000 for t in traces)
            }


def link(setup: Setup) -> Figures:
    """A handoff over 100 Mbit/s, against a local prefill."""
    with (
        Proxy() as proxy,
        cluster(setup.model, {"prefill": {}, "decode": {"advertise": proxy.address}}, route="remote") as slow,
        cluster(setup.model, {"both": {}}) as alone,
    ):
        proxy.target = slow.client.status().workers[1].address
        proxy.cap(_LINK_BYTES_PER_S)
        _first_token(slow.client, _prompt(slow.client, 2 * _SHORT_TOKENS), "remote")
        _first_token(alone.client, _prompt(slow.client, 2 * _SHORT_TOKENS), "local")
        while True:
            prompt = _prompt(slow.client, _LONG_TOKENS)
            local_s, (remote_s, answer) = (
                _first_token(alone.client, prompt, "local")[0],
                _first_token(slow.client, prompt, "remote"),
            )
            yield {
                "first_token_s": remote_s,
                "local_first_token_s": local_s,
                "first_token_ratio": remote_s / local_s,
                "wire_share": answer.trace.wire_bytes / answer.trace.state_bytes,
            }


def arrival(setup: Setup) -> Figures:
    """The gaps of four streams, alone and while a long prompt's pages come in."""

    def gap_p99_ms(arrivals: list[list[float]]) -> float:
        return 1000 * float(np.percentile([b - a for each in arrivals for a, b in itertools.pairwise(each[8:])], 99))

    with cluster(setup.model, _PAIR, route="remote") as pair, ThreadPoolExecutor(1) as pool:
        client = pair.client
        prompt = _prompt(client, 3 * _SHORT_TOKENS)
        _arrivals(client, prompt, 4, 8)
        while True:
            calm = gap_p99_ms(_arrivals(client, prompt, 4, _ANSWER_TOKENS))
            long_prompt = _prompt(client, _LONG_TOKENS)
            streams = pool.submit(_arrivals, client, prompt, 4, _ANSWER_TOKENS)
            wait_until(lambda: [worker.slots_busy for worker in client.status().workers] == [0, 4], "the streams")
            _first_token(client, long_prompt, "remote")
            busy = gap_p99_ms(streams.result())
            yield {"gap_p99_ms": busy, "undisturbed_gap_p99_ms": calm, "gap_ratio": busy / calm}


def cache(setup: Setup) -> Figures:
    """The second turn of a conversation: on its worker, on another, and from disk after a restart."""
    while True:
        with tempfile.TemporaryDirectory() as folder:
            home = {"decode": {"cache_dir": folder}}
            with cluster(setup.model, home) as first:
                opening = _prompt(first.client, 2200 - 32)
                started_s = time.perf_counter()
                stream = first.client.stream(opening, max_tokens=32, **_GREEDY)
                next(stream)
                cold_s, history = time.perf_counter() - started_s, opening + stream.result().tokens
                turns = {"warm": _first_token(first.client, history + _prompt(first.client, 64), "local")}
            with cluster(setup.model, {"prefill": {}, **home}, route="remote") as again:
                turns["other_worker"] = _first_token(again.client, history + _prompt(again.client, 64), "remote")
            with cluster(setup.model, home) as again:
                turns["disk"] = _first_token(again.client, history + _prompt(again.client, 64), "local")
        figures = {"cold_first_token_s": cold_s}
        for name, (seconds, answer) in turns.items():
            evaluated = answer.trace.prefill_evaluated + answer.trace.decode_evaluated
            figures |= {f"{name}_ratio": seconds / cold_s, f"{name}_evaluated": evaluated}
        yield figures


def exact(setup: Setup) -> Figures:
    """The speed of --exact, against the usual mode."""
    exact_pair = {name: {"exact": True, "slots": 4, "ctx": 4 * 4096} for name in _PAIR}
    with (
        cluster(setup.model, _PAIR, route="remote") as usual,
        cluster(setup.model, exact_pair, route="remote") as strict,
    ):
        while True:
            long_prompt, prompt = _prompt(usual.client, 4 * _SHORT_TOKENS), _prompt(usual.client, _SHORT_TOKENS)
            clients = strict.client, usual.client
            first = [_first_token(client, long_prompt, "remote")[0] for client in clients]
            speeds = {n: [_tokens_per_s(client, prompt, n) for client in clients] for n in (1, 4)}
            yield {
                "first_token_ratio": first[0] / first[1],
                **{f"decode_{n}_ratio": a / b for n, (a, b) in speeds.items()},
            }


def http(setup: Setup) -> Figures:
    """The same answer through both fronts."""

    async def over_http(url: str, text: str) -> float:
        async with aiohttp.ClientSession() as session:
            sample = await Target("kvrelay", [url]).ask(session, _ANSWER_TOKENS, prompt=text)
        return sample.arrivals_s[-1] - sample.sent_s

    with cluster(setup.model, {"both": {}}) as one:
        text = words(random.Random(), 32)
        prompt = one.client.tokenize(text)
        _arrivals(one.client, prompt, 1, 1)
        while True:
            started_s = time.perf_counter()
            grpc_s = _arrivals(one.client, prompt, 1, _ANSWER_TOKENS)[0][-1] - started_s
            grpc_ms, http_ms = (1000 * s / _ANSWER_TOKENS for s in (grpc_s, asyncio.run(over_http(one.url, text))))
            yield {"grpc_ms_per_token": grpc_ms, "http_ms_per_token": http_ms, "added_ms_per_token": http_ms - grpc_ms}


def speculation(setup: Setup) -> Figures:
    """N-gram drafts against none: on a text that the model copies with a change, and on one that it makes up."""
    passage = sample_messages()[0]["content"][:_COPIED_CHARS].rpartition(".")[0]
    lead = passage.replace("keeper", "warden")[:_LEAD_CHARS].rpartition(" ")[0]
    tasks: dict[str, dict[str, Any]] = {
        # A small model follows an example better than an order.
        "copy": {
            "prompt": f"Text:\n{passage}.\n\nThe same text, with keeper changed to warden:\n{lead}",
            **_GREEDY,
        },
        "free": {
            "messages": [{"role": "user", "content": "Write a story about a lighthouse."}],
            "ignore_eos": True,
            "temperature": 0.8,
        },
    }
    with (
        cluster(setup.model, {"both": {}}) as plain,
        cluster(setup.model, {"both": {"speculate": "ngram"}}) as drafting,
    ):
        for repeat in itertools.count():
            figures: dict[str, float] = {}
            for name, task in tasks.items():
                traces = [
                    [
                        node.client.generate(**task, max_tokens=192, seed=repeat * _TURNS + turn).trace
                        for node in (drafting, plain)
                    ]
                    for turn in range(3)
                ]
                figures[f"{name}_speed_ratio"] = statistics.median(b.decode_ms / a.decode_ms for a, b in traces)
                figures[f"{name}_drafted"] = statistics.median(a.drafted for a, _ in traces)
                figures[f"{name}_accepted"] = statistics.median(a.accepted for a, _ in traces)
            yield figures


PROBES = (handoff, link, arrival, cache, exact, http, speculation)
