"""Runs the coordinator's real queue and planner over simulated workers, on a simulated clock."""

import heapq
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_cli.bench.samples import Sample
from kvrelay_cli.bench.workloads import Shape
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pace import Line, Pace, slack_s
from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_coordinator.core.cluster.catalog import Binding
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.lifecycle.attempt import Abort, Phase, Side
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.lifecycle.recovery import Recovery
from kvrelay_coordinator.core.placement.policy import Policy
from kvrelay_coordinator.core.placement.queue import Place, Queue
from kvrelay_coordinator.core.placement.tickets import Order, Placement, Ticket

# The shape of prefill cost, as measured for a small model on a CPU: the depth at which a token's time has doubled,
# in chunks of a tile or more and in smaller ones, and how much more a small chunk's token costs at the start.
_LARGE_DOUBLING_TOKENS, _SMALL_DOUBLING_TOKENS, _SMALL_CHUNK_COST = 1700, 450, 1.2


@dataclass(frozen=True)
class Machine:
    """A simulated worker's speeds and room. The speeds are for prompts of `prompt_tokens`."""

    prefill_tokens_per_s: float
    step_tokens_per_s: float
    # What each further stream adds to a step, as a share of it: near 1 on a CPU, near 0 on a GPU.
    stream_share: float = 1.0
    state_token_bytes: int = 0
    prompt_tokens: int = 0
    slots: int = 8
    cells: int = 1 << 24

    @property
    def pace(self) -> Pace:
        base_s = 1 / self.prefill_tokens_per_s / (1 + self.prompt_tokens / 2 / _LARGE_DOUBLING_TOKENS)
        small_s, step_s = _SMALL_CHUNK_COST * base_s, 1 / self.step_tokens_per_s
        large, small = Line(base_s, base_s / _LARGE_DOUBLING_TOKENS), Line(small_s, small_s / _SMALL_DOUBLING_TOKENS)
        return Pace(large, small, step_s, self.stream_share * step_s, self.state_token_bytes)


def report_of(machine: Machine, name: str, role: str) -> wpb.WatchResponse:
    status = pb.WorkerStatus(
        id=name, role=role, state="ready", model="simulated", slots=machine.slots, cells=machine.cells
    )
    status.fingerprint["weights"] = "simulated"
    return wpb.WatchResponse(status=status, context_tokens=machine.cells, n_vocab=1 << 20, pace=machine.pace.to_proto())


@dataclass(eq=False)
class _Request:
    sample: Sample
    recovery: Recovery = field(default_factory=lambda: Recovery(max_failures=1))
    done_tokens: int = 0


@dataclass(eq=False)
class _Worker:
    pace: Pace
    prefills: list[Placement] = field(default_factory=list)
    streams: list[Placement] = field(default_factory=list)
    busy: bool = False


class Simulation:
    """Closed-loop clients with prompts that share nothing."""

    def __init__(
        self, machines: Sequence[Machine], roles: Sequence[str], policy: Policy, link_bytes_per_s: float, pinned: bool
    ) -> None:
        names = [f"machine-{index}" for index in range(len(machines))]
        directory = Directory(names)
        for view, machine, role in zip(directory.views, machines, roles, strict=True):
            report = report_of(machine, view.address, role)
            report.pinned = pinned
            report.link_bytes_per_s.update(dict.fromkeys(names, link_bytes_per_s))
            view.update(report)
        self._workers = {view: _Worker(view.pace) for view in directory.views}
        self._queue, self._policy, self._link_bytes_per_s = Queue(directory, policy, 0), policy, link_bytes_per_s
        self._binding = Binding("simulated", "simulated", machines[0].cells, 1)
        self._now_s, self._numbers = 0.0, itertools.count()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._link_free_s: dict[_Worker, float] = {}
        self._requests: dict[Order, _Request] = {}
        self._unsent: list[Demand] = []

    def run(self, shape: Shape, seed: int = 0) -> list[Sample]:
        rng = random.Random(seed)
        for number in range(shape.requests):
            prompt = PromptKeys([number] * shape.prompt_tokens, "")
            self._unsent.append(Demand(self._binding, prompt, rng.randint(*shape.output_tokens)))
        for _ in range(shape.clients):
            self._send_next()
        while self._events:
            self._now_s, _, event = heapq.heappop(self._events)
            event()
            self._dispatch()
        return [request.sample for request in self._requests.values()]

    def _after(self, delay_s: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self._now_s + delay_s, next(self._numbers), event))

    def _send_next(self) -> None:
        if self._unsent:
            ticket = Ticket(Order(next(self._numbers), 0), self._unsent.pop())
            self._requests[ticket.order] = _Request(Sample(self._now_s))
            self._queue.add(ticket, self._now_s)
            self._dispatch()

    def _move(self, placement: Placement) -> None:
        ticket, recovery = placement.ticket, self._requests[placement.ticket.order].recovery
        self._workers[placement.plan.prefill].prefills.remove(placement)
        recovery.after(Abort(Fault(Reason.REBALANCED), Side.DECODE, Phase.PREFILLING), placement.plan, 0, self._now_s)
        self._queue.free(placement)
        self._queue.add(Ticket(ticket.order, ticket.demand, recovery.history), self._now_s)

    def _dispatch(self) -> None:
        for move in self._queue.rebalance(self._now_s):
            self._move(move.placement)
        for action in self._queue.dispatch(self._now_s):
            assert isinstance(action, Place)
            ticket, placement = action
            # A prompt that moved keeps its whole pages.
            placement.advance(self._requests[ticket.order].done_tokens // PAGE_TOKENS * PAGE_TOKENS)
            placement.is_movable = True
            self._workers[placement.plan.prefill].prefills.append(placement)
        for worker in self._workers.values():
            if not worker.busy and (worker.prefills or worker.streams):
                self._round(worker)

    def _round(self, worker: _Worker) -> None:
        streams, round_s = list(worker.streams), worker.pace.round_s(len(worker.streams))

        def ended() -> None:
            for placement in streams:
                self._token(worker, placement)
            self._chunk(worker, round_s)

        worker.busy = True
        self._after(round_s, ended)

    def _chunk(self, worker: _Worker, round_s: float) -> None:
        if not worker.prefills:
            worker.busy = False
            return
        placement = min(worker.prefills, key=lambda p: p.n_prompt - p.done_tokens)
        start, n_prompt = placement.done_tokens, placement.n_prompt
        count = min(PAGE_TOKENS, n_prompt - start)
        if worker.streams:
            count = worker.pace.chunk_within(slack_s(self._policy.max_gap_s, round_s), start, count)

        def ended() -> None:
            worker.busy = False
            if placement not in worker.prefills:
                return
            placement.advance(start + count)
            self._requests[placement.ticket.order].done_tokens = start + count
            if placement.plan.hands_off:
                sending_s = worker.pace.state_bytes(count) / self._link_bytes_per_s
                self._link_free_s[worker] = max(self._link_free_s.get(worker, 0), self._now_s) + sending_s
            if start + count == n_prompt:
                worker.prefills.remove(placement)
                delay_s = self._link_free_s[worker] - self._now_s if placement.plan.hands_off else 0
                self._after(delay_s, lambda: self._begin_stream(placement))

        self._after(worker.pace.chunk_s(start, count), ended)

    def _begin_stream(self, placement: Placement) -> None:
        self._queue.prefilled(placement, whole=True)
        placement.free_prefill_slot()
        decoder = self._workers[placement.plan.decode]
        decoder.streams.append(placement)
        self._token(decoder, placement)

    def _token(self, worker: _Worker, placement: Placement) -> None:
        sample = self._requests[placement.ticket.order].sample
        sample.arrivals_s.append(self._now_s)
        sample.tokens += 1
        if sample.tokens == placement.ticket.demand.max_tokens:
            worker.streams.remove(placement)
            self._queue.free(placement)
            self._after(0, self._send_next)
