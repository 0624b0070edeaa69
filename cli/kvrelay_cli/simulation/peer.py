"""A llama-server on each machine, behind a balancer: the baseline."""

from collections import deque
from collections.abc import Hashable, Sequence

from kvrelay_cli.simulation.machines import Machine
from kvrelay_cli.simulation.traffic import Cache, Clock, Request

# llama-server's default --batch-size.
_BATCH_TOKENS = 2048


class _Server:
    """Each step gives every stream a token, and fills the rest of its batch with prompts, in their order."""

    def __init__(self, machine: Machine, clock: Clock) -> None:
        self._pace, self._slots, self._clock, self._cache = machine.pace, machine.slots, clock, Cache()
        self._waiting: deque[Request] = deque()
        # For each request that has a slot: the tokens of its prompt that are done.
        self._done: dict[Request, int] = {}
        self._is_busy = False

    @property
    def n_requests(self) -> int:
        return len(self._waiting) + len(self._done)

    def submit(self, request: Request) -> None:
        self._waiting.append(request)
        if not self._is_busy:
            self._step()

    def _step(self) -> None:
        while self._waiting and len(self._done) < self._slots:
            request = self._waiting.popleft()
            self._done[request] = request.sample.cached_tokens = self._cache.cached_tokens(request)
        self._is_busy = bool(self._done)
        n_streams = sum(done == len(request.tokens) for request, done in self._done.items())
        step_s, room = self._pace.round_s(n_streams), _BATCH_TOKENS
        for request, done in self._done.items():
            if count := min(len(request.tokens) - done, room):
                step_s += self._pace.chunk_s(done, count)
                self._done[request], room = done + count, room - count
        if self._is_busy:
            self._clock.after(step_s, self._stepped)

    def _stepped(self) -> None:
        for request in [request for request, done in self._done.items() if done == len(request.tokens)]:
            if not request.sample.tokens:
                self._cache.store(request, len(request.tokens))
            if request.deliver(self._clock.now_s, self._clock):
                del self._done[request]
        self._step()


class LlamaServers:
    """A request goes to the server with the fewest under way, or with `sticky` to that of its conversation."""

    def __init__(self, machines: Sequence[Machine], *, sticky: bool = False) -> None:
        self.clock, self._sticky = Clock(), sticky
        self._servers = [_Server(machine, self.clock) for machine in machines]
        self._homes: dict[Hashable, _Server] = {}

    def submit(self, request: Request) -> None:
        server = min(self._servers, key=lambda each: each.n_requests)
        (self._homes.setdefault(request.session, server) if self._sticky else server).submit(request)
