"""A handoff gives the logits of an unsplit run, and the decode worker evaluates none of the prompt."""

import pytest

from kvrelay import LocalCluster
from kvrelay_chaos.tiny_models import FAMILIES
from kvrelay_worker import models
from support import CHECKED, TOLERANCE, Pair, drift, fresh_prompt, worker_status

LENGTHS = (1, 255, 256, 257, 1100)


def assert_handed_off(answer, n_prompt):
    trace = answer.trace
    assert (trace.route, trace.attempts, trace.fallback_reason) == ("remote", 1, "")
    assert (trace.prefill_evaluated, trace.decode_evaluated, trace.cached_tokens) == (n_prompt, 0, 0)
    assert (trace.receipt.n_tokens, trace.receipt.next_pos) == (n_prompt, n_prompt)
    assert trace.state_bytes > 0
    assert len(answer.tokens) == 17


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_between_workers_of_different_sizes(rig, tiny, family):
    pair = Pair.start(rig, tiny(family), prefill={"slots": 2, "ctx": 1200}, decode={"slots": 5, "ctx": 4096})
    for n_prompt in LENGTHS:
        assert_handed_off(pair.checked(fresh_prompt(n_prompt), cache_salt=str(n_prompt)), n_prompt)
    pair.coordinator.wait_idle()
    # By the workers' own counts, not the trace's. A good restore is not taken for a failure either.
    prefill, decode = (worker_status(pair.coordinator, node) for node in (pair.prefill, pair.decode))
    assert (prefill.evaluated_tokens, decode.evaluated_tokens) == (sum(LENGTHS), 0)
    assert (prefill.resets, decode.resets) == (0, 0)


def test_a_zeroed_page_fails_the_comparison(pair):
    pair.prefill.faults.arm("zeroed_page")
    prompt = fresh_prompt(1100)
    answer = pair.client.generate(prompt, cache_salt="zeroed", **CHECKED)
    assert_handed_off(answer, 1100)
    assert drift(pair.model, prompt, answer) > 10 * TOLERANCE


def test_quantized_state(rig, tiny):
    pair = Pair.start(rig, tiny(), cache_type_k="q8_0", cache_type_v="q8_0")
    prompt = fresh_prompt(600)
    answer = pair.client.generate(prompt, **CHECKED)
    assert_handed_off(answer, 600)
    assert drift(pair.model, prompt, answer, type_k="q8_0", type_v="q8_0") < TOLERANCE
    # Two layers of K and V, 32 values each, at 34 bytes for 32 values in place of 64.
    assert 600 * 4 * 34 < answer.trace.state_bytes < 600 * 4 * 64


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
def test_without_a_cache_pages_come_straight_from_the_engine(rig, tiny, family):
    pair = Pair.start(rig, tiny(family), cache_ram=0)
    prompt = fresh_prompt(2100)
    for _ in range(2):
        assert_handed_off(pair.checked(prompt), 2100)
    assert [worker.cache_bytes for worker in pair.client.status().workers] == [0, 0]


@pytest.mark.parametrize("mode", ["on", "off"])
def test_zstd(rig, tiny, mode):
    trace = Pair.start(rig, tiny(), zstd=mode).checked(fresh_prompt(1100)).trace
    assert trace.decode_evaluated == 0
    assert (trace.wire_bytes < trace.state_bytes) == (mode == "on")


def test_pages_arrive_while_the_prefill_still_runs(pair):
    pair.prefill.faults.hold("slow", 0.2)
    before = worker_status(pair.coordinator, pair.decode).cache_bytes
    staged_early = []

    def look(progress):
        if progress.done_tokens < progress.total_tokens:
            staged_early.append(worker_status(pair.coordinator, pair.decode).cache_bytes - before)

    answer = pair.checked(fresh_prompt(2000), on_progress=look, cache_salt="streamed")
    assert_handed_off(answer, 2000)
    assert max(staged_early) > 2 * 256 * 256  # two pages


@pytest.mark.real_model
def test_the_real_model_is_bit_identical():
    (path,) = models.resolve(models.DEFAULT_MODEL).paths
    with LocalCluster(path, route="remote", http="off") as cluster:
        prompt = cluster.client.tokenize("".join(f"Line {n}: the tide turns at {n % 12}.\n" for n in range(40)))
        answer = cluster.client.generate(prompt, **CHECKED)
    assert len(prompt) > 512
    assert_handed_off(answer, len(prompt))
    assert drift(path, prompt, answer) == 0
