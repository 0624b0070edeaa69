"""Workers that differ: in their quantization, and in the prompts that they take."""

import pytest

from kvrelay.errors import DeadlineExceededError
from kvrelay_chaos import subjects
from kvrelay_chaos.rig import wait_until
from kvrelay_worker.engine.context import Run
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.layout import EngineOptions
from kvrelay_worker.engine.sampler import log_softmax
from kvrelay_worker.models.files import ModelFiles
from support import CHECKED, TOLERANCE, Pair, drift, drift_from, fresh_prompt, reasons, weights_of


def mixed_logprobs(sender, receiver, prompt, tokens):
    """One model evaluates the prompt, and the other goes on from its whole state."""
    first, second = (Engine(weights_of(path), "", EngineOptions(1, 1, 2048)) for path in (sender, receiver))
    for start in range(0, len(prompt), 256):
        (row,) = first.evaluate([Run(0, prompt[start : start + 256], start, True)])
    second.context.write(0, first.context.read(0))
    rows = [log_softmax(row)]
    for position, token in enumerate(tokens[:-1], len(prompt)):
        rows.append(log_softmax(second.evaluate([Run(0, [token], position, True)])[0]))
    return rows


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_a_group_hands_off_and_keeps_its_caches_apart(rig, tiny, tmp_path, family):
    model = tiny(family)
    (other,) = subjects.look_alike(ModelFiles("other", (model,)), tmp_path / "other").paths
    nodes = rig.worker(other, "prefill", state_group="g", alias="q8"), rig.worker(model, "decode", state_group="g")
    pair, local = Pair(model, *nodes, rig.coordinator(route="remote")), rig.coordinator(route="local")
    assert pair.coordinator.wait_ready().mismatches == []
    local.wait_ready()
    prompt = fresh_prompt(600)
    answer = pair.client.generate(prompt, **CHECKED)
    trace = answer.trace
    assert (trace.route, trace.mixed_weights, trace.decode_evaluated, reasons(answer)) == ("remote", True, 0, [])
    assert answer.started.weights == pair.client.status().workers[1].fingerprint["weights"]
    assert drift_from(mixed_logprobs(other, model, prompt, answer.tokens), answer) < TOLERANCE
    assert drift(model, prompt, answer) > 10 * TOLERANCE

    # The next turn moves only what is new, and reuses nothing that the decode weights computed.
    turn = [*prompt, *answer.tokens, *fresh_prompt(200)]
    second = pair.client.generate(turn, **CHECKED)
    assert (second.trace.cached_tokens, second.trace.mixed_weights) == (600, True)
    assert second.trace.state_bytes < trace.state_bytes
    assert drift_from(mixed_logprobs(other, model, turn, second.tokens), second) < TOLERANCE

    own = local.client.generate(turn, **CHECKED)
    assert (own.trace.cached_tokens, own.trace.mixed_weights) == (0, False)
    assert drift(model, turn, own) < TOLERANCE

    pair.decode.kill()  # a request stays with its decode weights
    pair.coordinator.wait_for(lambda status: not status.workers[1].healthy, "the death")
    with pytest.raises(DeadlineExceededError):
        pair.client.generate(prompt, timeout=0.5)


@pytest.mark.parametrize(
    "prefill", [{"state_group": "another"}, {"state_group": "g", "cache_type_k": "q8_0"}, "gemma3"]
)
def test_a_group_admits_only_its_own_name_settings_and_shape(rig, tiny, prefill):
    other, settings = (tiny(prefill), {"state_group": "g"}) if prefill == "gemma3" else (tiny(seed=1), prefill)
    nodes = rig.worker(other, "prefill", **settings), rig.worker(tiny(), "decode", state_group="g")
    pair = Pair(tiny(), *nodes, rig.coordinator(route="remote"))
    assert pair.coordinator.wait_ready().mismatches
    answer = pair.checked(fresh_prompt(300))
    assert (answer.trace.route, answer.trace.mixed_weights) == ("local", False)
    assert reasons(answer) == ["fingerprint_mismatch"]


def test_a_group_cannot_be_exact(rig, tiny):
    worker = rig.worker(tiny(), "both", state_group="g", exact=True)
    wait_until(lambda: not worker.alive, "the refusal")
    assert "cannot go with --exact" in worker.log()
    rig.workers.remove(worker)
    worker.kill()


def test_a_capped_worker_takes_a_long_prompt_only_when_nobody_else_can(rig, tiny):
    pair = Pair.start(rig, tiny(), pin_role=True, decode={"max_prefill": 100}, coordinator={"route": "auto"})
    short, long = pair.checked(fresh_prompt(90)).trace, pair.checked(fresh_prompt(110)).trace
    assert (short.route, long.route, long.route_reason, long.decode_evaluated) == ("local", "remote", "prefill_cap", 0)
    pair.prefill.kill()
    pair.coordinator.wait_for(lambda status: not status.workers[0].healthy, "the death")
    assert pair.checked(fresh_prompt(300)).trace.decode_evaluated == 300
