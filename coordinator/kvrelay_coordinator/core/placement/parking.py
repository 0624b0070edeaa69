"""Finds the attempt that gives up its slot for a ticket that has no room. A parked job waits, and then goes on."""

import itertools
from collections.abc import Iterator

from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.placement.candidates import Room
from kvrelay_coordinator.core.placement.tickets import Placement, Ticket

# Of the attempts that could make room, the youngest so many are compared.
_COMPARED = 32
# A ticket waits this long for a slot to come free by itself before it parks an equally urgent job.
_PATIENCE_S = 1.0


def _holds_more_than_its_share(placement: Placement, ticket: Ticket) -> bool:
    """With two slots more, it still has as many once one has changed hands. So the slot is never taken back."""
    theirs, ours = placement.ticket.account, ticket.account
    if theirs.caller is not ours.caller:
        return theirs.tier is ours.tier and theirs.caller.n_running >= ours.caller.n_running + 2
    return theirs.request.n_running >= ours.request.n_running + 2


class Parking:
    """Keeps the running attempts by priority. One attempt at a time is parked for each ticket."""

    def __init__(self) -> None:
        # Each in the order of placement.
        self._by_priority: dict[int, dict[Placement, None]] = {}
        # The attempts that have been told to park, and for whom.
        self._leaving: dict[Placement, Ticket] = {}

    def placed(self, placement: Placement) -> None:
        self._by_priority.setdefault(placement.priority, {})[placement] = None

    def freed(self, placement: Placement) -> None:
        self._leaving.pop(placement, None)
        del self._by_priority[placement.priority][placement]
        if not self._by_priority[placement.priority]:
            del self._by_priority[placement.priority]

    def is_parking_for(self, ticket: Ticket) -> bool:
        return ticket in self._leaving.values()

    def for_urgency(self, ticket: Ticket, room: Room) -> Placement | None:
        """Parks the least urgent attempt that is in the ticket's way, if it is less urgent than the ticket."""
        for priority in sorted((each for each in self._by_priority if each > room.priority), reverse=True):
            if victim := self._choose(reversed(self._by_priority[priority]), ticket, room):
                return victim
        return None

    def for_fairness(self, ticket: Ticket, room: Room, now_s: float) -> Placement | None:
        """Parks an attempt of a caller, or of a request of the same caller, that holds more slots than the ticket's."""
        if now_s - ticket.queued_s < _PATIENCE_S:
            return None
        equals = reversed(self._by_priority.get(ticket.demand.priority, {}))
        victim = self._choose((each for each in equals if _holds_more_than_its_share(each, ticket)), ticket, room)
        if victim:
            victim.ticket.order.has_turn, ticket.order.has_turn = False, True
        return victim

    def _choose(self, placements: Iterator[Placement], ticket: Ticket, room: Room) -> Placement | None:
        """The one with the least work done: at best a prompt that is still waiting on its worker."""
        is_wanted: dict[WorkerView, bool] = {}

        def is_in_the_way(placement: Placement) -> bool:
            if not placement.is_interruptible or placement.accepted_tokens < placement.safe_until_tokens:
                return False
            for worker in placement.workers():
                if worker not in is_wanted:
                    is_wanted[worker] = room.could_be_made_on(worker, placement.priority)
            return placement.target is None and any(is_wanted[worker] for worker in placement.workers())

        victim = min(
            itertools.islice(filter(is_in_the_way, placements), _COMPARED),
            key=lambda placement: placement.done_tokens + placement.accepted_tokens,
            default=None,
        )
        if victim:
            victim.is_interruptible = False
            victim.ticket.order.parked_on = victim.plan.decode.address if victim.decode_claim.has_started else ""
            self._leaving[victim] = ticket
        return victim
