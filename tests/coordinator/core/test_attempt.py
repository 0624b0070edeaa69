"""The races of one attempt, each as a short script with no I/O."""

import itertools

import pytest

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_coordinator.core.lifecycle.attempt import (
    Abort,
    Attempt,
    Commit,
    Expected,
    Phase,
    PrefillHere,
    Release,
    Side,
    StartPrefill,
)

EXPECTED = Expected(b"fingerprint", 300, 300, b"key")
STATE = {
    "fingerprint": b"fingerprint",
    "n_tokens": 300,
    "next_pos": 300,
    "last_page_key": b"key",
    "digests": [b"a", b"b"],
    "state_bytes": 9,
}


def granted(remote=True):
    attempt = Attempt(EXPECTED, remote=remote)
    actions = attempt.on_decode(wpb.DecodeResponse(grant=wpb.Grant(lease=b"lease")))
    assert [type(action) for action in actions] == ([StartPrefill] if remote else [])
    return attempt


def manifest(attempt, **changes):
    return attempt.on_prefill(wpb.PrefillResponse(manifest=wpb.Manifest(state={**STATE, **changes})))


def receipt(attempt, lease=b"lease", **changes):
    return attempt.on_decode(wpb.DecodeResponse(receipt=wpb.Receipt(lease=lease, state={**STATE, **changes})))


def token(attempt, id_=7):
    return attempt.on_decode(wpb.DecodeResponse(tokens=wpb.Tokens(tokens=[wpb.Token(id=id_)])))


def released(actions):
    return [each.id for action in actions if isinstance(action, Release) for each in action.tokens]


@pytest.mark.parametrize("order", list(itertools.permutations([manifest, receipt, token])))
def test_a_token_waits_for_both_accounts_in_any_order(order):
    attempt, actions = granted(), []
    for step in order[:-1]:
        actions += step(attempt)
        assert released(actions) == []
    actions += order[-1](attempt) + token(attempt, 8)
    assert released(actions) == [7, 8]
    assert sum(isinstance(action, Commit) for action in actions) == 1


@pytest.mark.parametrize("liars", [[manifest], [receipt], [manifest, receipt]])
@pytest.mark.parametrize("lie", [{"fingerprint": b"x"}, {"n_tokens": 299}, {"next_pos": 301}, {"last_page_key": b"x"}])
def test_both_accounts_must_match_the_request_even_if_they_match_each_other(liars, lie):
    attempt = granted()
    token(attempt)
    (abort,) = [action for step in (manifest, receipt) for action in step(attempt, **(lie if step in liars else {}))]
    assert (abort.fault.reason, abort.needs_reset) == (Reason.RECEIPT_MISMATCH, True)
    assert token(attempt) == []


@pytest.mark.parametrize("lie", [{"digests": [b"b", b"a"]}, {"digests": [b"a"]}, {"state_bytes": 8}, {"lease": b"old"}])
def test_the_receipt_must_match_the_manifest(lie):
    attempt = granted()
    manifest(attempt)
    (abort,) = receipt(attempt, **lie)
    assert abort.fault.reason is Reason.RECEIPT_MISMATCH


def test_a_sender_that_dies_before_its_manifest_leaves_the_state_unverified():
    attempt = granted()
    assert receipt(attempt) + token(attempt) == []
    (abort,) = attempt.on_fault(Side.PREFILL, Fault(Reason.PREFILL_LOST))
    assert abort.needs_reset
    assert manifest(attempt) == []


def test_a_sender_that_dies_after_its_manifest_costs_nothing():
    attempt = granted()
    manifest(attempt)
    assert attempt.on_fault(Side.PREFILL, Fault(Reason.PREFILL_LOST)) == []
    assert released(token(attempt) + receipt(attempt)) == [7]


def test_two_faults_at_once_end_the_attempt_once():
    attempt = granted()
    (abort,) = attempt.on_fault(Side.DECODE, Fault(Reason.DECODE_LOST))
    assert not abort.needs_reset  # nobody is there to ask
    assert attempt.on_fault(Side.PREFILL, Fault(Reason.LINK_FAILED)) == []


def test_a_refused_prefill_runs_in_the_leased_slot():
    attempt = granted()
    (action,) = attempt.on_fault(Side.PREFILL, Fault(Reason.BUSY))
    assert isinstance(action, PrefillHere)
    assert attempt.on_fault(Side.PREFILL, Fault(Reason.PREFILL_LOST, "its stream then ends")) == []
    assert released(token(attempt)) == [7]


def test_state_that_nobody_sent_is_not_trusted():
    (abort,) = receipt(granted(remote=False))
    assert isinstance(abort, Abort)
    attempt = granted()
    receipt(attempt)
    (abort,) = attempt.on_fault(Side.PREFILL, Fault(Reason.BUSY))
    assert isinstance(abort, Abort)


def test_a_death_after_the_last_token_is_no_fault():
    attempt = granted(remote=False)
    token(attempt)
    attempt.finish()
    assert (attempt.on_fault(Side.DECODE, Fault(Reason.DECODE_LOST)), attempt.phase) == ([], Phase.OVER)
