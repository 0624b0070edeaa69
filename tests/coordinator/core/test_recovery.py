"""What each run of failures teaches the next attempt, as a table."""

import pytest

from coordinator.core.fleets import fleet
from kvrelay.errors import AttemptsExhaustedError, InvalidRequestError
from kvrelay_common.faults import Fault, Reason
from kvrelay_coordinator.core.lifecycle.attempt import Abort, Phase, Side
from kvrelay_coordinator.core.lifecycle.history import History, Strike
from kvrelay_coordinator.core.lifecycle.plan import Plan, RouteReason
from kvrelay_coordinator.core.lifecycle.recovery import Recovery

P, D = Strike(Side.PREFILL, "prefill-0"), Strike(Side.DECODE, "decode-1")
RESEND = History(resend_from="prefill-0")


def abort(reason, phase=Phase.DECODING, side=Side.DECODE):
    return Abort(Fault(Reason(reason), "why"), side, phase)


def in_handoff(reason, side=Side.DECODE):
    return abort(reason, Phase.HANDING_OFF, side)


@pytest.fixture
def plan():
    prefill, decode = fleet("prefill", "decode").views
    return Plan(prefill=prefill, decode=decode, reason=RouteReason.ROUTE_REMOTE)


# The failures in turn; the history then; whether the last evicts; the failures of prefill worker, decode worker, link.
TABLE = [
    *(
        ([abort(reason)] * 9, History(), False, (0, 0, 0))
        for reason in ("busy", "preempted", "draining", "model_changed", "neighbour_reset", "slow_reader")
    ),
    ([in_handoff("rebalanced")], History(moved_from="prefill-0", moving_until_s=2), False, (0, 0, 0)),
    ([abort("decode_lost")], History((D,)), False, (0, 1, 0)),
    ([abort("engine_failed")] * 2, History((D, D)), False, (0, 2, 0)),
    ([in_handoff("decode_lost")], History((D,)), False, (0, 1, 0)),
    ([in_handoff("prefill_lost", Side.PREFILL)], History((P, P)), False, (1, 0, 0)),
    ([in_handoff("link_failed", Side.PREFILL)], RESEND, False, (0, 0, 1)),
    ([in_handoff("bad_checksum")], RESEND, False, (0, 0, 1)),
    ([in_handoff("bad_checksum")] * 2, RESEND._replace(strikes=(P, P, D)), True, (0, 0, 2)),
    ([in_handoff("truncated")] * 3, RESEND._replace(strikes=(P, P, D, P, P), handoffs_failed=True), False, (0, 0, 3)),
    ([in_handoff("non_finite_state")], RESEND._replace(cold=True), True, (0, 0, 1)),
    ([abort("non_finite_logits")], History(cold=True), True, (0, 0, 0)),
    ([abort("non_finite_logits")] * 2, History((P, P, D), cold=True), True, (1, 1, 0)),
]


@pytest.mark.parametrize(("aborts", "history", "evicts", "failures"), TABLE)
def test_what_failures_teach(plan, aborts, history, evicts, failures):
    recovery = Recovery(max_failures=5)
    assert [recovery.after(each, plan, 0, 0) for each in aborts][-1] == evicts
    assert recovery.history == history
    backoffs = plan.prefill.backoff, plan.decode.backoff, plan.prefill.link_to(plan.decode)
    assert tuple(backoff.failures for backoff in backoffs) == failures
    recovery.succeeded(plan)
    assert (plan.prefill.backoff.failures, plan.decode.backoff.failures, plan.prefill.link_backoffs) == (0, 0, {})


@pytest.mark.parametrize(
    ("failure", "tokens_between", "attempts", "error"),
    [
        (abort("grammar_failed"), 0, 1, InvalidRequestError),
        (abort("bad_image"), 0, 1, InvalidRequestError),
        (abort("decode_lost"), 0, 3, AttemptsExhaustedError),
        (abort("decode_lost"), 1, 12, AttemptsExhaustedError),
        (abort("decode_lost", Phase.LEASING), 0, 12, AttemptsExhaustedError),
    ],
)
def test_when_there_is_no_next_attempt(plan, failure, tokens_between, attempts, error):
    recovery = Recovery(max_failures=3)
    for number in range(1, attempts):
        recovery.after(failure, plan, number * tokens_between, 0)
    with pytest.raises(error, match="why"):
        recovery.after(failure, plan, attempts * tokens_between, 0)


def test_a_worker_on_which_the_answer_gets_on_is_not_avoided(plan):
    recovery = Recovery(max_failures=5)
    for accepted_tokens in (0, 0, 10):
        recovery.after(abort("engine_failed"), plan, accepted_tokens, 0)
    assert recovery.history.strikes == (D,)


def test_a_worker_that_refuses_counts_as_full_for_a_moment(plan):
    Recovery(max_failures=5).after(in_handoff("busy", Side.PREFILL), plan, 0, 10)
    assert [plan.prefill.has_room(1, 10), plan.prefill.has_room(1, 11), plan.decode.has_room(1, 10)] == [
        False,
        True,
        True,
    ]
