"""A rotating window, against a bare context that drops the same tokens."""

import re

import psutil
import pytest

from kvrelay import Client, ContextLengthError, InvalidRequestError
from kvrelay_chaos import tiny_models
from kvrelay_chaos.rig import Rig
from kvrelay_chaos.rotating_reference import rotating_rows
from kvrelay_worker.engine.sampler import log_softmax
from support import CHECKED, TOLERANCE, Pair, bare_context, drift_from, fresh_prompt, read_tokens, reasons

SIZE, KEEP, TRAINED = 64, 8, 1000
WINDOW = {**CHECKED, "window": SIZE, "keep": KEEP}
FEW = {tiny_models.FIRST_BYTE + byte: 9.0 for byte in b"abc"}


@pytest.fixture(scope="module", params=["llama", "qwen2vl", "gemma3", "qwen35", "mamba2"])
def module_pair(request, tiny, tmp_path_factory):
    """Its pool is far smaller than its answers."""
    with Rig(tmp_path_factory.mktemp("rig")) as rig:
        mtp = request.param == "qwen35"
        model = tiny(request.param, trained_tokens=TRAINED, mtp=mtp)
        yield Pair.start(rig, model, ctx=128, slots=2, speculate="mtp" if mtp else "ngram", draft_min=3)


def window_drift(model, prompt, answer, size=SIZE, keep=KEEP):
    details = [fallback.detail for fallback in answer.trace.fallbacks if fallback.reason == "window_rebuilt"]
    rebuilds = {int(re.findall(r"\d+", detail)[-1]) - len(prompt) for detail in details}
    with bare_context(model, 1024) as reference:
        rows = [log_softmax(row) for row in rotating_rows(reference, prompt, answer.tokens, size, keep, rebuilds)]
    return drift_from(rows, answer)


def test_ten_times_the_window_with_drafts_taken_back(pair):
    prompt = fresh_prompt(40)
    options = {"max_tokens": 10 * SIZE, "temperature": 0.6, "seed": 1, "logprobs": 20}
    options |= {"top_k": 3} if pair.model.stem == "qwen35" else {"logit_bias": FEW}  # so that some drafts are right
    answer = pair.client.generate(prompt, **{**WINDOW, **options})
    trace = answer.trace
    assert (len(answer.tokens), trace.attempts, reasons(answer), trace.route) == (10 * SIZE, 1, [], "remote")
    assert 0 < trace.accepted < trace.drafted
    assert window_drift(pair.model, prompt, answer) < TOLERANCE
    # What the slot held at the end is not the state of any tokens, so only the prompt was cached.
    assert pair.checked([*prompt, *answer.tokens[:50]]).trace.cached_tokens == 40


def test_a_long_prompt_keeps_its_ends(pair):
    prompt = fresh_prompt(500)
    answer = pair.client.generate(prompt, **WINDOW)
    trace = answer.trace
    assert (trace.prompt_tokens, trace.dropped_tokens, trace.prefill_evaluated) == (500, 500 - SIZE, SIZE)
    assert reasons(answer) == ["window_rebuilt"]
    assert window_drift(pair.model, prompt, answer) < TOLERANCE


def test_a_resumed_stream_still_says_what_was_dropped(rig, tiny):
    worker = rig.worker(tiny(), "both")
    doomed, other = rig.coordinator(), rig.coordinator()
    doomed.wait_ready()
    worker.faults.hold("slow", 0.04)
    with Client([doomed.address, other.address]) as client:
        stream = client.stream(fresh_prompt(500), **{**WINDOW, "max_tokens": 100})
        read_tokens(stream, 5)
        doomed.kill()
        worker.faults.heal()
        answer = stream.result()
    assert (len(answer.tokens), answer.trace.dropped_tokens, other.client.status().requests) == (100, 500 - SIZE, 1)


def test_a_failover_rebuilds_the_window(pair):
    pair.decode.faults.hold("slow", 0.004)
    prompt = fresh_prompt(50)
    # This token occurs nowhere else, so the rebuilt window shares no more than the kept tokens with the cached prompt.
    prompt[KEEP] = tiny_models.BOS
    options = {"max_tokens": 250, "temperature": 1, "logprobs": 20, "logit_bias": {tiny_models.BOS: -100}}
    stream = pair.client.stream(prompt, **{**WINDOW, **options})
    read_tokens(stream, 30)
    pair.decode.faults.arm("step_fails")
    answer = stream.result()
    assert (len(answer.tokens), reasons(answer)) == (250, ["engine_failed", "window_rebuilt"])
    rebuilt = SIZE - KEEP if pair.model.stem in ("llama", "qwen2vl") else SIZE  # those find the kept tokens cached
    assert (answer.trace.prefill_evaluated, answer.trace.replayed, answer.trace.dropped_tokens) == (50 + rebuilt, 0, 0)
    assert window_drift(pair.model, prompt, answer) < TOLERANCE


def test_only_a_model_that_shifts_runs_past_its_trained_length(pair):
    answer = pair.client.generate(fresh_prompt(40), window=SIZE, max_tokens=1100, ignore_eos=True)
    expected = 1100 if pair.model.stem in ("llama", "mamba2") else TRAINED - 40
    assert (len(answer.tokens), answer.finish_reason) == (expected, "length")


def test_settings_and_flat_memory(rig, tiny):
    pair = Pair.start(rig, tiny(), ctx=512, speculate=f"draft:{tiny('gemma3')}", draft_min=1, draft_max=1)
    client, prompt = pair.client, fresh_prompt(600)
    with pytest.raises(ContextLengthError):  # it is off by default
        client.generate(prompt)
    for options, field in [
        ({"window": 64, "keep": -1}, "keep"),
        ({"window": 64, "keep": 49}, "keep"),
        ({"keep": 4}, "keep"),
        ({"window": 8}, "window"),
        ({"window": -64}, "window"),
        ({"window": 513}, "window"),
    ]:
        with pytest.raises(InvalidRequestError) as refusal:
            client.generate(prompt, **options)
        assert refusal.value.field == field

    rotating = rig.coordinator(window=512, keep=10)
    answer = rotating.client.generate(prompt, **CHECKED)
    assert window_drift(tiny(), prompt, answer, 512, 10) < TOLERANCE
    with pytest.raises(ContextLengthError):
        rotating.client.generate(prompt, window=0)

    worker, resident, count = psutil.Process(pair.decode.child.process.pid), [], 0
    for delta in rotating.client.stream(prompt[:100], max_tokens=5120, ignore_eos=True):
        count += len(delta.tokens)
        if count > 1024:
            resident.append(worker.memory_info().rss)
    assert (count, delta.trace.attempts) == (5120, 1)
    assert max(resident) - resident[0] < 2 << 20  # it may shrink, as the worker returns unused memory


@pytest.mark.parametrize("settings", [{}, {"rope_scaling": "yarn", "rope_scale": 4}], ids=["plain", "yarn"])
def test_a_window_leaves_its_neighbours_state_alone(rig, tiny, settings):
    worker = rig.worker(tiny(), "both", **settings)
    client, prompt, options = rig.coordinator().client, fresh_prompt(100), {**CHECKED, "max_tokens": 200}
    alone = client.generate(prompt, **options, cache_salt="alone")
    worker.faults.hold("slow", 0.001)
    with client.stream(fresh_prompt(20), window=32, ignore_eos=True) as rotating:
        read_tokens(rotating, 40)
        beside = client.generate(prompt, **options, grammar="start: " + " ".join(f"<[{t}]>" for t in alone.tokens))
    rows = [{entry.token: entry.logprob for entry in step.top} for step in alone.logprobs]
    assert drift_from(rows, beside) < TOLERANCE


def test_exact_workers_refuse_a_window(rig, tiny):
    rig.worker(tiny(), "both", exact=True, slots=1)
    with pytest.raises(InvalidRequestError, match="--exact"):
        rig.coordinator().client.generate("a", window=64)
