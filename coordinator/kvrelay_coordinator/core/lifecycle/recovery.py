"""What the next attempt does differently, and when there is none. Every cause of failure comes through here."""

from kvrelay.errors import AttemptsExhaustedError, InvalidRequestError
from kvrelay_common.faults import Reason
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.attempt import Abort, Phase, Side
from kvrelay_coordinator.core.lifecycle.history import STRIKES_TO_AVOID, History, Strike
from kvrelay_coordinator.core.lifecycle.plan import Plan

# The request cannot go on anywhere. With the field that is at fault.
_FINAL = {Reason.GRAMMAR_FAILED: "response_format", Reason.BAD_IMAGE: "messages"}
_BLAMELESS = {
    Reason.BUSY,
    Reason.PREEMPTED,
    Reason.REBALANCED,
    Reason.DRAINING,
    Reason.MODEL_CHANGED,
    Reason.NEIGHBOUR_RESET,
    Reason.SLOW_READER,
}
# The request itself could be the cause of these, and each costs other requests too.
_HARMFUL = {Reason.DECODE_LOST, Reason.PREFILL_LOST, Reason.ENGINE_FAILED, Reason.LENDER_LOST, Reason.NON_FINITE_LOGITS}
_NON_FINITE = {Reason.NON_FINITE_LOGITS, Reason.NON_FINITE_STATE}
_HANDOFF_TRIES = 3
_TOTAL_FAILURES_FACTOR = 4
# A refusal means that our picture of the worker was stale. Its next report will be better.
_REFUSAL_PAUSE_S = 0.05
# The worker that a prefill moves to may refuse at first, as it still holds the slot of the interrupted attempt.
_MOVE_PATIENCE_S = 2.0


class Recovery:
    """Turns a job's failed attempts into its History, and into backoffs for the workers and links at fault."""

    def __init__(self, max_failures: int) -> None:
        self.history = History()
        self._max_failures = max_failures
        self._failed_handoffs = self._failures = self._failures_in_a_row = self._accepted_at_failure = 0

    def after(self, abort: Abort, plan: Plan, accepted_tokens: int, now_s: float) -> bool:
        """Learns from one failed attempt, and returns whether the prompt's cached pages must be evicted.

        Raises the request's final error when there is to be no other attempt.
        """
        reason = abort.fault.reason
        if reason in _FINAL:
            raise InvalidRequestError(abort.fault.detail, field=_FINAL[reason])
        if abort.phase is Phase.LEASING or reason is Reason.BUSY:
            plan.worker(abort.side).full_until_s = now_s + _REFUSAL_PAUSE_S
        if reason is Reason.REBALANCED:
            until_s = now_s + _MOVE_PATIENCE_S
            self.history = self.history._replace(moved_from=plan.prefill.address, moving_until_s=until_s)
        if reason in _BLAMELESS:
            return False
        if reason in _HARMFUL or abort.phase is not Phase.HANDING_OFF:
            self._worker_failed(abort, plan, now_s)
            self._count(abort, accepted_tokens)
        else:
            self._handoff_failed(plan, now_s)
        if reason in _NON_FINITE:
            self.history = self.history._replace(cold=True)
        # A resend that fails as well may be resending a damaged page.
        return reason in _NON_FINITE or (reason is Reason.BAD_CHECKSUM and self._failed_handoffs > 1)

    @staticmethod
    def succeeded(plan: Plan) -> None:
        """Ends the backoffs of the workers and the link that have served an attempt to its end."""
        plan.decode.backoff.succeeded()
        plan.prefill.backoff.succeeded()
        plan.prefill.link_backoffs.pop(plan.decode.address, None)

    def _worker_failed(self, abort: Abort, plan: Plan, now_s: float) -> None:
        suspects = [plan.worker(abort.side)]
        if abort.fault.reason is Reason.NON_FINITE_LOGITS:
            # They may come from a cache, or from either worker. Only a cold run's point to the workers.
            suspects = [plan.prefill, plan.decode] if self.history.cold else []
        for worker in dict.fromkeys(suspects):
            worker.backoff.failed(now_s)
            if worker is plan.decode:
                self._strike(Side.DECODE, worker, 1)
            else:
                self._strike(Side.PREFILL, worker, STRIKES_TO_AVOID)

    def _handoff_failed(self, plan: Plan, now_s: float) -> None:
        plan.prefill.link_to(plan.decode).failed(now_s)
        self._failed_handoffs += 1
        self.history = self.history._replace(
            resend_from=plan.prefill.address, handoffs_failed=self._failed_handoffs >= _HANDOFF_TRIES
        )
        if self._failed_handoffs > 1:
            self._strike(Side.PREFILL, plan.prefill, STRIKES_TO_AVOID)
            # It may be the receiver, but that is only a guess.
            if not self.history.strikes_against(Side.DECODE, plan.decode):
                self._strike(Side.DECODE, plan.decode, 1)

    def _strike(self, side: Side, worker: WorkerView, count: int) -> None:
        self.history = self.history._replace(strikes=self.history.strikes + (Strike(side, worker.address),) * count)

    def _count(self, abort: Abort, accepted_tokens: int) -> None:
        self._failures += 1
        if accepted_tokens > self._accepted_at_failure:
            # The answer is getting on, so no decode worker keeps more than one strike.
            self._accepted_at_failure, self._failures_in_a_row = accepted_tokens, 0
            prefill = [strike for strike in self.history.strikes if strike.side is Side.PREFILL]
            decode = dict.fromkeys(strike for strike in self.history.strikes if strike.side is Side.DECODE)
            self.history = self.history._replace(strikes=(*prefill, *decode))
        # Without a lease, the worker was gone before it saw this request.
        if abort.phase is not Phase.LEASING:
            self._failures_in_a_row += 1
        if (
            self._failures_in_a_row >= self._max_failures
            or self._failures >= self._max_failures * _TOTAL_FAILURES_FACTOR
        ):
            raise AttemptsExhaustedError(f"stopped after {self._failures} failed attempts; the last: {abort.fault}")
