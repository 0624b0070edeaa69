"""The races of a move, as scripted events."""

import itertools

import pytest

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.lifecycle.attempt import Expected
from kvrelay_coordinator.core.lifecycle.move import Arrived, Failed, Move, Send, Stay

TOKENS = [1, 2, 3, 4]
GRANT = wpb.DecodeResponse(grant=wpb.Grant(lease=b"lease"))
TOKEN = wpb.DecodeResponse(tokens=wpb.Tokens(tokens=[wpb.Token(id=5)]))
LOST = Fault(Reason.MOVE_FAILED)


def state(tokens=TOKENS, **changes):
    facts = vars(Expected.of(PromptKeys(tokens, ""), b"fingerprint"))
    return wpb.StateSummary(**{**facts, "digests": [b"page", b"logits"], "state_bytes": 9, **changes})


def moved(tokens=TOKENS):
    return wpb.DecodeResponse(moved=wpb.Manifest(state=state(tokens)))


def receipt(tokens=TOKENS, lease=b"lease", **changes):
    return wpb.DecodeResponse(receipt=wpb.Receipt(lease=lease, state=state(tokens, **changes)))


def kinds(actions):
    return [type(action) for action in actions]


@pytest.fixture
def move():
    move = Move(lambda: Expected.of(PromptKeys(TOKENS, ""), b"fingerprint"))
    assert kinds(move.on_receiver(GRANT)) == [Send]
    return move


@pytest.mark.parametrize("order", list(itertools.permutations(["moved", "receipt", "token"])))
def test_nothing_is_released_before_both_accounts_are_in(move, order):
    actions = {}
    for name in order:
        event = {"moved": moved(), "receipt": receipt(), "token": TOKEN}[name]
        actions[name] = move.on_sender(event) if name == "moved" else move.on_receiver(event)
    last = max("moved", "receipt", key=order.index)
    (arrived,) = actions.pop(last)
    assert (type(arrived), any(actions.values())) == (Arrived, False)
    assert arrived.events == ([TOKEN] if order.index("token") < order.index(last) else [])


@pytest.mark.parametrize(
    ("manifest", "account"),
    [
        (moved(), receipt(digests=[b"page", b"other"])),
        (moved(), receipt(lease=b"other")),
        (moved(), receipt(next_pos=3)),
        (moved(TOKENS[:3]), receipt()),
        # The workers agree with each other, but not with what the client was sent.
        (moved([1, 2, 3, 9]), receipt([1, 2, 3, 9])),
        (moved([*TOKENS, 5]), receipt([*TOKENS, 5])),
    ],
)
def test_a_bad_receipt_keeps_the_stream_where_it_is(move, manifest, account):
    assert move.on_receiver(account) + move.on_receiver(TOKEN) == []
    stay, failed = move.on_sender(manifest)
    assert (type(stay), failed.fault.reason, failed.needs_reset) == (Stay, Reason.RECEIPT_MISMATCH, True)


@pytest.mark.parametrize("answer", [moved(), wpb.DecodeResponse(move_failed=wpb.Fault(reason="unmovable"))])
def test_a_move_that_is_called_off_ends_only_with_the_senders_answer(move, answer):
    assert kinds(move.call_off(LOST)) == [Stay]
    assert move.on_receiver(receipt()) + move.call_off(LOST) == []
    assert move.on_sender(answer) == [Failed(LOST, needs_reset=True)]


def test_a_paused_stream_is_told_to_stay_if_the_receiver_is_lost(move):
    assert (move.on_sender(moved()), move.awaits_receipt) == ([], True)
    assert (kinds(move.call_off(LOST)), move.awaits_receipt) == ([Stay, Failed], False)


def test_the_sender_never_hears_of_a_move_that_the_receiver_refuses():
    (failed,) = Move(lambda: None).on_receiver(wpb.DecodeResponse(fault=wpb.Fault(reason="busy")))
    assert (failed.fault.reason, failed.needs_reset) == (Reason.BUSY, False)
