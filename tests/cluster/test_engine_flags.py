"""Handoffs between workers that are placed differently, and under the flags that change state."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader

from kvrelay_chaos import tiny_models
from kvrelay_chaos.rig import WorkerNode
from kvrelay_worker.engine.reference import Reference
from kvrelay_worker.engine.rope import Rope
from kvrelay_worker.engine.sampler import log_softmax
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.models.adapters import resolve_adapters
from support import CHECKED, TOLERANCE, Pair, drift, fresh_prompt, worker_status


class GpuWorker(WorkerNode):
    def __init__(self, rig, model, role, gpu_mib, **config):
        self._sizes, self._ledger = ",".join(map(str, gpu_mib)), rig.folder / f"{role}.json"
        super().__init__(role, rig.folder, {"model": str(model), "role": role, "fit_target": 0, "slots": 2, **config})
        rig.workers.append(self)

    def _command(self):
        return ["pretend_gpus", self._sizes, str(self._ledger), *super()._command()]

    def held(self):
        """The bytes that each GPU has really given out."""
        return list(json.loads(self._ledger.read_text()).values())


@pytest.fixture(autouse=True)
def _find_pretend_gpus(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))


def hand_off(client, prompt):
    answer = client.generate(prompt, **CHECKED)
    trace = answer.trace
    assert (trace.route, trace.attempts, trace.prefill_evaluated, trace.decode_evaluated) == (
        "remote",
        1,
        len(prompt),
        0,
    )
    return answer


def pair_of(rig, model, prefill, decode):
    pair = Pair(model, prefill, decode, rig.coordinator(route="remote"))
    pair.coordinator.wait_ready()
    return pair


def test_a_hybrid_moe_between_different_offloads(rig, tiny):
    model = tiny("qwen35moe", width=256)
    small = {"ctx": 512, "ubatch_size": 16}  # so that nearly all that a GPU holds is weights
    overrides = [r"blk\.3\.ffn_(up|down){1,1}_exps=GPU1", r"^output\.weight=CPU"]
    pair = pair_of(
        rig,
        model,
        GpuWorker(rig, model, "prefill", [64], n_cpu_moe=2, **small),
        GpuWorker(
            rig, model, "decode", [64, 64], cpu_moe=True, tensor_split=[1, 0], override_tensor=overrides, **small
        ),
    )
    prompt = fresh_prompt(400)
    assert drift(model, prompt, hand_off(pair.client, prompt)) < TOLERANCE

    sizes = {tensor.name: tensor.n_bytes for tensor in GGUFReader(model).tensors}
    expert = sizes["blk.0.ffn_up_exps.weight"]  # 1 MiB, and three to a layer
    rest = sum(size for name, size in sizes.items() if "exps" not in name and name != "token_embd.weight")
    weights = [rest + 6 * expert, rest - sizes["output.weight"], 2 * expert]
    for held, expected in zip([*pair.prefill.held(), *pair.decode.held()], weights, strict=True):
        assert expected <= held < expected + expert


def test_a_model_larger_than_its_gpus_is_fitted_to_them(rig, tiny):
    model = tiny("qwen35moe", width=256)  # 17 MiB, of which 12 are experts
    pair = pair_of(
        rig,
        model,
        GpuWorker(rig, model, "prefill", [5, 8], ubatch_size=32),
        GpuWorker(rig, model, "decode", [4], ubatch_size=32),
    )
    prompt = fresh_prompt(400)
    assert drift(model, prompt, hand_off(pair.client, prompt)) < TOLERANCE
    assert "--n-cpu-moe" in pair.prefill.log()
    assert "--gpu-layers" not in pair.prefill.log()
    assert "--gpu-layers" in pair.decode.log()
    assert all(held > 1 << 20 for held in (*pair.prefill.held(), *pair.decode.held()))


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
def test_without_flash_attention(rig, tiny, family):
    pair = Pair.start(rig, tiny(family), flash_attn="off", prefill={"ctx": 1200}, decode={"ctx": 4096, "slots": 3})
    for prompt in (fresh_prompt(257), fresh_prompt(1100)):
        assert drift(pair.model, prompt, hand_off(pair.client, prompt), flash_attention=False) < TOLERANCE
    again = pair.client.generate(prompt + prompt[:9], **CHECKED)
    assert again.trace.cached_tokens >= 1024
    assert drift(pair.model, prompt + prompt[:9], again, flash_attention=False) < TOLERANCE


def test_an_adapter_and_yarn_on_both_sides(rig, tiny, tmp_path):
    adapter = [f"{tiny_models.write_adapter(tmp_path / 'adapter.gguf')}:0.5"]
    pair = Pair.start(rig, tiny(), ctx=1024, lora_scaled=adapter, rope_scaling="yarn", rope_scale=4, yarn_orig_ctx=256)
    prompt = fresh_prompt(600)
    answer = hand_off(pair.client, prompt)
    chosen = [entry.chosen.logprob for entry in answer.logprobs]

    def distance(**tuning):
        with Reference(Weights([tiny()], **tuning), 1024) as reference:
            rows = reference.logits(prompt, answer.tokens)
        return np.abs(
            [log_softmax(row)[token] for row, token in zip(rows, answer.tokens, strict=True)] - np.array(chosen)
        ).max()

    rope, adapters = Rope("yarn", rope_freq_scale=0.25, yarn_orig_ctx=256), resolve_adapters([], adapter)
    assert distance(rope=rope, adapters=adapters) < TOLERANCE < min(distance(rope=rope), distance(adapters=adapters))


def test_a_tensor_split_grows_to_its_gpus_and_hands_off_to_state_in_ram(rig, tiny):
    model, small = tiny(width=256), {"ubatch_size": 16}
    split = GpuWorker(rig, model, "prefill", [40, 40], split_mode="tensor", fit_share=2, **small)
    in_ram = GpuWorker(rig, model, "decode", [64], kv_offload=False, **small)
    pair = pair_of(rig, model, split, in_ram)
    prompt = fresh_prompt(400)
    assert drift(model, prompt, hand_off(pair.client, prompt)) < TOLERANCE
    grown, plain = (worker_status(pair.coordinator, node) for node in (split, in_ram))
    assert (grown.backend, plain.cells) == ("GPU0,GPU1", 16384)
    assert grown.cells > 65536
    assert all(16 << 20 < held < 20 << 20 for held in split.held())
    assert re.findall(r"memory on (\w+): .* state (\d+) MiB", in_ram.log()) == [("GPU0", "0"), ("CPU", "5")]
    assert "llama.cpp" not in split.log() + in_ram.log()
    assert "flash attention" not in split.log()
