"""Chooses the workers for one attempt, in four stages: eligibility, candidates, the policy's rank, and a reason."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.lifecycle.attempt import Side
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.lifecycle.history import History
from kvrelay_coordinator.core.lifecycle.plan import Plan, RouteReason
from kvrelay_coordinator.core.placement.candidates import Room, find_candidates
from kvrelay_coordinator.core.placement.eligibility import Eligibility
from kvrelay_coordinator.core.placement.estimates import Estimates
from kvrelay_coordinator.core.placement.policy import Candidate, Policy
from kvrelay_coordinator.core.placement.reasons import explain


class NoWorker(NamedTuple):
    """No worker that is up may serve the job."""


class NoRoom(NamedTuple):
    """The workers that may serve the job are full."""

    # What it keeps later jobs from. None for a job that names its workers, which holds up no other.
    room: Room | None


class Planner:
    """Plans against the directory as it is now. It claims nothing: the queue does."""

    def __init__(self, directory: Directory, policy: Policy) -> None:
        self._directory, self._policy = directory, policy
        self._random = random.Random(0)

    def rules(self, demand: Demand, history: History, warm: Mapping[str, int], now_s: float) -> Eligibility:
        estimates = Estimates(demand, history, warm, self._policy.budget, now_s)
        rules = Eligibility(demand, history, self._directory, estimates, self._policy, now_s)
        estimates.find_holders(self._directory, rules.groups)
        return rules

    def plan(
        self,
        demand: Demand,
        history: History,
        warm: Mapping[str, int],
        now_s: float,
        ahead: Sequence[Room] = (),
        *,
        is_overdue: bool = False,
    ) -> Plan | NoWorker | NoRoom:
        """The best plan for a job, or what it has to wait for. `ahead` is what the jobs before it wait for."""
        rules = self.rules(demand, history, warm, now_s)
        room = Room(rules, ahead, is_overdue=is_overdue)
        if demand.decode_worker:
            return _as_named(rules, room)
        if not rules.is_servable:
            return NoWorker()
        candidates = find_candidates(rules, room, self._directory, self._random.random())
        if not candidates:
            return NoRoom(room)
        best = min(candidates, key=lambda candidate: self._rank(candidate, demand, history))
        reason, fallback = explain(best, candidates, rules, self._directory)
        reuse = rules.estimates.reuse(best.prefill)
        # Images are large, so they go only to the worker that is meant to read them.
        is_alike = best.prefill.fingerprint == best.decode.fingerprint and not demand.projector
        return Plan(
            prefill=best.prefill,
            decode=best.decode,
            reason=reason,
            first_token_s=best.first_token_s,
            stall_s=best.stall_s,
            cached_tokens=reuse.cached_tokens,
            source=reuse.source,
            fallback=fallback,
            may_go_local=not best.hands_off or (is_alike and rules.may_prefill_locally(best.decode)),
        )

    def _rank(self, candidate: Candidate, demand: Demand, history: History) -> tuple[float, ...]:
        """Under any policy, a worker ranks last if it has failed the job or if the answer may outgrow it."""
        may_outgrow = demand.most_tokens > candidate.decode.context_tokens
        return (
            history.strikes_against(Side.DECODE, candidate.decode),
            may_outgrow,
            *self._policy.rank(candidate, demand),
        )


def _as_named(rules: Eligibility, room: Room) -> Plan | NoWorker | NoRoom:
    """A request that names its workers overrides roles, caps and the policy, but not what a worker is able to do."""
    demand, by_id = rules.demand, {worker.id: worker for group in rules.groups for worker in group if worker.ready}
    decode = by_id.get(demand.decode_worker)
    prefill = (
        by_id.get(demand.prefill_worker) if demand.prefill_worker and not rules.history.handoffs_failed else decode
    )
    if not (decode and prefill and rules.can_decode(decode) and rules.can_prefill(prefill)):
        return NoWorker()
    if not decode.takes_state_of(prefill):
        return NoWorker()
    if not (room.to_decode(decode) and room.to_prefill(prefill)):
        return NoRoom(None)
    prefill_s, stall_s = rules.estimates.prefill_cost_s(prefill)
    return Plan(
        prefill=prefill,
        decode=decode,
        reason=RouteReason.NAMED,
        first_token_s=prefill_s,
        stall_s=stall_s,
        may_go_local=prefill is decode,
    )
