"""Speculation in a cluster changes nothing but the count of steps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_chaos import tiny_models
from kvrelay_chaos.rig import Rig
from kvrelay_worker.engine.sampler import Sampler
from support import (
    CHECKED,
    TOLERANCE,
    Pair,
    bare_context,
    drift,
    fresh_prompt,
    other_than,
    read_tokens,
    reasons,
    weights_of,
)

# One for each way to take a draft back, and for each kind of drafter.
SETUPS = ["llama ngram", "gemma3 ngram", "mamba2 ngram", "qwen35 mtp", "gemma4 draft"]
# From so few tokens, what a stream has said before is often what it says next.
FEW = {tiny_models.FIRST_BYTE + byte: 9.0 for byte in b"abc"}
# Penalties break a repetition, and make a model that drafts for itself wrong at times.
OPTIONS = {"ngram": {"logit_bias": FEW, "frequency_penalty": 0.1}, "draft": {"repeat_penalty": 1.3}, "mtp": {}}
LONG = {**CHECKED, "max_tokens": 90}


@pytest.fixture(scope="module", params=SETUPS)
def module_pair(request, tiny, tmp_path_factory):
    family, kind = request.param.split()
    model = tiny(family, mtp=True) if kind == "mtp" else tiny(family)
    with Rig(tmp_path_factory.mktemp("rig")) as rig:
        pair = Pair.start(rig, model, speculate=kind.replace("draft", f"draft:{model}"), draft_min=3, ctx=4096, slots=4)
        pair.options = OPTIONS[kind]
        pair.has_drafter = kind != "ngram"
        yield pair


def plain_tokens(model, prompt, options):
    """One token at a time, in a bare context."""
    settings = pb.Sampling(**{name: options[name] for name in options.keys() & pb.Sampling.DESCRIPTOR.fields_by_name})
    sampler = Sampler(weights_of(model).vocabulary, settings, 0, prompt, [])
    with bare_context(model, 1024) as reference:
        tokens = [sampler.sample(reference.prefill(prompt))]
        while len(tokens) < options["max_tokens"]:
            tokens.append(sampler.sample(reference.step(tokens[-1:])[0]))
    return tokens


def fixed_prompt(seed, n_tokens):
    """Rounding can tip a draw that is nearly even, so equality is asked of the same prompts in every run."""
    return (np.random.default_rng(seed).integers(0, 256, n_tokens) + tiny_models.FIRST_BYTE).tolist()


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.4, "top_k": 3, "seed": 7}])
def test_the_output_is_that_without_speculation(pair, sampling):
    prompt, options = fixed_prompt(1000 + len(sampling), 300), {**LONG, **pair.options, **sampling}
    answer = pair.checked(prompt, **options, cache_salt=str(sampling))
    trace = answer.trace
    assert answer.tokens == plain_tokens(pair.model, prompt, options)
    assert 0 < trace.accepted < trace.drafted
    assert (trace.route, trace.prefill_evaluated, trace.decode_evaluated, reasons(answer)) == ("remote", 300, 0, [])


def test_streams_draft_together(pair):
    pair.decode.faults.hold("slow", 0.002)
    options = {**LONG, **pair.options, "temperature": 0.4, "seed": 1}
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda n: pair.checked(fresh_prompt(n), **options), (40, 300, 90, 260)))
    assert all(answer.trace.drafted and not reasons(answer) for answer in answers)


def test_the_next_turn_and_an_edit_go_on_from_the_cache(pair):
    prompt = fresh_prompt(600)
    first = pair.checked(prompt, **{**LONG, **pair.options})
    pair.coordinator.wait_idle()  # by then the answer is cached, and the index has the news
    # The cached answer ends where drafts were taken back.
    turn = pair.checked([*prompt, *first.tokens, *fresh_prompt(20)], **pair.options)
    assert (turn.trace.cached_tokens, turn.trace.prefill_evaluated, reasons(turn)) == (689, 21, [])
    edited = pair.checked([*prompt[:550], *other_than(prompt[550])], **pair.options)
    assert (edited.trace.cached_tokens, reasons(edited)) == (550 if pair.model.stem == "llama" else 512, [])
    assert turn.trace.drafted or not pair.has_drafter


def test_a_stream_fails_over(pair):
    pair.decode.faults.hold("slow_tokens", 0.025)  # by the token, since drafts leave few steps
    prompt = fresh_prompt(300)
    stream = pair.client.stream(prompt, **{**LONG, **pair.options})
    read_tokens(stream, 10)
    pair.decode.faults.arm("clear_fails")
    pair.decode.faults.arm("step_fails")
    pair.decode.faults.release("slow_tokens")
    answer = stream.result()
    assert (reasons(answer), len(answer.tokens)) == (["engine_failed"], 90)
    assert drift(pair.model, prompt, answer) < TOLERANCE


def test_drafts_come_from_the_restored_state(rig, tiny):
    """A model that drafts for itself is always right, unless the state that it was given is wrong."""
    model = tiny("llama")
    pair = Pair.start(rig, model, speculate=f"draft:{model}", draft_min=4, draft_max=4)
    prompt = fixed_prompt(1, 700)
    for tokens, cached in [(prompt, 0), (prompt, 700), ([*prompt[:400], *other_than(prompt[400])], 400)]:
        trace = pair.checked(tokens, max_tokens=41).trace
        assert (trace.cached_tokens, trace.drafted, trace.accepted) == (cached, 32, 32)


def test_without_a_checkpoint_or_with_a_failing_part_it_goes_cold(rig, tiny):
    worker = rig.worker(model := tiny("qwen35", mtp=True), "both", speculate="mtp", draft_min=2)
    pair = Pair(model, worker, worker, rig.coordinator())
    prompt = fresh_prompt(900)
    pair.checked(prompt)
    early = pair.checked([*prompt[:600], *other_than(prompt[600])])
    assert (early.trace.cached_tokens, reasons(early)) == (0, ["no_checkpoint"])
    worker.faults.arm("restore_fails")
    again = pair.checked(prompt)
    assert (again.trace.decode_evaluated, reasons(again)) == (900, ["cache_damaged"])
    assert again.trace.drafted


def test_a_prefill_worker_without_the_drafter_still_hands_off(rig, tiny):
    pair = Pair.start(rig, tiny("qwen35", mtp=True), decode={"speculate": "mtp", "draft_min": 2})
    answer = pair.checked(fresh_prompt(600), **LONG, logit_bias=FEW)
    trace = answer.trace
    assert (trace.route, trace.decode_evaluated, reasons(answer)) == ("remote", 0, ["no_draft_state"])
    assert trace.drafted and not trace.mixed_weights
    assert pair.client.status().mismatches == []
