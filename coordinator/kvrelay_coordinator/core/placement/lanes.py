"""The order of waiting tickets: by priority, then the least served caller, its least served request, and its job."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from kvrelay_coordinator.core.placement.tickets import Ticket

# Once a lane's oldest ticket has waited this long, it goes next whenever so many others have passed it.
_OVERDUE_S, _MOST_PASSES = 30.0, 7


class _Ranked(Protocol):
    @property
    def rank(self) -> tuple[float, ...]:
        """The lowest goes first. It may rise at any time, but never falls."""


class _Urgency(NamedTuple):
    priority: int
    lacks_turn: bool

    @property
    def rank(self) -> tuple[float, ...]:
        return self


class _Entry(NamedTuple):
    rank: tuple[float, ...]
    serial: int
    key: _Ranked


class _Branch:
    """Children in the order of their ranks as last seen. Since ranks only rise, only the first needs checking."""

    _serials = itertools.count()

    def __init__(self) -> None:
        self._sorted: list[_Entry] = []
        self._children: dict[_Ranked, tuple[_Entry, _Branch | None]] = {}

    def add(self, path: Sequence[_Ranked]) -> None:
        if path[0] not in self._children:
            self._insert(path[0], _Branch() if path[1:] else None)
        if child := self._children[path[0]][1]:
            child.add(path[1:])

    def remove(self, path: Sequence[_Ranked]) -> None:
        entry, child = self._children[path[0]]
        if child:
            child.remove(path[1:])
        if not (child and child._children):
            del self._sorted[bisect.bisect_left(self._sorted, entry)], self._children[path[0]]

    def first(self) -> Any:
        """The end of the lowest path."""
        while (entry := self._sorted[0]).rank != entry.key.rank:
            del self._sorted[0]
            self._insert(entry.key, self._children[entry.key][1])
        child = self._children[entry.key][1]
        return child.first() if child else entry.key

    def _insert(self, key: _Ranked, child: "_Branch | None") -> None:
        entry = _Entry(key.rank, next(self._serials), key)
        self._children[key] = entry, child
        bisect.insort(self._sorted, entry)


def _path(ticket: Ticket) -> tuple[_Ranked, ...]:
    urgency = _Urgency(ticket.demand.priority, not ticket.order.has_turn)
    return urgency, ticket.account.caller, ticket.account.request, ticket


class Head(NamedTuple):
    """A lane's next ticket. Heads sort in the order in which they are to be planned."""

    is_in_order: bool
    ranks: tuple[tuple[float, ...], ...]
    ticket: Ticket
    lane: "Lane"


class Lane:
    """Tickets that wait for the same thing."""

    def __init__(self) -> None:
        # Oldest first, each with the path under which it is filed.
        self.tickets: OrderedDict[Ticket, tuple[_Ranked, ...]] = OrderedDict()
        self.no_worker_since_s: float | None = None
        self._root = _Branch()
        # How many tickets the queue had placed when this lane's oldest became so.
        self._oldest_since = 0

    @property
    def oldest(self) -> Ticket:
        return next(iter(self.tickets))

    @property
    def first(self) -> Ticket:
        ticket: Ticket = self._root.first()
        return ticket

    def add(self, ticket: Ticket, n_placed: int) -> None:
        if not self.tickets:
            self._oldest_since = n_placed
        self.tickets[ticket] = _path(ticket)
        self._root.add(self.tickets[ticket])

    def remove(self, ticket: Ticket, n_placed: int) -> None:
        if ticket is self.oldest:
            self._oldest_since = n_placed
        self._root.remove(self.tickets.pop(ticket))

    def head(self, n_placed: int, now_s: float) -> Head:
        """The first ticket in order, or else the oldest if it is overdue. So no ticket waits for ever."""
        is_overdue = n_placed - self._oldest_since >= _MOST_PASSES and now_s - self.oldest.queued_s >= _OVERDUE_S
        ticket = self.oldest if is_overdue else self.first
        return Head(not is_overdue, tuple(key.rank for key in self.tickets[ticket]), ticket, self)
