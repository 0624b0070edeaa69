"""A job's place in the queue, and then its slots on the workers."""

import bisect
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvrelay_coordinator.core.cluster.workers import Claim, WorkerView
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.lifecycle.history import History
from kvrelay_coordinator.core.lifecycle.plan import Plan, RouteReason


class Order(NamedTuple):
    """The lowest goes first. A job keeps its order when it comes back for another attempt."""

    request: int
    job: int


@dataclass(eq=False)
class Ticket:
    """One wait of one job."""

    order: Order
    demand: Demand
    history: History = field(default_factory=History)
    # The queue writes the rest.
    queued_s: float = 0.0
    # By address: the tokens of this prompt that a worker has just computed for another job.
    warm: dict[str, int] = field(default_factory=dict)

    @property
    def prefix_keys(self) -> list[bytes]:
        """Page keys that are the same for any two prompts that could share state, whichever workers they get."""
        return self.demand.prompt.under(self.demand.binding.weights.encode()).pages


class Lane:
    """Tickets that wait for the same thing, in their order."""

    def __init__(self) -> None:
        self.tickets: list[Ticket] = []
        self.no_worker_since_s: float | None = None

    def add(self, ticket: Ticket) -> None:
        bisect.insort(self.tickets, ticket, key=lambda other: other.order)

    def remove(self, ticket: Ticket) -> None:
        del self.tickets[bisect.bisect_left(self.tickets, ticket.order, key=lambda other: other.order)]


class Placement:
    """A plan, and its claims on the workers until they are given back."""

    def __init__(self, ticket: Ticket, plan: Plan) -> None:
        self.ticket, self.plan, self.n_prompt = ticket, plan, ticket.demand.prompt.n_tokens
        self.decode_claim = Claim(ticket.demand.n_tokens, decodes=True)
        self._prefill_claim = Claim(self.n_prompt, decodes=False) if plan.hands_off else self.decode_claim
        # Set by whoever runs the attempt, once it could be interrupted to go on elsewhere.
        self.is_movable = False
        # The tickets that wait for this prefill, by the length of the prefix that they share with it.
        self.followers: dict[int, Lane] = {}
        self.claim()
        self.advance(plan.cached_tokens)

    def claim(self) -> None:
        self.plan.decode.claims.add(self.decode_claim)
        self.plan.prefill.claims.add(self._prefill_claim)

    def unclaim(self) -> None:
        self.free_prefill_slot()
        self.plan.decode.claims.discard(self.decode_claim)

    def advance(self, done_tokens: int) -> None:
        self.done_tokens, self._prefill_claim.unread = done_tokens, range(done_tokens, self.n_prompt)

    def free_prefill_slot(self) -> None:
        if self.plan.hands_off:
            self.plan.prefill.claims.discard(self._prefill_claim)

    def go_local(self) -> None:
        """Gives the prompt to the decode worker, after the prefill worker has refused it."""
        self.free_prefill_slot()
        self.plan = replace(self.plan, prefill=self.plan.decode, reason=RouteReason.NO_PREFILL_WORKER)
        self._prefill_claim = self.decode_claim
        self.advance(0)

    def holders(self) -> list[WorkerView]:
        """The workers whose caches have the prompt once it is evaluated and handed off."""
        prefill, decode = self.plan.prefill, self.plan.decode
        return [w for w in (prefill, decode) if w.fingerprint == prefill.fingerprint and w.report.caches]
