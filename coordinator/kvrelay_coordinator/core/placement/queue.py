"""The jobs that wait for a slot, and the slots of those that have one. It returns actions, and calls nobody.

Tickets that the same workers may serve wait in one lane, and only a lane's first ticket is planned. So a dispatch costs
as much as there are kinds of ticket, however many wait.
"""

import heapq
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.plan import Plan
from kvrelay_coordinator.core.placement.candidates import Room
from kvrelay_coordinator.core.placement.planner import NoRoom, Planner
from kvrelay_coordinator.core.placement.policy import SHORT_TOKENS, Policy
from kvrelay_coordinator.core.placement.tickets import Lane, Placement, Ticket

# A move loses the chunk that is under way, so it has to gain this much, and this share of the time left.
_MIN_MOVE_GAIN_S, _MIN_MOVE_SHARE = 0.7, 0.3
_MOVES_TRIED = 4


class Place(NamedTuple):
    """Start the ticket's attempt. Its slots are claimed until `Queue.free`."""

    ticket: Ticket
    placement: Placement


class Expire(NamedTuple):
    """Fail the ticket's job: it has been without an eligible worker for too long."""

    ticket: Ticket


class Move(NamedTuple):
    """Interrupt the attempt, so that its next one is placed elsewhere."""

    placement: Placement


Action = Place | Expire | Move


def _may_move(placement: Placement) -> bool:
    ticket = placement.ticket
    return placement.is_movable and not ticket.history.moved_from and not ticket.demand.accepted_tokens


class Queue:
    """Places tickets in their order. A ticket passes an earlier one only to workers that it is not waiting for."""

    def __init__(self, directory: Directory, policy: Policy, worker_wait_s: float) -> None:
        self._directory, self._policy, self._worker_wait_s = directory, policy, worker_wait_s
        self._planner = Planner(directory, policy)
        self.waiting: dict[Ticket, Lane] = {}
        self.running: set[Placement] = set()
        # In the order of their placement.
        self.prefilling: dict[Placement, None] = {}
        self._lanes: dict[Hashable, Lane] = {}
        self._revision = directory.revision
        # By a page's prefix key: the attempt that is computing it.
        self._computing: dict[bytes, Placement] = {}

    def add(self, ticket: Ticket, now_s: float) -> None:
        ticket.queued_s = now_s
        self._join(ticket)

    def withdraw(self, ticket: Ticket) -> None:
        if lane := self.waiting.pop(ticket, None):
            lane.remove(ticket)

    def dispatch(self, now_s: float) -> list[Place | Expire]:
        """Takes out the tickets that can be placed now, and those that have waited too long for a worker."""
        self._tidy_lanes()
        actions: list[Place | Expire] = []
        ahead: list[Room] = []
        heads = [(lane.tickets[0].order, lane) for lane in self._lanes.values()]
        heapq.heapify(heads)
        while heads:
            _, lane = heapq.heappop(heads)
            if not self._follows(lane.tickets[0]):
                if (action := self._decide(lane, ahead, now_s)) is None:
                    continue
                self.withdraw(action.ticket)
                actions.append(action)
            if lane.tickets:
                heapq.heappush(heads, (lane.tickets[0].order, lane))
        return actions

    def rebalance(self, now_s: float) -> list[Move]:
        """Finds a prefill that would end much sooner on a worker that has run out of prompts since it was planned."""
        if not self._policy.moves_prefills:
            return []
        for placement in itertools.islice(filter(_may_move, reversed(self.prefilling)), _MOVES_TRIED):
            if self._gains_by_moving(placement, now_s):
                placement.is_movable = False
                return [Move(placement)]
        return []

    def advance(self, placement: Placement, done_tokens: int) -> None:
        """Notes that the attempt has evaluated this much of its prompt."""
        placement.advance(done_tokens)
        # One chunk past the shared pages, since a checkpoint that they can share often lies in the next.
        for shared_tokens in [count for count in placement.followers if count < done_tokens]:
            self._release_followers(placement, shared_tokens, [placement.plan.prefill])

    def prefilled(self, placement: Placement, *, whole: bool) -> None:
        """Notes that the attempt computes no more of its prompt."""
        if placement not in self.prefilling:
            return
        del self.prefilling[placement]
        for key in placement.ticket.prefix_keys:
            if self._computing.get(key) is placement:
                del self._computing[key]
        for shared_tokens in list(placement.followers):
            self._release_followers(placement, shared_tokens, placement.holders() if whole else [])

    def free(self, placement: Placement) -> None:
        self.prefilled(placement, whole=False)
        placement.unclaim()
        self.running.discard(placement)

    def _join(self, ticket: Ticket) -> None:
        self._enter(ticket, self._lanes.setdefault(self._kind(ticket), Lane()))

    def _enter(self, ticket: Ticket, lane: Lane) -> None:
        lane.add(ticket)
        self.waiting[ticket] = lane

    def _kind(self, ticket: Ticket) -> Hashable:
        """Everything about a ticket that eligibility depends on. Of the caches, only whether they have most of it."""
        demand, history, directory = ticket.demand, ticket.history, self._directory
        n_prompt = demand.prompt.n_tokens
        fingerprints = {group[0].fingerprint for group in directory.groups() if demand.binding.covers(group[0])}
        cached_tokens = max((directory.holders(demand.prompt.under(each))[0] for each in fingerprints), default=0)
        return (
            (demand.binding, demand.fingerprint, demand.projector, demand.features, demand.may_hand_off),
            (demand.decode_worker, demand.prefill_worker),
            (directory.size_class(n_prompt), directory.size_class(demand.least_context_tokens)),
            (n_prompt < SHORT_TOKENS, 2 * cached_tokens > n_prompt),
            (history.strikes, history.handoffs_failed, history.moved_from),
        )

    def _tidy_lanes(self) -> None:
        """Drops empty lanes, and sorts the tickets again if the fleet has other kinds of worker by now."""
        self._lanes = {kind: lane for kind, lane in self._lanes.items() if lane.tickets}
        if self._revision != self._directory.revision:
            self._revision, lanes, self._lanes = self._directory.revision, self._lanes, {}
            for lane in lanes.values():
                for ticket in lane.tickets:
                    self._join(ticket)
                    if lane.no_worker_since_s is not None:
                        self.waiting[ticket].no_worker_since_s = lane.no_worker_since_s

    def _decide(self, lane: Lane, ahead: list[Room], now_s: float) -> Place | Expire | None:
        """The action for a lane's first ticket. If it has to wait for room, that is added to `ahead`."""
        ticket = lane.tickets[0]
        outcome = self._planner.plan(ticket.demand, ticket.history, ticket.warm, now_s, ahead)
        if isinstance(outcome, Plan):
            lane.no_worker_since_s = None
            return Place(ticket, self._place(ticket, outcome))
        if isinstance(outcome, NoRoom):
            lane.no_worker_since_s = None
            if outcome.room:
                ahead.append(outcome.room)
            return None
        if lane.no_worker_since_s is None:
            lane.no_worker_since_s = now_s
        waited_s = now_s - max(lane.no_worker_since_s, ticket.queued_s)
        return Expire(ticket) if waited_s >= self._worker_wait_s else None

    def _place(self, ticket: Ticket, plan: Plan) -> Placement:
        placement = Placement(ticket, plan)
        self.running.add(placement)
        self.prefilling[placement] = None
        if plan.prefill.report.caches and plan.cached_tokens < placement.n_prompt:
            for key in ticket.prefix_keys[placement.done_tokens // PAGE_TOKENS :]:
                self._computing.setdefault(key, placement)
        return placement

    def _follows(self, ticket: Ticket) -> bool:
        """Takes the ticket out of its lane if it had better wait for an attempt that is computing its prefix."""
        if not self._computing or ticket.history.cold:
            return False
        keys = ticket.prefix_keys
        last = next((index for index in reversed(range(len(keys))) if keys[index] in self._computing), None)
        if last is None:
            return False
        leader, shared_tokens = (
            self._computing[keys[last]],
            min((last + 1) * PAGE_TOKENS, ticket.demand.prompt.n_tokens),
        )
        if leader.done_tokens > shared_tokens:
            ticket.warm[leader.plan.prefill.address] = shared_tokens
            return False
        self.withdraw(ticket)
        self._enter(ticket, leader.followers.setdefault(shared_tokens, Lane()))
        return True

    def _release_followers(self, leader: Placement, shared_tokens: int, holders: Sequence[WorkerView]) -> None:
        for ticket in leader.followers.pop(shared_tokens).tickets:
            ticket.warm.update({worker.address: shared_tokens for worker in holders})
            self._join(ticket)

    def _gains_by_moving(self, placement: Placement, now_s: float) -> bool:
        ticket, prefill = placement.ticket, placement.plan.prefill
        if placement.done_tokens == placement.n_prompt:
            return False
        placement.unclaim()
        staying_s = sum(prefill.prefill_cost_s(placement.done_tokens, placement.n_prompt, self._policy.max_gap_s))
        is_long = staying_s > _MIN_MOVE_GAIN_S
        other = self._planner.plan(ticket.demand, ticket.history, ticket.warm, now_s) if is_long else None
        placement.claim()
        if not isinstance(other, Plan) or other.prefill is prefill or any(c.unread for c in other.prefill.claims):
            return False
        return staying_s - other.first_token_s - other.stall_s > max(_MIN_MOVE_GAIN_S, _MIN_MOVE_SHARE * staying_s)
