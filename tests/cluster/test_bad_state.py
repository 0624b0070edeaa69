"""Bad state is caught, the client still gets the right answer, and nobody else is harmed."""

import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_chaos.rig import wait_until
from kvrelay_common.pages import fingerprint_digest
from support import CHECKED, TOLERANCE, Pair, drift, fresh_prompt, read_tokens, reasons, worker_status

CAUGHT_AS = [
    ("prefill", "flipped_bit", "bad_checksum"),
    ("prefill", "truncated_frame", "truncated"),
    ("prefill", "dropped_frame", "bad_frame"),
    ("prefill", "repeated_frame", "bad_frame"),
    ("prefill", "reordered_frames", "bad_frame"),
    ("prefill", "late_frame", "bad_frame"),
    ("prefill", "bomb", "bad_frame"),
    ("prefill", "stale_lease", "stale_lease"),
    ("prefill", "missing_logits", "bad_logits"),
    ("prefill", "short_logits", "bad_logits"),
    ("prefill", "nan_logits", "non_finite_logits"),
    ("prefill", "infinite_logits", "non_finite_logits"),
    ("prefill", "forged_section", "receipt_mismatch"),
    ("prefill", "nan_page", "non_finite_state"),
    ("prefill", "nan_value", "non_finite_state"),
    ("decode", "nan_restore", "non_finite_logits"),
    ("decode", "restore_fails", "restore_failed"),
    ("decode", "restore_lies", "restore_failed"),
]


@pytest.mark.parametrize(("node", "fault", "reason"), CAUGHT_AS, ids=[case[1] for case in CAUGHT_AS])
def test_a_fault_is_caught_beside_a_running_stream(pair, node, fault, reason):
    before = pair.client.status()
    pair.decode.faults.hold("slow", 0.03)
    beside = fresh_prompt(300)
    with pair.client.stream(beside, **{**CHECKED, "max_tokens": 600, "logprobs": 8}) as neighbour:
        read_tokens(neighbour, 2)
        getattr(pair, node).faults.arm(fault, section=1)
        answer = pair.checked(fresh_prompt(700))
        assert worker_status(pair.coordinator, pair.decode).slots_busy >= 1
        pair.decode.faults.heal()
        neighbours_answer = neighbour.result()

    assert reasons(answer) == [reason]
    assert (answer.trace.route, answer.trace.attempts, answer.trace.decode_evaluated) == ("remote", 2, 0)
    assert drift(pair.model, beside, neighbours_answer) < TOLERANCE
    assert reasons(neighbours_answer) == (["neighbour_reset"] if reason == "non_finite_logits" else [])
    after = pair.coordinator.wait_idle()
    assert after.workers[1].resets == before.workers[1].resets + 1
    assert after.fallbacks[reason] == before.fallbacks.get(reason, 0) + 1
    assert reason in pair.coordinator.log()
    # Every slot serves again, the one that was reset among them.
    prompts = [fresh_prompt(300) for _ in range(4)]
    again = pair.client.generate(prompts, **CHECKED)
    for prompt, choice in zip(prompts, again.choices, strict=True):
        assert (drift(pair.model, prompt, choice) < TOLERANCE, reasons(choice)) == (True, [])


def test_a_stream_that_stops_short_is_truncated(pair):
    pair.prefill.faults.arm("dropped_frame", section=99)
    assert reasons(pair.checked(fresh_prompt(300))) == ["truncated"]


def test_a_retry_resends_from_the_cache(pair):
    pair.prefill.faults.arm("missing_logits")
    before = worker_status(pair.coordinator, pair.prefill).evaluated_tokens
    trace = pair.checked(fresh_prompt(900), cache_salt="resend").trace
    pair.coordinator.wait_idle()
    assert trace.attempts == 2
    assert worker_status(pair.coordinator, pair.prefill).evaluated_tokens - before == 900


def test_unverified_pages_serve_nobody(pair):
    """The forged page passes every check on the worker. Were it kept, the retry would not be sent the good one."""
    clean = pair.checked(fresh_prompt(700)).trace.state_bytes
    pair.prefill.faults.arm("forged_section")
    trace = pair.checked(fresh_prompt(700)).trace
    assert (trace.receipt.sections, trace.state_bytes) == (4, 2 * clean)


def test_at_last_the_decode_worker_prefills(rig, tiny):
    pair = Pair.start(rig, tiny())
    for _ in range(5):
        pair.prefill.faults.arm("flipped_bit")
    answer = pair.checked(fresh_prompt(700))
    assert reasons(answer) == ["bad_checksum", "bad_checksum", "prefill_unavailable"]
    assert (answer.trace.route, answer.trace.decode_evaluated) == ("local", 700)


def test_another_prefill_worker_is_tried_after_a_resend(rig, tiny):
    *senders, decode = (rig.worker(tiny(), role, hang_timeout=60) for role in ("prefill", "prefill", "decode"))
    pair = Pair(tiny(), senders[0], decode, rig.coordinator(route="remote"))
    pair.coordinator.wait_ready()
    for sender in senders:
        sender.faults.hold("hang", True)
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(pair.checked, fresh_prompt(700))
        # The planner starts with whichever has measured itself as faster.
        status = pair.coordinator.wait_for(lambda status: any(w.slots_busy for w in status.workers[:2]), "a prefill")
        bad, good = senders if status.workers[0].slots_busy else senders[::-1]
        for _ in range(5):
            bad.faults.arm("flipped_bit")
        for sender in senders:
            sender.faults.hold("hang", False)
        answer = asked.result()
    assert [fallback.worker for fallback in answer.trace.fallbacks] == [bad.name, bad.name]
    assert (answer.trace.prefill_worker, answer.trace.decode_evaluated) == (good.name, 0)


@pytest.mark.parametrize("family", ["gemma3", "mamba", "qwen35"])
def test_a_bad_checkpoint_is_caught_in_each_family(rig, tiny, family):
    pair = Pair.start(rig, tiny(family), checkpoints=0)
    for fault, reason in [("flipped_bit", "bad_checksum"), ("forged_section", "receipt_mismatch")]:
        pair.prefill.faults.arm(fault, section=2)  # after two pages
        answer = pair.checked(fresh_prompt(400))
        assert (reasons(answer), answer.trace.decode_evaluated) == ([reason], 0)


def test_three_failed_resets_rebuild_the_context(pair):
    pair.prefill.faults.arm("flipped_bit", section=1)
    pair.decode.faults.arm("clear_fails")
    assert reasons(pair.checked(fresh_prompt(700))) == ["bad_checksum"]
    assert "rebuilding its context" in pair.decode.log()


def test_a_failed_step_is_retried(pair):
    pair.decode.faults.arm("step_fails")
    assert reasons(pair.checked(fresh_prompt(300))) == ["engine_failed"]


class HandHeldLease:
    """The coordinator's side of a Decode call."""

    def __init__(self, address, fingerprint, prompt):
        self.work = wpb.Work(request_id="test", fingerprint=fingerprint, prompt=prompt)
        self._channel = grpc.insecure_channel(address)
        self.stub = WorkerServiceStub(self._channel)
        self.commands = queue.SimpleQueue()
        opening = wpb.DecodeOpen(work=self.work, sampling=pb.Sampling(temperature=0, ignore_eos=True), max_tokens=4)
        self.commands.put(wpb.DecodeRequest(open=opening))
        self.events = self.stub.Decode(iter(self.commands.get, None), timeout=60)
        self.grant = next(self.events).grant

    def close(self):
        self.commands.put(None)
        self._channel.close()


def test_a_lease_from_before_a_restart_touches_nothing(rig, tiny):
    pair = Pair.start(rig, tiny(), slots=1)
    fingerprint = fingerprint_digest(worker_status(pair.coordinator, pair.decode).fingerprint)
    prompt = fresh_prompt(600)
    old = HandHeldLease(pair.decode.address, fingerprint, prompt)
    pair.decode.restart()
    old.close()
    pair.coordinator.wait_for(lambda status: not status.workers[1].healthy, "the restart")
    pair.coordinator.wait_ready()
    new = HandHeldLease(pair.decode.address, fingerprint, prompt)  # the same slot, and the same prompt

    with grpc.insecure_channel(pair.prefill.address) as channel:

        def send(grant):
            request = wpb.PrefillRequest(work=new.work, decode_address=pair.decode.address, grant=grant)
            return list(WorkerServiceStub(channel).Prefill(request, timeout=60))[-1]

        assert send(old.grant).fault.reason == "stale_lease"
        assert not new.stub.ResetSlot(wpb.ResetSlotRequest(lease=old.grant.lease)).was_held
        manifest = send(new.grant).manifest
        assert send(new.grant).fault.reason == "stale_lease"  # a lease takes one transfer

    assert next(new.events).receipt.state == manifest.state
    tokens = []
    while len(tokens) < 4:
        tokens += [token.id for token in next(new.events).tokens.tokens]
    new.close()
    assert tokens == pair.checked(prompt).tokens[:4]
    assert wait_until(lambda: worker_status(pair.coordinator, pair.decode), "a status").resets == 0


@pytest.mark.parametrize("part", ["weights", "type_k"])
def test_unequal_workers_never_exchange_state(rig, tiny, part):
    other = {"model": tiny(seed=1)} if part == "weights" else {"model": tiny(), "cache_type_k": "q8_0"}
    prefill, decode = rig.worker(role="prefill", **other), rig.worker(tiny(), "decode")
    pair = Pair(tiny(), prefill, decode, rig.coordinator(route="remote"))
    status = pair.coordinator.wait_ready()

    (mismatch,) = status.mismatches
    assert (mismatch.prefill_worker, mismatch.decode_worker) == (prefill.name, decode.name)
    assert [difference.split(":")[0] for difference in mismatch.differences] == [part]
    trace = pair.checked(fresh_prompt(600)).trace
    assert (trace.route, trace.fallback_reason, trace.state_bytes) == ("local", "fingerprint_mismatch", 0)

    # Nor when a coordinator asks them to.
    ours, theirs = (fingerprint_digest(worker.fingerprint) for worker in reversed(status.workers))
    lease = HandHeldLease(decode.address, ours, fresh_prompt(300))
    with grpc.insecure_channel(prefill.address) as channel:
        for fingerprint in (ours, theirs):
            lease.work.fingerprint = fingerprint
            request = wpb.PrefillRequest(work=lease.work, decode_address=decode.address, grant=lease.grant)
            assert (
                list(WorkerServiceStub(channel).Prefill(request, timeout=60))[-1].fault.reason == "fingerprint_mismatch"
            )
    lease.close()


def test_a_wrong_advertised_address_falls_back_by_name(rig, tiny, closed_address):
    answer = Pair.start(rig, tiny(), decode={"advertise": closed_address}).checked(fresh_prompt(300))
    assert (answer.trace.route, answer.trace.fallback_reason) == ("local", "link_failed")
