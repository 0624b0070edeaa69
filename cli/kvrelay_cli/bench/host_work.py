"""Measures what the host does for each token and each page of state, which is what holds a fast GPU back.

These probes are meant for the synthetic models, whose arithmetic is too small to hide that work. Where they watch
a stream's gaps, the coordinator holds no token back.
"""

import asyncio
import itertools
import math
import random
import secrets
import socket
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import uvloop

from kvrelay import Client, Trace
from kvrelay_cli.bench.servers import Figures, Setup, cluster, cpu_s, llama_server
from kvrelay_cli.bench.target import BenchError, Target, open_session
from kvrelay_cli.bench.workloads import Shape, asks, words
from kvrelay_common.cores import usable_cores

_STREAMS, _PROMPT_TOKENS = 64, 16
_SAMPLERS: dict[str, dict[str, float | None]] = {
    "greedy": {"temperature": 0},
    "unset": {"temperature": None},
    "top_p": {"temperature": 0.7, "top_p": 0.95},
    "top_k": {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
}
_GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
_PAGE_TOKENS = 256
_HANDOFFS = 3
# The stream whose gaps are watched is cancelled long before it has this many tokens.
_WATCHED_TOKENS = 4096
_SETTLE_S = 0.5


def _cpu_ms_per_token(
    target: Target, processes: Sequence[psutil.Process], max_tokens: int, settings: dict[str, float | None]
) -> list[float]:
    """What each process spends on a token, while all the streams run."""

    async def stream_all() -> int:
        work = asks(Shape(_PROMPT_TOKENS, requests=_STREAMS), secrets.token_hex(4))
        async with open_session() as session:
            answers = (target.ask(session, max_tokens, None, prompt=ask.prompt, **settings) for ask in work)
            return sum(sample.tokens for sample in await asyncio.gather(*answers))

    before_s = [cpu_s(process) for process in processes]
    tokens = uvloop.run(stream_all())
    return [1000 * (cpu_s(process) - start_s) / tokens for process, start_s in zip(processes, before_s, strict=True)]


def sampling(setup: Setup) -> Figures:
    """CPU time for each token of 64 streams over HTTP, under four kinds of sampling, beside llama-server's."""
    max_tokens = sum(setup.shape.output_tokens) // 2
    ctx = _STREAMS * _PAGE_TOKENS * math.ceil((2 * _PROMPT_TOKENS + max_tokens) / _PAGE_TOKENS)
    with ExitStack() as stack:
        ours = stack.enter_context(cluster(setup.model, {"both": {"slots": _STREAMS, "ctx": ctx}}))
        servers = [(Target("kvrelay", [ours.url]), [ours.processes["both"], ours.processes["coordinator"]])]
        if setup.llama_server:
            flags = ["-t", 1, "-np", _STREAMS, "-c", ctx, "-kvu"]
            url, process = stack.enter_context(llama_server(setup.llama_server, setup.model, flags))
            servers.append((Target("llama-server", [url]), [process]))
        for server in servers:
            _cpu_ms_per_token(*server, 4, _SAMPLERS["top_k"])
        while True:
            figures, relay_ms = dict[str, float](), list[float]()
            for name, settings in _SAMPLERS.items():
                worker_ms, coordinator_ms = _cpu_ms_per_token(*servers[0], max_tokens, settings)
                figures |= {f"{name}_worker_ms": worker_ms, f"{name}_coordinator_ms": coordinator_ms}
                relay_ms.append(coordinator_ms)
                for peer in servers[1:]:
                    (peer_ms,) = _cpu_ms_per_token(*peer, max_tokens, settings)
                    figures |= {f"{name}_llama_ms": peer_ms, f"{name}_ratio": (worker_ms + coordinator_ms) / peer_ms}
            yield figures | {"coordinator_tokens_per_cpu_s": 1000 / statistics.fmean(relay_ms)}


def tcp_bytes_per_s(n_bytes: int) -> float:
    """The speed of one plain connection on loopback, between buffers whose pages are in memory already."""
    outgoing, incoming = b"\1" * n_bytes, memoryview(bytearray(b"\2") * n_bytes)
    with (
        ThreadPoolExecutor(1) as pool,
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
    ):
        started_s = time.perf_counter()
        pool.submit(sender.sendall, outgoing)
        while incoming:
            incoming = incoming[receiver.recv_into(incoming) :]
        return n_bytes / (time.perf_counter() - started_s)


@contextmanager
def _watching(client: Client, worker: str) -> Iterator[list[float]]:
    """Runs a stream on a worker from before the block until after it, and collects the gaps between, in ms."""
    arrivals_s: list[float] = []
    gaps_ms: list[float] = []
    done = threading.Event()
    with client.stream(" time", max_tokens=_WATCHED_TOKENS, decode_worker=worker, **_GREEDY) as stream:

        def follow() -> None:
            for _ in itertools.takewhile(lambda _: not done.is_set(), stream):
                arrivals_s.append(time.perf_counter())

        next(stream)
        with ThreadPoolExecutor(1) as pool:
            following = pool.submit(follow)
            try:
                time.sleep(_SETTLE_S / 5)
                yield gaps_ms
                time.sleep(_SETTLE_S)
            finally:
                done.set()
        following.result()
    gaps_ms += [1000 * (later - earlier) for earlier, later in itertools.pairwise(arrivals_s)]


def _hand_off(client: Client, prompt: list[int], receiver: str) -> tuple[float, Trace]:
    """The seconds from asking to the first token, which is all of a handoff whose sender has the state cached."""
    started_s = time.perf_counter()
    trace = client.generate(prompt, max_tokens=1, prefill_worker="prefill", decode_worker=receiver, **_GREEDY).trace
    if trace.route != "remote" or trace.fallbacks:
        raise BenchError(f"a request was not handed off: {trace}")
    return time.perf_counter() - started_s, trace


def _tokens_for(model: Path, state_bytes: int) -> int:
    """How many tokens, in whole pages, have about this much state. It is two pages at the least."""
    with cluster(model, {"prefill": {}, "decode": {}}, route="remote") as pair:
        prompt = pair.client.tokenize(words(random.Random(0), _PAGE_TOKENS))[:_PAGE_TOKENS]
        page_bytes = _hand_off(pair.client, prompt, "decode")[1].state_bytes
    return _PAGE_TOKENS * max(round(state_bytes / page_bytes), 2)


def state(setup: Setup) -> Figures:
    """A long prompt's state, handed off from a cache: its speed beside plain TCP's, and another stream's gaps."""
    n_tokens = _tokens_for(setup.model, setup.state_mib << 20)
    room = {"ctx": n_tokens + 2 * _WATCHED_TOKENS, "stream_interval_ms": 0}
    kept = {"cache_ram": 2 * setup.state_mib + 256, "cache_dir": setup.cache_dir}
    workers: dict[str, dict[str, Any]] = {
        "prefill": room | kept | {"threads": usable_cores()},
        # With no cache, a receiver is sent the whole state each time.
        "decode-shared": room | {"cache_ram": 0},
        "decode-network": room | {"cache_ram": 0, "shared_memory": False},
    }
    with cluster(setup.model, workers, route="remote", max_hold_ms=0) as running:
        client = running.client
        prompt = client.tokenize(words(random.Random(0), n_tokens))[:n_tokens]
        for path in ("shared", "network"):
            state_bytes = _hand_off(client, prompt, f"decode-{path}")[1].state_bytes
        while True:
            tcp = statistics.median(tcp_bytes_per_s(state_bytes) for _ in range(_HANDOFFS))
            with _watching(client, "decode-shared") as calm_ms:
                pass
            figures = {"state_mib": state_bytes / 2**20, "tcp_mb_per_s": tcp / 1e6}
            figures["undisturbed_gap_ms"] = statistics.median(calm_ms)
            for path in ("shared", "network"):
                handoffs = [_hand_off(client, prompt, f"decode-{path}") for _ in range(_HANDOFFS)]
                speed = statistics.median(trace.state_bytes / seconds for seconds, trace in handoffs)
                with _watching(client, f"decode-{path}") as gaps_ms:
                    _hand_off(client, prompt, f"decode-{path}")
                figures[f"{path}_mb_per_s"], figures[f"{path}_ratio"] = speed / 1e6, speed / tcp
                figures[f"{path}_worst_gap_ms"] = max(gaps_ms)
            yield figures


def archive(setup: Setup) -> Figures:
    """Another stream's gaps while a long answer is written, ends and goes into the cache.

    The answer has a quarter of `state_mib`, since writing tokens takes far longer than reading them. On a CPU its
    attention slows every step, so what archiving costs is the gap that it adds to a step.
    """
    n_tokens = _tokens_for(setup.model, setup.state_mib << 18)
    room = {"ctx": 2 * (n_tokens + _WATCHED_TOKENS), "cache_ram": 2 * setup.state_mib + 256, "stream_interval_ms": 0}
    with cluster(setup.model, {"both": room}, max_hold_ms=0) as running:
        client = running.client
        while True:
            salt = secrets.token_hex(4)
            with client.stream(" year", max_tokens=n_tokens, cache_salt=salt, **_GREEDY) as stream:
                # The last page and a bit: it holds both a page that fills and the answer's end.
                written = 0
                while written < n_tokens - _PAGE_TOKENS - 32:
                    written += len(next(stream).tokens)
                with _watching(client, "both") as gaps_ms:
                    stream.result()
            step_ms, worst_ms = statistics.median(gaps_ms), max(gaps_ms)
            yield {
                "answer_tokens": n_tokens,
                "step_ms": step_ms,
                "worst_gap_ms": worst_ms,
                "added_gap_ms": worst_ms - step_ms,
            }
