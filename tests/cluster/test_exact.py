"""With --exact, an answer is the same bit for bit: alone or under load, cached or cold, local or handed off."""

import ctypes

import llama_cpp
import pytest

from support import fresh_prompt, read_tokens, reasons

OPTIONS = {"seed": 11, "max_tokens": 40, "ignore_eos": True, "logprobs": 5}


def k_quant(source, target):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)) == 0
    return target


@pytest.mark.parametrize("kind", ["llama", "q4_k_m", "gemma3", "mamba2", "qwen35"])
def test_every_path_gives_the_same_bits(rig, tiny, tmp_path, kind):
    model = k_quant(tiny(width=256), tmp_path / "q4_k_m.gguf") if kind == "q4_k_m" else tiny(kind)
    prefill = rig.worker(model, "prefill", exact=True, slots=2, ctx=4000)
    decode = rig.worker(model, "decode", exact=True, slots=4, threads=2)
    remote, local = rig.coordinator(route="remote"), rig.coordinator(route="local")
    remote.wait_ready()
    local.wait_ready()
    prompt = fresh_prompt(700)
    cold = local.client.generate(prompt, cache_salt="cold", **OPTIONS)

    def same(answer):
        assert (answer.tokens, answer.logprobs) == (cold.tokens, cold.logprobs)
        return answer.trace

    assert same(remote.client.generate(prompt, cache_salt="handoff", **OPTIONS)).decode_evaluated == 0
    assert same(local.client.generate(prompt, cache_salt="handoff", **OPTIONS)).cached_tokens == 700
    for coordinator, salt in ((local, "prefix here"), (remote, "prefix there")):
        coordinator.client.generate(prompt[:600] + fresh_prompt(50), cache_salt=salt, **OPTIONS)
        # A restored window would round differently, so there only a whole prompt is reused.
        expected = 0 if kind == "gemma3" else 512
        assert same(coordinator.client.generate(prompt, cache_salt=salt, **OPTIONS)).cached_tokens == expected

    crowd = [fresh_prompt(90), fresh_prompt(300), prompt, fresh_prompt(500), fresh_prompt(20)]
    same(local.client.generate(crowd, cache_salt="crowd", **OPTIONS).choices[2])

    decode.faults.hold("slow", 0.04)
    stream = remote.client.stream(prompt, cache_salt="failover", **OPTIONS)
    read_tokens(stream, 10)
    decode.kill()
    answer = stream.result()
    assert (same(answer).decode_worker, reasons(answer)[0]) == (prefill.name, "decode_lost")
