"""Placement's last stage: names why a candidate won, and the fallback if a healthy cluster would have done better."""

from collections.abc import Sequence

from kvrelay_common.faults import Fault, Reason
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.plan import RouteReason
from kvrelay_coordinator.core.placement.eligibility import Eligibility
from kvrelay_coordinator.core.placement.policy import SHORT_TOKENS, Candidate


def explain(
    best: Candidate, candidates: Sequence[Candidate], rules: Eligibility, directory: Directory
) -> tuple[RouteReason, Fault | None]:
    reason = _why_handoff(best, rules) if best.hands_off else _why_local(best, candidates, rules)
    fallback = None
    if reason is RouteReason.NO_DECODE_WORKER:
        fallback = Fault(Reason.DECODE_UNAVAILABLE, "no decode worker is ready, so a prefill worker answers")
    elif reason is RouteReason.NO_PREFILL_WORKER:
        fallback = _why_no_sender(best.decode, rules, directory)
    return RouteReason.MOVED if rules.now_s < rules.history.moving_until_s else reason, fallback


def _why_handoff(best: Candidate, rules: Eligibility) -> RouteReason:
    if not rules.can_prefill(best.decode):
        return RouteReason.NEEDS_PROJECTOR
    if rules.is_capped(best.decode):
        return RouteReason.PREFILL_CAP
    if rules.policy.handoff_reason:
        return rules.policy.handoff_reason
    if not rules.may_prefill_locally(best.decode):
        return RouteReason.PINNED_ROLES
    local_s, local_stall_s = rules.estimates.prefill_cost_s(best.decode)
    if best.first_token_s < local_s:
        return RouteReason.HANDOFF_IS_SOONER
    return RouteReason.SPARES_STREAMS if local_stall_s else RouteReason.PREFILL_ROLE


def _why_local(best: Candidate, candidates: Sequence[Candidate], rules: Eligibility) -> RouteReason:
    is_prefill_role = best.decode.role == "prefill"
    if is_prefill_role and not rules.has_decode_role:
        return RouteReason.NO_DECODE_WORKER
    if is_prefill_role and (best.decode.profile.pinned or not rules.policy.crosses_roles):
        return RouteReason.ONLY_PREFILL_WORKER
    if rules.history.handoffs_failed:
        return RouteReason.HANDOFFS_FAILED
    if not (rules.policy.hands_off and rules.demand.may_hand_off):
        return RouteReason.ROUTE_LOCAL
    if is_prefill_role:
        return RouteReason.DECODE_WORKERS_BUSIER
    if best.is_short and not rules.policy.hands_off_short:
        return RouteReason.SHORT_PROMPT if rules.demand.prompt.n_tokens < SHORT_TOKENS else RouteReason.CACHED
    if any(other.hands_off and other.decode is best.decode for other in candidates):
        return RouteReason.LOCAL_IS_SOONER
    return RouteReason.NO_PREFILL_WORKER


def _why_no_sender(decode: WorkerView, rules: Eligibility, directory: Directory) -> Fault | None:
    """None where the cluster is not meant to hand this prompt off, or is merely busy."""
    must_hand_off = rules.policy.handoff_reason is not None
    if rules.has_sender(decode):
        return Fault(Reason.PREFILL_BUSY, "every prefill worker is full") if must_hand_off else None
    roles = ("prefill", "both") if must_hand_off else ("prefill",)
    senders = [w for group in directory.groups() if group[0].role in roles for w in group if w is not decode]
    if partners := [worker for worker in senders if decode.takes_state_of(worker)]:
        if not must_hand_off and all(worker.ready and rules.is_capped(worker) for worker in partners):
            return None  # as the operator asked
        return Fault(Reason.PREFILL_UNAVAILABLE, "every prefill worker is down, failing or too small")
    if any(worker.ready and (worker.model == decode.model or must_hand_off) for worker in senders):
        return Fault(Reason.FINGERPRINT_MISMATCH, "no prefill worker has this decode worker's fingerprint")
    return Fault(Reason.PREFILL_UNAVAILABLE, "the model has no prefill worker") if must_hand_off else None
