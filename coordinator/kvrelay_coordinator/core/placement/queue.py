"""The jobs that wait for a slot, and the slots of those that have one. It returns actions, and calls nobody.

Tickets that the same workers may serve wait in one lane, and only a lane's first ticket is planned. So a dispatch costs
as much as there are kinds of ticket, however many wait.
"""

import heapq
from collections.abc import Container, Hashable, Iterable
from typing import NamedTuple

from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.plan import Plan
from kvrelay_coordinator.core.placement.candidates import Room
from kvrelay_coordinator.core.placement.lanes import Head, Lane
from kvrelay_coordinator.core.placement.parking import Parking
from kvrelay_coordinator.core.placement.planner import NoRoom, Planner
from kvrelay_coordinator.core.placement.policy import SHORT_TOKENS, Policy
from kvrelay_coordinator.core.placement.prefixes import Prefixes
from kvrelay_coordinator.core.placement.rebalancing import Rebalancer
from kvrelay_coordinator.core.placement.shares import Shares
from kvrelay_coordinator.core.placement.shedding import Shedder
from kvrelay_coordinator.core.placement.tickets import Placement, Ticket

# What a slot is charged beside the prompt's uncached tokens, so that slots that are free together are shared out.
_SLOT_TOKENS = 16
# An overdue job is not parked before it has this many more tokens.
_OVERDUE_TOKENS = 64


class Place(NamedTuple):
    """Start the ticket's attempt. Its slots are claimed until `Queue.free`."""

    ticket: Ticket
    placement: Placement


class Expire(NamedTuple):
    """Fail the ticket's job: it has been without an eligible worker for too long."""

    ticket: Ticket


class Shed(NamedTuple):
    """Fail the ticket's job: the queue is full, and a more deserving one has taken its place."""

    ticket: Ticket


class Park(NamedTuple):
    """End the attempt, leaving its state in the cache, and queue its job again."""

    placement: Placement


class MovePrefill(NamedTuple):
    """End the attempt, so that its next one is placed elsewhere."""

    placement: Placement


class MoveStream(NamedTuple):
    """Hand the running stream to the target, whose slot is claimed until `Queue.move_ended`."""

    placement: Placement
    target: WorkerView


Action = Place | Expire | Shed | Park | MovePrefill | MoveStream


class Queue:
    """Places tickets in their order. A ticket passes an earlier one only to workers that it is not waiting for."""

    def __init__(self, directory: Directory, policy: Policy, worker_wait_s: float) -> None:
        self._directory, self._worker_wait_s = directory, worker_wait_s
        self._planner, self._shares = Planner(directory, policy), Shares()
        self._rebalancer = Rebalancer(directory, policy, self._planner)
        self._shedder, self._parking, self._prefixes = Shedder(self._shares), Parking(), Prefixes()
        # A ticket has no lane while it waits for another's prefill.
        self.waiting: dict[Ticket, Lane | None] = {}
        self.running: set[Placement] = set()
        # In the order of their placement.
        self.prefilling: dict[Placement, None] = {}
        self._lanes: dict[Hashable, Lane] = {}
        self._revision, self._n_placed = directory.revision, 0
        # The tickets that the last dispatch found no room for.
        self._blocked: dict[Ticket, Room] = {}

    @property
    def needs_ticks(self) -> bool:
        """Whether `dispatch` or `rebalance` may come to act with no other event."""
        return bool(self.waiting or self.prefilling or self._rebalancer.has_streams)

    # Tickets.

    def add(self, ticket: Ticket, now_s: float) -> None:
        ticket.queued_s, ticket.account = now_s, self._shares.open(ticket.demand, ticket.order.request)
        if ticket.order.parked_on:
            ticket.warm[ticket.order.parked_on] = ticket.demand.prompt.n_tokens
        self._shedder.added(ticket)
        self._join([ticket])

    def withdraw(self, ticket: Ticket) -> None:
        if ticket in self.waiting:
            self._take_out(ticket)
            self._shedder.withdrawn(ticket)
            self._shares.count(ticket.account, waiting=-1)

    def shed_for(self, newcomer: Ticket, bound: int) -> list[Shed] | None:
        """Makes room for the request of a ticket that has just joined. None if that request has to be refused."""
        tickets = self._shedder.room_for(newcomer, len(self.waiting) - newcomer.account.request.n_waiting, bound)
        for ticket in tickets or ():
            self.withdraw(ticket)
        return None if tickets is None else list(map(Shed, tickets))

    def dispatch(self, now_s: float, loading: Container[str] = ()) -> list[Place | Expire | Park]:
        """Takes out the tickets that can be placed now or have waited too long for a worker, and parks for the rest.

        The wait for a model that a host is `loading` does not count.
        """
        self._tidy_lanes()
        actions: list[Place | Expire | Park] = []
        blocked: dict[Ticket, Room] = {}
        heads = [lane.head(self._n_placed, now_s) for lane in self._lanes.values()]
        heapq.heapify(heads)
        while heads:
            head = heapq.heappop(heads)
            lane = head.lane
            # A placement may have changed the order.
            if head == lane.head(self._n_placed, now_s):
                if self._prefixes.follow(head.ticket):
                    lane.remove(head.ticket, self._n_placed)
                    self.waiting[head.ticket] = None
                elif action := self._decide(head, blocked, loading, now_s):
                    actions.append(action)
                else:
                    continue
            if lane.tickets:
                heapq.heappush(heads, lane.head(self._n_placed, now_s))
        # A search takes time, so a ticket gets one at once, and any more from `rebalance`.
        for ticket, room in blocked.items():
            if ticket not in self._blocked and (victim := self._parking.for_urgency(ticket, room)):
                actions.append(Park(victim))
        self._blocked = blocked
        return actions

    def rebalance(self, now_s: float) -> list[Park | MovePrefill | MoveStream]:
        """Parks and moves running work where that pays. Call it several times a second, right after `dispatch`."""
        actions: list[Park | MovePrefill | MoveStream] = [*self._moves(self._rebalancer.evacuate(now_s))]
        for ticket, room in self._blocked.items():
            if ticket in self.waiting and not self._parking.is_parking_for(ticket):
                victim = self._parking.for_urgency(ticket, room) or self._parking.for_fairness(ticket, room, now_s)
                if victim:
                    actions.append(Park(victim))
                    self._take_out(ticket)  # it may have been promised the slot
                    self._join([ticket])
        if placement := self._rebalancer.prefill_to_move(self.prefilling, now_s):
            return [*actions, MovePrefill(placement)]
        return [*actions, *self._moves(self._rebalancer.move_streams(now_s))]

    # Placements.

    def advance(self, placement: Placement, done_tokens: int) -> None:
        """Notes that the attempt has evaluated this much of its prompt."""
        placement.advance(done_tokens)
        self._join(self._prefixes.advanced(placement))

    def prefilled(self, placement: Placement, *, whole: bool) -> None:
        """Notes that the attempt computes no more of its prompt."""
        if placement in self.prefilling:
            del self.prefilling[placement]
            if whole:
                placement.advance(placement.n_prompt)
                placement.decode_claim.has_started = True
            self._join(self._prefixes.ended(placement, whole=whole))

    def streaming(self, placement: Placement, *, movable: bool) -> None:
        """Notes the attempt's first token, and whether its stream could move with its state."""
        placement.stream_movable = movable
        self._rebalancer.add(placement)

    def evacuate(self, placement: Placement, now_s: float) -> list[MoveStream]:
        """Moves a stream that has to leave its worker: now, or in a later `rebalance` once there is room."""
        self._rebalancer.must_leave(placement)
        return self._moves(self._rebalancer.evacuate(now_s))

    def move_ended(self, placement: Placement, now_s: float, *, moved: bool) -> None:
        self._rebalancer.move_ended(placement, now_s, moved=moved)

    def free(self, placement: Placement) -> None:
        if placement in self.running:
            self.running.remove(placement)
            self.prefilled(placement, whole=False)
            self._rebalancer.remove(placement)
            self._parking.freed(placement)
            self._shares.count(placement.ticket.account, running=-1)
            placement.unclaim()

    @staticmethod
    def _moves(placements: Iterable[Placement]) -> list[MoveStream]:
        return [MoveStream(placement, placement.target) for placement in placements if placement.target]

    def _join(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            if (kind := self._kind(ticket)) not in self._lanes:
                self._lanes[kind] = Lane()
            self._lanes[kind].add(ticket, self._n_placed)
            self.waiting[ticket] = self._lanes[kind]

    def _take_out(self, ticket: Ticket) -> None:
        if lane := self.waiting.pop(ticket):
            lane.remove(ticket, self._n_placed)
        else:
            self._prefixes.withdraw(ticket)

    def _kind(self, ticket: Ticket) -> Hashable:
        """Everything about a ticket that eligibility depends on. Of the caches, only whether they have most of it."""
        demand, history, directory = ticket.demand, ticket.history, self._directory
        n_prompt = demand.prompt.n_tokens
        fingerprints = {group[0].fingerprint for group in directory.groups() if demand.binding.covers(group[0])}
        cached_tokens = max((directory.holders(demand.prompt.under(each))[0] for each in fingerprints), default=0)
        return (
            (demand.binding, demand.fingerprint, demand.projector, demand.features, demand.may_hand_off, demand.pools),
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
            self._join(sorted((t for lane in lanes.values() for t in lane.tickets), key=lambda t: t.queued_s))
            for lane in (lane for lane in lanes.values() if lane.no_worker_since_s is not None):
                for new_lane in filter(None, map(self.waiting.get, lane.tickets)):
                    new_lane.no_worker_since_s = lane.no_worker_since_s

    def _decide(
        self, head: Head, blocked: dict[Ticket, Room], loading: Container[str], now_s: float
    ) -> Place | Expire | None:
        """The action for a lane's first ticket. If it has to wait for room, it is added to `blocked`."""
        ticket, lane = head.ticket, head.lane
        outcome = self._planner.plan(
            ticket.demand, ticket.history, ticket.warm, now_s, list(blocked.values()), is_overdue=not head.is_in_order
        )
        if isinstance(outcome, Plan):
            lane.no_worker_since_s = None
            return Place(ticket, self._place(head, outcome))
        if isinstance(outcome, NoRoom):
            lane.no_worker_since_s = None
            if outcome.room:
                # An overdue ticket holds up its lane, so it may park whatever the lane's first could.
                blocked[ticket], outcome.room.priority = outcome.room, lane.first.demand.priority
            return None
        if ticket.demand.binding.model in loading:
            lane.no_worker_since_s = None
            return None
        if lane.no_worker_since_s is None:
            lane.no_worker_since_s = now_s
        oldest = lane.oldest
        if now_s - max(lane.no_worker_since_s, oldest.queued_s) < self._worker_wait_s:
            return None
        self.withdraw(oldest)
        return Expire(oldest)

    def _place(self, head: Head, plan: Plan) -> Placement:
        ticket, order = head.ticket, head.ticket.order
        placement = Placement(ticket, plan)
        self._n_placed += 1
        self._take_out(ticket)
        self._shedder.placed(ticket)
        self._shares.count(ticket.account, waiting=-1, running=1)
        if not head.is_in_order:
            placement.safe_until_tokens = placement.accepted_tokens + _OVERDUE_TOKENS
        elif not order.has_turn:
            ticket.account.set_level()
        ticket.account.charge(_SLOT_TOKENS + (0 if order.has_begun else placement.n_prompt - plan.cached_tokens))
        order.has_begun, order.has_turn, order.parked_on = True, True, ""
        self.running.add(placement)
        self.prefilling[placement] = None
        self._parking.placed(placement)
        self._prefixes.lead(placement)
        return placement
