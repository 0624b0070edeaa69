"""The choices that wait for a slot, in the order of their admission, and the slots of those that have one."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_coordinator.config import Route
from kvrelay_coordinator.core.planner import Need, Plan, Wait, plan
from kvrelay_coordinator.core.workers import Claim, WorkerView


@dataclass(eq=False)
class Ticket:
    # The request's number and the choice's index. A choice keeps its place when it comes back for another attempt.
    order: tuple[int, int]
    need: Need
    no_worker_since_s: float | None = None
    # The attempt that is computing a prefix of this prompt, and how long that prefix is.
    leader: tuple["Placement", int] | None = None

    @property
    def prefix_keys(self) -> list[bytes]:
        """The same for any two prompts that could share state, whichever workers they get."""
        return self.need.prompt.under(self.need.pin.weights.encode()).pages


class Placement:
    """A plan, and its claims on the workers until they are given back."""

    def __init__(self, ticket: Ticket, chosen: Plan) -> None:
        need = ticket.need
        self.plan, self.prefix_keys = chosen, ticket.prefix_keys
        self._n_prompt = need.prompt.n_tokens
        self.prefiller = chosen.prefill or chosen.decode
        self.done_tokens = self._n_prompt - need.uncached_tokens(self.prefiller)
        self.prefilling = True
        self.decode_claim = Claim(need.n_tokens, 0)
        self._prefill_claim = Claim(self._n_prompt, 0) if chosen.prefill else self.decode_claim
        # Where the whole prompt is known to be.
        self.holders: list[WorkerView] = []
        chosen.decode.claims.add(self.decode_claim)
        self.prefiller.claims.add(self._prefill_claim)
        self.advance(self.done_tokens)

    def advance(self, done_tokens: int) -> None:
        self.done_tokens, self._prefill_claim.tokens_to_prefill = done_tokens, self._n_prompt - done_tokens

    def free_prefill_slot(self) -> None:
        if self.plan.prefill and self._prefill_claim is not self.decode_claim:
            self.plan.prefill.claims.discard(self._prefill_claim)

    def go_local(self) -> None:
        self.free_prefill_slot()
        self.prefiller, self._prefill_claim = self.plan.decode, self.decode_claim
        self.advance(0)


class Queue:
    def __init__(self, route: Route, worker_wait_s: float) -> None:
        self._route, self._worker_wait_s = route, worker_wait_s
        self.waiting: list[Ticket] = []
        self.running: set[Placement] = set()
        self._computing: dict[bytes, Placement] = {}

    def add(self, ticket: Ticket) -> None:
        ticket.no_worker_since_s = ticket.leader = None
        bisect.insort(self.waiting, ticket, key=lambda other: other.order)

    def withdraw(self, ticket: Ticket) -> None:
        if ticket in self.waiting:
            self.waiting.remove(ticket)

    def dispatch(self, workers: Sequence[WorkerView], now_s: float) -> list[tuple[Ticket, Placement | None]]:
        """Takes out the tickets that have a placement now, and with None those that have waited too long for one."""
        decided: list[tuple[Ticket, Placement | None]] = []
        # Later choices do not pass one that lacks room, or a long prompt could wait for ever.
        full: set[str] = set()
        for ticket in self.waiting:
            if ticket.need.pin.weights in full or self._follows(ticket):
                continue
            outcome = plan(ticket.need, workers, self._route, now_s)
            if outcome is Wait.FOR_ROOM:
                ticket.no_worker_since_s = None
                full.add(ticket.need.pin.weights)
            elif outcome is Wait.FOR_WORKER:
                if ticket.no_worker_since_s is None:
                    ticket.no_worker_since_s = now_s
                if now_s - ticket.no_worker_since_s >= self._worker_wait_s:
                    decided.append((ticket, None))
            else:
                decided.append((ticket, self._place(ticket, outcome)))
        if decided:
            gone = {ticket for ticket, _ in decided}
            self.waiting = [ticket for ticket in self.waiting if ticket not in gone]
        return decided

    def _place(self, ticket: Ticket, chosen: Plan) -> Placement:
        placement = Placement(ticket, chosen)
        self.running.add(placement)
        if placement.prefiller.report.caches and ticket.need.uncached_tokens(placement.prefiller):
            for key in placement.prefix_keys[placement.done_tokens // PAGE_TOKENS :]:
                self._computing.setdefault(key, placement)
        return placement

    def _follows(self, ticket: Ticket) -> bool:
        """Whether the ticket had better wait for another attempt to compute the prefix that they share."""
        need = ticket.need
        if ticket.leader is None and self._computing and not need.cold:
            keys = ticket.prefix_keys
            last = next((index for index in reversed(range(len(keys))) if keys[index] in self._computing), None)
            if last is not None:
                ticket.leader = self._computing[keys[last]], min((last + 1) * PAGE_TOKENS, need.prompt.n_tokens)
        if ticket.leader is None:
            return False
        leader, shared_tokens = ticket.leader
        # One chunk past the shared pages, since a checkpoint that they can share often lies in the next.
        if leader.prefilling and leader.done_tokens <= shared_tokens:
            return True
        for worker in [leader.prefiller] if leader.prefilling else leader.holders:
            need.warm[worker.address] = shared_tokens
        ticket.leader = None
        return False

    def prefilled(self, placement: Placement, *, whole: bool) -> None:
        """The attempt computes no more of its prompt."""
        if not placement.prefilling:
            return
        placement.prefilling = False
        if whole:
            workers = (placement.prefiller, placement.plan.decode)
            placement.holders = [worker for worker in workers if worker.report.caches]
        for key in placement.prefix_keys:
            if self._computing.get(key) is placement:
                del self._computing[key]

    def free(self, placement: Placement) -> None:
        self.prefilled(placement, whole=False)
        placement.free_prefill_slot()
        placement.plan.decode.claims.discard(placement.decode_claim)
        self.running.discard(placement)
