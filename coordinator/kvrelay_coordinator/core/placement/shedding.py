"""Decides who is refused when the queue is full: the least urgent, and of those the caller with the most waiting."""

from collections.abc import Iterator

from kvrelay_coordinator.core.placement.shares import Account, Share, Shares
from kvrelay_coordinator.core.placement.tickets import Ticket

# Requests that have begun are never shed. With them, the queue may grow to this many times its bound.
_MOST_OVERFILL = 2


class Shedder:
    """Knows the requests that have not begun, since only those may be shed."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        # By the request's share.
        self._unbegun: dict[Share, dict[Ticket, None]] = {}

    def added(self, ticket: Ticket) -> None:
        request = ticket.account.request
        if ticket.order.has_begun or ticket.demand.accepted_tokens:
            self._unbegun.pop(request, None)
        elif request in self._unbegun or request.n_waiting + request.n_running == 1:
            self._unbegun.setdefault(request, {})[ticket] = None

    def placed(self, ticket: Ticket) -> None:
        self._unbegun.pop(ticket.account.request, None)

    def withdrawn(self, ticket: Ticket) -> None:
        if tickets := self._unbegun.get(ticket.account.request):
            del tickets[ticket]
            if not tickets:
                del self._unbegun[ticket.account.request]

    def room_for(self, newcomer: Ticket, n_others: int, bound: int) -> list[Ticket] | None:
        """The tickets to shed so that a request that has joined `n_others` may stay. None if it has to go itself."""
        if n_others < bound:
            return []
        if self._n_as_deserving(newcomer) >= bound:
            return None
        shed: list[Ticket] = []
        for request in self._less_deserving(newcomer):
            shed += self._unbegun[request]
            if n_others - len(shed) < bound:
                break
        return shed if n_others - len(shed) < _MOST_OVERFILL * bound else None

    def _n_as_deserving(self, newcomer: Ticket) -> int:
        """The other jobs that are more urgent, and of the equally urgent as many of each caller as its own has."""
        priority, (_, own, request) = newcomer.demand.priority, newcomer.account
        count = -request.n_waiting
        for name, tier in self._shares.tiers.items():
            if name.priority < priority:
                count += tier.n_waiting
            elif name.priority == priority:
                count += sum(min(caller.n_waiting, own.n_waiting) for caller in tier.members.values())
        return count

    def _less_deserving(self, newcomer: Ticket) -> Iterator[Share]:
        """The requests that may be shed for it, the first to go first."""
        priority, account = newcomer.demand.priority, newcomer.account
        for name in sorted((name for name in self._shares.tiers if name.priority >= priority), reverse=True):
            yield from self._excess(self._shares.tiers[name], account if name.priority == priority else None)

    def _excess(self, tier: Share, equal: Account | None) -> Iterator[Share]:
        n_kept = equal.caller.n_waiting if equal else 0
        for caller in sorted(tier.members.values(), key=lambda share: (share.n_waiting, share.number), reverse=True):
            n_left = caller.n_waiting
            for request in reversed(caller.members.values()):
                if n_left <= n_kept:
                    break
                if request in self._unbegun:
                    n_left -= request.n_waiting
                    yield request
