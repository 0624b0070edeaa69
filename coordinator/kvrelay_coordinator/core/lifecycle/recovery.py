"""What the next attempt does differently, and when there is none. Every cause of failure comes through here."""

from collections import Counter

from kvrelay.errors import AttemptsExhaustedError, InvalidRequestError
from kvrelay_common.faults import Reason
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.attempt import Abort, Phase, Side
from kvrelay_coordinator.core.placement.need import Need
from kvrelay_coordinator.core.placement.planner import Plan

_BLAMELESS = {
    Reason.BUSY,
    Reason.PREEMPTED,
    Reason.REBALANCED,
    Reason.DRAINING,
    Reason.NEIGHBOUR_RESET,
    Reason.SLOW_READER,
}
# The request itself could be the cause of these, and each costs other requests too.
_HARMFUL = {Reason.DECODE_LOST, Reason.PREFILL_LOST, Reason.ENGINE_FAILED, Reason.NON_FINITE_LOGITS}
_NON_FINITE = {Reason.NON_FINITE_LOGITS, Reason.NON_FINITE_STATE}
_HANDOFF_TRIES = 3
_TOTAL_FAILURES_FACTOR = 4
# A refusal means that our picture of the worker was stale. Its next report will be better.
_REFUSAL_PAUSE_S = 0.05


class Recovery:
    def __init__(self, need: Need, max_failures: int) -> None:
        self._need, self._max_failures = need, max_failures
        self._failed_handoffs = self._failures = self._failures_in_a_row = 0
        self._accepted_at_failure = need.accepted_tokens

    def after(self, abort: Abort, plan: Plan, now_s: float) -> bool:
        """Updates the need and the workers' standing. Returns whether the prompt's cached pages must be evicted.

        Raises the request's final error when it is to stop.
        """
        need, reason = self._need, abort.fault.reason
        worker = plan.prefill if abort.side is Side.PREFILL and plan.prefill else plan.decode
        if reason is Reason.GRAMMAR_FAILED:
            raise InvalidRequestError(abort.fault.detail, field="response_format")
        if reason is Reason.BAD_IMAGE:
            raise InvalidRequestError(abort.fault.detail, field="messages")
        if abort.phase is Phase.LEASING or reason is Reason.BUSY:
            worker.full_until_s = now_s + _REFUSAL_PAUSE_S
        if reason in _BLAMELESS:
            return False
        if reason in _HARMFUL or abort.phase is not Phase.HANDING_OFF:
            # Non-finite logits may come from a cache, or from either worker. Only a cold run's point to the workers.
            if reason is not Reason.NON_FINITE_LOGITS:
                self._avoid(plan, worker, now_s)
            elif need.cold:
                for suspect in filter(None, (plan.decode, plan.prefill)):
                    self._avoid(plan, suspect, now_s)
            self._count(abort)
        elif plan.prefill:
            plan.prefill.link_to(plan.decode).failed(now_s)
            self._failed_handoffs += 1
            need.resend_from = plan.prefill.address
            if self._failed_handoffs > 1:
                need.avoid_prefill.add(plan.prefill.address)
                need.decode_failures[plan.decode.address] |= 1  # it may be the receiver, but that is only a guess
            need.local_only = self._failed_handoffs >= _HANDOFF_TRIES
        need.cold |= reason in _NON_FINITE
        # A resend that fails as well may be resending a damaged page.
        return reason in _NON_FINITE or (reason is Reason.BAD_CHECKSUM and self._failed_handoffs > 1)

    def _avoid(self, plan: Plan, worker: WorkerView, now_s: float) -> None:
        worker.backoff.failed(now_s)
        if worker is plan.decode:
            self._need.decode_failures[worker.address] += 1
        else:
            self._need.avoid_prefill.add(worker.address)

    def _count(self, abort: Abort) -> None:
        self._failures += 1
        if self._need.accepted_tokens > self._accepted_at_failure:
            self._accepted_at_failure, self._failures_in_a_row = self._need.accepted_tokens, 0
            self._need.decode_failures = Counter(dict.fromkeys(self._need.decode_failures, 1))
        # Without a lease, the worker was gone before it saw this request.
        self._failures_in_a_row += abort.phase is not Phase.LEASING
        if (
            self._failures_in_a_row >= self._max_failures
            or self._failures >= self._max_failures * _TOTAL_FAILURES_FACTOR
        ):
            raise AttemptsExhaustedError(f"stopped after {self._failures} failed attempts; the last: {abort.fault}")

    @staticmethod
    def succeeded(plan: Plan, *, handed_off: bool) -> None:
        plan.decode.backoff.succeeded()
        if plan.prefill and handed_off:
            plan.prefill.backoff.succeeded()
            plan.prefill.link_backoffs.pop(plan.decode.address, None)
