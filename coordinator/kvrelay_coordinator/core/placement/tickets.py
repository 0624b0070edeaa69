"""A job's place in the queue, and then its slots on the workers."""

import math
from dataclasses import dataclass, field, replace

from kvrelay_coordinator.core.cluster.workers import Claim, WorkerView
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.lifecycle.history import History
from kvrelay_coordinator.core.lifecycle.plan import Plan, RouteReason
from kvrelay_coordinator.core.placement.shares import Account


@dataclass(eq=False)
class Order:
    """A job's standing in the queue, which it keeps from one attempt to the next. The queue writes the defaults."""

    request: int
    job: int
    # It has had a slot, so its request is never shed.
    has_begun: bool = False
    # It goes before others of its priority, whatever they have been served: it has lost its slot, or been promised one.
    has_turn: bool = False
    # The address of the worker that has its parked stream.
    parked_on: str = ""


@dataclass(eq=False)
class Ticket:
    """One wait of one job."""

    order: Order
    demand: Demand
    history: History = field(default_factory=History)
    # The queue writes the rest.
    queued_s: float = 0.0
    account: Account = field(init=False)
    # By address: the tokens of this prompt that a worker has just computed.
    warm: dict[str, int] = field(default_factory=dict)

    @property
    def rank(self) -> tuple[int, int]:
        return self.order.request, self.order.job

    @property
    def prefix_keys(self) -> list[bytes]:
        """Page keys that are the same for any two prompts that could share state, whichever workers they get."""
        return self.demand.prompt.under(self.demand.binding.weights.encode()).pages


class Placement:
    """A plan, and its claims on the workers until they are given back."""

    def __init__(self, ticket: Ticket, plan: Plan) -> None:
        demand = ticket.demand
        self.ticket, self.plan, self.n_prompt = ticket, plan, demand.prompt.n_tokens
        self.priority, self.accepted_tokens = demand.priority, demand.accepted_tokens
        cells = 0 if demand.pools else demand.n_tokens
        self.decode_claim = Claim(cells, decodes=demand.max_tokens > 0, priority=self.priority, has_started=False)
        self._prefill_claim = self.decode_claim
        if plan.hands_off:
            self._prefill_claim = Claim(self.n_prompt, decodes=False, priority=self.priority)
        # Set by whoever runs the attempt: it can be interrupted, and its stream can move with its state.
        self.is_interruptible = self.stream_movable = False
        # It is not parked before its answer has this length.
        self.safe_until_tokens = 0
        # When its stream's last move ended.
        self.settled_s = -math.inf
        # While its stream moves: the receiver, and the slot there.
        self.target: WorkerView | None = None
        self._target_claim = self.decode_claim
        self.claim()
        self.advance(plan.cached_tokens)

    @property
    def tokens_to_come(self) -> int:
        """The most that its answer may still grow."""
        return self.ticket.demand.max_tokens - self.accepted_tokens

    def claim(self) -> None:
        self.plan.decode.claims.add(self.decode_claim)
        self.plan.prefill.claims.add(self._prefill_claim)

    def unclaim(self) -> None:
        self.free_prefill_slot()
        self.end_move(moved=False)
        self.plan.decode.claims.discard(self.decode_claim)

    def workers(self) -> list[WorkerView]:
        """Those on which it holds a slot."""
        prefill, decode = self.plan.prefill, self.plan.decode
        is_sending = self._prefill_claim is not self.decode_claim and self._prefill_claim in prefill.claims
        return [decode, prefill] if is_sending else [decode]

    def advance(self, done_tokens: int) -> None:
        self.done_tokens, self._prefill_claim.unread = done_tokens, range(done_tokens, self.n_prompt)

    def generated(self, accepted_tokens: int) -> None:
        """Notes the answer's new length, and charges its caller and its request for it."""
        self.ticket.account.charge(accepted_tokens - self.accepted_tokens)
        self.accepted_tokens = accepted_tokens
        self.decode_claim.cells = self._target_claim.cells = self.ticket.demand.tokens_held(accepted_tokens)

    def free_prefill_slot(self) -> None:
        if self._prefill_claim is not self.decode_claim:
            self.plan.prefill.claims.discard(self._prefill_claim)

    def go_local(self) -> None:
        """Gives the prompt to the decode worker, after the prefill worker has refused it."""
        self.free_prefill_slot()
        self.plan = replace(self.plan, prefill=self.plan.decode, reason=RouteReason.NO_PREFILL_WORKER)
        self._prefill_claim = self.decode_claim
        self.advance(0)

    def begin_move(self, target: WorkerView) -> None:
        """Claims a slot on the receiver. From now on the stream counts as load there, and not on the sender."""
        self.target, self._target_claim = target, replace(self.decode_claim)
        target.claims.add(self._target_claim)
        self.decode_claim.decodes = False

    def end_move(self, *, moved: bool) -> None:
        """Gives back the slot that the stream is not in."""
        if self.target is None:
            return
        self.target.claims.discard(self._target_claim)
        if moved:
            self.plan.decode.claims.discard(self.decode_claim)
            self.target.claims.add(self.decode_claim)
            self.plan = replace(
                self.plan, decode=self.target, prefill=self.plan.prefill if self.plan.hands_off else self.target
            )
        self.target, self._target_claim, self.decode_claim.decodes = None, self.decode_claim, True

    def holders(self) -> list[WorkerView]:
        """The workers whose caches have the prompt once it is evaluated and handed off."""
        prefill, decode = self.plan.prefill, self.plan.decode
        return [w for w in (prefill, decode) if w.fingerprint == prefill.fingerprint and w.report.caches]
