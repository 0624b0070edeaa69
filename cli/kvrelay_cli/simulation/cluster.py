"""Simulated workers under the coordinator's real queue, whose actions are carried out here."""

import itertools
from collections import Counter
from collections.abc import Sequence

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_cli.simulation.machines import Machine, report_of
from kvrelay_cli.simulation.traffic import Clock, Request
from kvrelay_cli.simulation.worker import Attempt, Worker
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import PAGE_TOKENS, page_start
from kvrelay_coordinator.core.cluster.catalog import Binding
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.attempt import Abort, Phase, Side
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.lifecycle.recovery import Recovery
from kvrelay_coordinator.core.placement.policy import Policy
from kvrelay_coordinator.core.placement.queue import MovePrefill, MoveStream, Place, Queue
from kvrelay_coordinator.core.placement.tickets import Order, Placement, Ticket

_TICK_S = 0.1


class Cluster:
    """All its requests are equally urgent and have one choice, so none is ever parked."""

    def __init__(
        self, machines: Sequence[Machine], roles: Sequence[str], policy: Policy, link_bytes_per_s: float, pinned: bool
    ) -> None:
        names = [f"machine-{index}" for index in range(len(machines))]
        directory, self.clock = Directory(names), Clock()
        for view, machine, role in zip(directory.views, machines, roles, strict=True):
            report = report_of(machine, view.address, role)
            report.pinned, report.caches = pinned, True
            report.features.append(wpb.FEATURE_MOVES)
            report.link_bytes_per_s.update(dict.fromkeys(names, link_bytes_per_s))
            view.update(report)
        self._workers = {
            view: Worker(view.pace, policy.budget, self.clock, self._on_chunk, self._on_token)
            for view in directory.views
        }
        self._queue, self._link_bytes_per_s = Queue(directory, policy, 0), link_bytes_per_s
        self._binding, self._numbers = Binding("simulated", "simulated", machines[0].cells, 1), itertools.count()
        self._waiting: dict[Ticket, tuple[Request, Recovery]] = {}
        self._attempts: dict[Placement, Attempt] = {}
        self._is_ticking = False
        self.n_moves = 0
        # By machine: the prompt tokens that it has evaluated, and the tokens that it has generated.
        self.evaluated: Counter[str] = Counter()
        self.generated: Counter[str] = Counter()

    def submit(self, request: Request) -> None:
        demand = Demand(self._binding, PromptKeys(request.tokens, ""), request.max_tokens)
        self._enqueue(Ticket(Order(next(self._numbers), 0), demand), request, Recovery(max_failures=1))

    def _enqueue(self, ticket: Ticket, request: Request, recovery: Recovery) -> None:
        self._waiting[ticket] = request, recovery
        self._queue.add(ticket, self.clock.now_s)
        self._dispatch()

    def _dispatch(self) -> None:
        for action in self._queue.dispatch(self.clock.now_s):
            assert isinstance(action, Place)
            request, recovery = self._waiting.pop(action.ticket)
            self._begin(Attempt(request, action.placement, recovery))
        if not self._is_ticking and self._queue.needs_ticks:
            self._is_ticking = True
            self.clock.after(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._is_ticking = False
        self._dispatch()
        for action in self._queue.rebalance(self.clock.now_s):
            if isinstance(action, MoveStream):
                self._move_stream(self._attempts[action.placement], action.target)
            else:
                assert isinstance(action, MovePrefill)
                self._move_prefill(self._attempts[action.placement])

    def _send(self, sender: WorkerView, n_tokens: int) -> float:
        """Puts state on the sender's link, and returns the time until it has arrived."""
        worker, now_s = self._workers[sender], self.clock.now_s
        worker.link_free_s = max(worker.link_free_s, now_s) + sender.pace.state_bytes(n_tokens) / self._link_bytes_per_s
        return worker.link_free_s - now_s

    def _store(self, view: WorkerView, attempt: Attempt, n_tokens: int) -> None:
        """Caches so much of the prompt, and reports its whole pages."""
        self._workers[view].cache.store(attempt.request, n_tokens)
        keys = attempt.placement.ticket.demand.prompt.under(view.fingerprint)
        pages = [wpb.CachedPage(key=key) for key in keys.boundaries[1 : n_tokens // PAGE_TOKENS + 1]]
        view.index.update(wpb.WatchResponse(pages_added=pages))

    def _begin(self, attempt: Attempt) -> None:
        placement, request, plan = attempt.placement, attempt.request, attempt.placement.plan
        self._attempts[placement], worker = attempt, self._workers[plan.prefill]
        own = worker.cache.cached_tokens(request)
        offered = self._workers[plan.source].cache.cached_tokens(request) if plan.source else 0
        pulled = max(offered - own, 0)
        if pulled / self._link_bytes_per_s * worker.pace.state_token_bytes >= worker.pace.prefill_s(own, own + pulled):
            pulled = 0
        attempt.done_tokens = request.sample.cached_tokens = own + pulled

        def loaded() -> None:
            placement.is_interruptible = True
            self._queue.advance(placement, attempt.done_tokens)
            worker.add_prefill(attempt)
            if plan.hands_off:
                held = self._workers[plan.decode].cache.cached_tokens(request)
                self._send(plan.prefill, max(attempt.done_tokens - page_start(held + 1), 0))

        self.clock.after(self._send(plan.source, pulled) if plan.source and pulled else 0, loaded)

    def _on_chunk(self, attempt: Attempt, count: int) -> None:
        placement, plan = attempt.placement, attempt.placement.plan
        self.evaluated[plan.prefill.address] += count
        self._queue.advance(placement, attempt.done_tokens)
        delay_s = self._send(plan.prefill, count) if plan.hands_off else 0.0
        is_whole = attempt.done_tokens == placement.n_prompt
        self._store(plan.prefill, attempt, attempt.done_tokens if is_whole else page_start(attempt.done_tokens + 1))
        if is_whole and plan.hands_off:
            receiver = self._workers[plan.decode]
            self.clock.after(delay_s, lambda: receiver.between_steps(lambda: self._begin_stream(attempt)))
        elif is_whole:
            self._begin_stream(attempt)
        self._dispatch()

    def _begin_stream(self, attempt: Attempt) -> None:
        placement, decode = attempt.placement, attempt.placement.plan.decode
        self._store(decode, attempt, placement.n_prompt)
        placement.free_prefill_slot()
        self._queue.prefilled(placement, whole=True)
        self._queue.streaming(placement, movable=True)
        attempt.release_s = attempt.produced_s = self.clock.now_s
        self._workers[decode].streams.append(attempt)
        self._on_token(attempt)
        self._dispatch()

    def _on_token(self, attempt: Attempt) -> None:
        placement, sample, now_s = attempt.placement, attempt.request.sample, self.clock.now_s
        self.generated[placement.plan.decode.address] += 1
        sample.produced_gap_s, attempt.produced_s = max(sample.produced_gap_s or 0, now_s - attempt.produced_s), now_s
        is_last = attempt.request.deliver(attempt.release_s, self.clock)
        placement.generated(sample.tokens)
        if is_last:
            self._workers[placement.plan.decode].streams.remove(attempt)
            self._free(placement)
            self._dispatch()
        elif attempt.on_next_token:
            attempt.on_next_token()

    def _free(self, placement: Placement) -> None:
        attempt = self._attempts.pop(placement)
        if placement.target:
            self._workers[placement.target].arriving.remove(attempt)
        self._queue.free(placement)

    def _move_prefill(self, attempt: Attempt) -> None:
        placement, recovery, ticket = attempt.placement, attempt.recovery, attempt.placement.ticket
        self._workers[placement.plan.prefill].prefills.remove(attempt)
        abort = Abort(Fault(Reason.REBALANCED), Side.DECODE, Phase.PREFILLING)
        recovery.after(abort, placement.plan, 0, self.clock.now_s)
        self._free(placement)
        self._enqueue(Ticket(ticket.order, ticket.demand, recovery.history), attempt.request, recovery)

    def _move_stream(self, attempt: Attempt, target: WorkerView) -> None:
        """The pages go while the stream runs. It then leaves after a round, and joins the receiver's next."""
        placement, source, receiver = attempt.placement, attempt.placement.plan.decode, self._workers[target]

        def send_pages() -> None:
            missing = placement.decode_claim.cells - receiver.cache.cached_tokens(attempt.request)
            self.clock.after(self._send(source, missing), lambda: receiver.between_steps(pages_loaded))

        def pages_loaded() -> None:
            attempt.on_next_token = leave

        def leave() -> None:
            attempt.on_next_token = None
            self._workers[source].streams.remove(attempt)
            receiver.between_steps(arrive)

        def arrive() -> None:
            self._queue.move_ended(placement, self.clock.now_s, moved=True)
            self._store(target, attempt, placement.n_prompt)
            receiver.arriving.remove(attempt)
            receiver.streams.append(attempt)
            self.n_moves += 1

        receiver.arriving.add(attempt)
        receiver.between_steps(send_pages)
