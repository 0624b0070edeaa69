"""Lets a ticket wait for the attempt that is computing its prefix, so that the prefix is computed once."""

from collections.abc import Sequence

from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.placement.estimates import uses_cache
from kvrelay_coordinator.core.placement.tickets import Placement, Ticket


class Prefixes:
    """The pages that attempts are computing, and the tickets that follow those attempts."""

    def __init__(self) -> None:
        # By a page's prefix key.
        self._computing: dict[bytes, Placement] = {}
        # By the leader, and then by the length of the prefix that they share with it.
        self._followers: dict[Placement, dict[int, dict[Ticket, None]]] = {}
        self._following: dict[Ticket, dict[Ticket, None]] = {}

    def lead(self, placement: Placement) -> None:
        plan = placement.plan
        if plan.prefill.report.caches and plan.cached_tokens < placement.n_prompt and not placement.ticket.demand.pools:
            self._followers[placement] = {}
            for key in placement.ticket.prefix_keys[placement.done_tokens // PAGE_TOKENS :]:
                self._computing.setdefault(key, placement)

    def follow(self, ticket: Ticket) -> bool:
        """Keeps the ticket if it had better wait. It never waits for a less urgent job, which may be put last."""
        if not self._computing or not uses_cache(ticket.demand, ticket.history):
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
        if leader.priority > ticket.demand.priority:
            return False
        followers = self._following[ticket] = self._followers[leader].setdefault(shared_tokens, {})
        followers[ticket] = None
        return True

    def withdraw(self, ticket: Ticket) -> None:
        del self._following.pop(ticket)[ticket]

    def advanced(self, leader: Placement) -> list[Ticket]:
        """Lets go of the tickets whose pages are done, and a chunk more: a checkpoint to share often lies in that."""
        counts = [count for count in self._followers.get(leader, ()) if count < leader.done_tokens]
        return self._release(leader, counts, [leader.plan.prefill])

    def ended(self, leader: Placement, *, whole: bool) -> list[Ticket]:
        """Lets go of all its followers."""
        if leader not in self._followers:
            return []
        for key in leader.ticket.prefix_keys:
            if self._computing.get(key) is leader:
                del self._computing[key]
        released = self._release(leader, list(self._followers[leader]), leader.holders() if whole else [])
        del self._followers[leader]
        return released

    def _release(self, leader: Placement, counts: Sequence[int], holders: Sequence[WorkerView]) -> list[Ticket]:
        released = []
        for shared_tokens in counts:
            for ticket in self._followers[leader].pop(shared_tokens):
                ticket.warm.update({worker.address: shared_tokens for worker in holders})
                del self._following[ticket]
                released.append(ticket)
        return released
