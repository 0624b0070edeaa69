"""The simulated clock, and the clients: they send a trace's requests as `kvrelay bench` does."""

import heapq
import itertools
import random
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kvrelay_cli.bench.samples import Sample
from kvrelay_cli.bench.traces import Recorded, Scaling
from kvrelay_cli.bench.workloads import Shape
from kvrelay_common.pages import Tokens

_UNSCALED = Scaling(1.0, 1)
# A pause in which no request runs costs a simulation nothing, but a longer one would only take sessions apart.
_MAX_DELAY_S = 30.0


class Clock:
    """Calls events in the order of their times."""

    def __init__(self) -> None:
        self.now_s, self._numbers = 0.0, itertools.count()
        self._events: list[tuple[float, int, Callable[[], None]]] = []

    def after(self, delay_s: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now_s + max(delay_s, 0), next(self._numbers), event))

    def run(self) -> None:
        while self._events:
            self.now_s, _, event = heapq.heappop(self._events)
            event()


@dataclass(eq=False, kw_only=True)
class Request:
    """One request, and what its client has seen of the answer."""

    tokens: Tokens
    # Where each block of the prompt ends, and a key for all the tokens up to there.
    prefixes: list[tuple[int, int]]
    max_tokens: int
    session: Hashable
    sample: Sample
    on_end: Callable[[], None]

    def deliver(self, at_s: float, clock: Clock) -> bool:
        """Gives the client a token at that time, or after the one before. Returns whether it was the last."""
        self.sample.tokens += 1
        arrivals_s = self.sample.arrivals_s
        if self.sample.tokens < self.max_tokens:
            arrivals_s.append(max([at_s, *arrivals_s[-1:]]))
            return False
        # The last token is never held, and takes those that are with it.
        arrivals_s[:] = [*(min(each_s, clock.now_s) for each_s in arrivals_s), clock.now_s]
        clock.after(0, self.on_end)
        return True


class Cache:
    """The prefixes that one machine has evaluated. It never forgets any."""

    def __init__(self) -> None:
        self._keys: set[int] = set()

    def store(self, request: Request, n_tokens: int) -> None:
        self._keys.update(key for end, key in request.prefixes if end <= n_tokens)

    def cached_tokens(self, request: Request) -> int:
        """All but the last token at most, which has to be evaluated for its logits."""
        found = max((end for end, key in request.prefixes if key in self._keys), default=0)
        return min(found, len(request.tokens) - 1)


class Server(Protocol):
    clock: Clock

    def submit(self, request: Request) -> None: ...


def closed_loop(shape: Shape, seed: int = 0) -> list[Recorded]:
    """A trace of clients that each wait for one answer at a time, with prompts that share nothing."""
    rng = random.Random(seed)
    return [
        Recorded(
            prompt_tokens=shape.prompt_tokens,
            output_tokens=rng.randint(*shape.output_tokens),
            session=number % shape.clients,
            delay_s=0.0,
        )
        for number in range(shape.requests)
    ]


def _prompt(recorded: Recorded, index: int, scaling: Scaling) -> tuple[Tokens, list[tuple[int, int]]]:
    """Its tokens and prefixes. What the trace gives no block for is the request's own, in blocks of 64 tokens."""
    length = scaling.tokens(recorded.prompt_tokens)
    ends = [min(round((n + 1) * scaling.block_tokens * scaling.scale), length) for n in range(len(recorded.blocks))]
    ends += [*range(max(ends, default=0) + 64, length, 64), length]
    blocks = itertools.chain(recorded.blocks, itertools.repeat(("own", index)))
    keys = list(
        itertools.islice(
            itertools.accumulate(blocks, lambda key, block: hash((key, block)), initial=0), 1, len(ends) + 1
        )
    )
    tokens = np.repeat(np.array([hash(key) % 1_000_003 for key in keys], np.int32), np.diff([0, *ends]))
    return tokens, list(zip(ends, map(hash, keys), strict=True))


def run(server: Server, trace: Sequence[Recorded], scaling: Scaling = _UNSCALED) -> list[Sample]:
    """Sends each request at its time, and a session's turns one after another. Returns a sample for each."""
    clock, samples = server.clock, dict[int, Sample]()
    origin_s = min((each.at_s for each in trace if each.at_s is not None), default=0.0)
    sessions: dict[Hashable, deque[int]] = defaultdict(deque)
    for index, each in enumerate(trace):
        sessions[("alone", index) if each.session is None else each.session].append(index)

    def send(session: Hashable, index: int) -> None:
        tokens, prefixes = _prompt(trace[index], index, scaling)
        samples[index] = Sample(clock.now_s, prompt_tokens=len(tokens))
        request = Request(
            tokens=tokens,
            prefixes=prefixes,
            max_tokens=scaling.tokens(trace[index].output_tokens),
            session=session if trace[index].session is not None else trace[index].blocks[:2] or session,
            sample=samples[index],
            on_end=lambda: schedule(session),
        )
        server.submit(request)

    def schedule(session: Hashable) -> None:
        if sessions[session]:
            turn = trace[index := sessions[session].popleft()]
            if turn.at_s is None or (turn.delay_s is not None and clock.now_s):
                clock.after(min(turn.delay_s or 0.0, _MAX_DELAY_S), lambda: send(session, index))
            else:
                clock.after(turn.at_s - origin_s - clock.now_s, lambda: send(session, index))

    for session in sessions:
        schedule(session)
    clock.run()
    return [samples[index] for index in range(len(trace))]
