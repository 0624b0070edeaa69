"""The choices that wait for a slot, in the order of their admission, and the slots of those that have one."""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.workers import Claim, WorkerView
from kvrelay_coordinator.core.placement.need import Need
from kvrelay_coordinator.core.placement.planner import Plan, Policy, Wait

# A move loses the chunk that is under way, so it has to gain this much, and this share of the time left.
_MIN_MOVE_GAIN_S, _MIN_MOVE_SHARE = 0.7, 0.3
_MOVES_TRIED = 4
# The new worker may refuse at first, as it still holds the slot of the attempt that was interrupted.
_MOVE_PATIENCE_S = 2.0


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
        self.need, self.plan, self.prefix_keys = ticket.need, chosen, ticket.prefix_keys
        self.prefiller = chosen.reader
        self.prefilling = True
        self.decode_claim = Claim(self.need.n_tokens, decodes=True)
        self._prefill_claim = Claim(self.need.prompt.n_tokens, decodes=False) if chosen.prefill else self.decode_claim
        # Where the whole prompt is known to be.
        self.holders: list[WorkerView] = []
        # Set by whoever runs the attempt, once it could be interrupted to go on elsewhere.
        self.move: Callable[[], None] | None = None
        self.claim()
        self.advance(chosen.cached_tokens)

    def claim(self) -> None:
        self.plan.decode.claims.add(self.decode_claim)
        self.prefiller.claims.add(self._prefill_claim)

    def unclaim(self) -> None:
        self.free_prefill_slot()
        self.plan.decode.claims.discard(self.decode_claim)

    def advance(self, done_tokens: int) -> None:
        self.done_tokens, self._prefill_claim.unread = done_tokens, range(done_tokens, self.need.prompt.n_tokens)

    def free_prefill_slot(self) -> None:
        if self.plan.prefill and self._prefill_claim is not self.decode_claim:
            self.plan.prefill.claims.discard(self._prefill_claim)

    def go_local(self) -> None:
        self.free_prefill_slot()
        self.prefiller, self._prefill_claim = self.plan.decode, self.decode_claim
        self.advance(0)


class Queue:
    def __init__(self, directory: Directory, policy: Policy, worker_wait_s: float) -> None:
        self._directory, self._policy, self._worker_wait_s = directory, policy, worker_wait_s
        self.waiting: list[Ticket] = []
        self.running: set[Placement] = set()
        # In the order of their placement.
        self.prefilling: dict[Placement, None] = {}
        self._computing: dict[bytes, Placement] = {}

    def add(self, ticket: Ticket) -> None:
        ticket.no_worker_since_s = ticket.leader = None
        bisect.insort(self.waiting, ticket, key=lambda other: other.order)

    def withdraw(self, ticket: Ticket) -> None:
        if ticket in self.waiting:
            self.waiting.remove(ticket)

    def dispatch(self, now_s: float) -> list[tuple[Ticket, Placement | None]]:
        """Takes out the tickets that have a placement now, and with None those that have waited too long for one."""
        decided: list[tuple[Ticket, Placement | None]] = []
        # Later choices do not pass one that lacks room, or a long prompt could wait for ever.
        full: set[str] = set()
        for ticket in self.waiting:
            if ticket.need.pin.weights in full or self._follows(ticket):
                continue
            outcome = self._directory.plan(ticket.need, self._policy, now_s)
            if outcome is Wait.FOR_ROOM:
                ticket.no_worker_since_s = None
                full.add(ticket.need.pin.weights)
            elif outcome is Wait.FOR_WORKER:
                if ticket.no_worker_since_s is None:
                    ticket.no_worker_since_s = now_s
                if now_s - ticket.no_worker_since_s >= self._worker_wait_s:
                    decided.append((ticket, None))
            elif isinstance(outcome, Plan):
                decided.append((ticket, self._place(ticket, outcome)))
        if decided:
            gone = {ticket for ticket, _ in decided}
            self.waiting = [ticket for ticket in self.waiting if ticket not in gone]
        return decided

    def _place(self, ticket: Ticket, chosen: Plan) -> Placement:
        placement = Placement(ticket, chosen)
        self.running.add(placement)
        self.prefilling[placement] = None
        if placement.prefiller.report.caches and chosen.cached_tokens < ticket.need.prompt.n_tokens:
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
        del self.prefilling[placement]
        if whole:
            reader = placement.prefiller
            equals = (worker for worker in (reader, placement.plan.decode) if worker.fingerprint == reader.fingerprint)
            placement.holders = [worker for worker in equals if worker.report.caches]
        for key in placement.prefix_keys:
            if self._computing.get(key) is placement:
                del self._computing[key]

    def free(self, placement: Placement) -> None:
        self.prefilled(placement, whole=False)
        placement.unclaim()
        self.running.discard(placement)

    def to_move(self, now_s: float) -> Placement | None:
        """A prefill that would end much sooner on a worker that has run out of prompts since it was planned."""
        movable = (p for p in reversed(self.prefilling) if p.move and not (p.need.moved_from or p.need.accepted_tokens))
        for placement in itertools.islice(movable, _MOVES_TRIED if self._policy.route == "auto" else 0):
            need, reader = placement.need, placement.prefiller
            if placement.done_tokens == need.prompt.n_tokens:
                continue
            placement.unclaim()
            staying_s = sum(reader.prefill_cost_s(placement.done_tokens, need.prompt.n_tokens, self._policy.max_gap_s))
            other = self._directory.plan(need, self._policy, now_s) if staying_s > _MIN_MOVE_GAIN_S else None
            placement.claim()
            if (
                isinstance(other, Plan)
                and other.reader is not reader
                and not any(c.unread for c in other.reader.claims)
            ):
                gain_s = staying_s - other.first_token_s - other.stall_s
                if gain_s > max(_MIN_MOVE_GAIN_S, _MIN_MOVE_SHARE * staying_s):
                    need.moved_from, need.moving_until_s = reader.address, now_s + _MOVE_PATIENCE_S
                    return placement
        return None
