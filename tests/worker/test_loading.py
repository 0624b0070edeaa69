"""From settings to an engine, on real llama.cpp: the estimate of memory, and what each engine flag does."""

import logging
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gguf
import llama_cpp
import numpy as np
import psutil
import pytest

from kvrelay_chaos import tiny_models
from kvrelay_worker import models
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine.breakdown import breakdown
from kvrelay_worker.engine.context import Run
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.estimate import needs_of
from kvrelay_worker.engine.layout import EngineOptions, lay_out
from kvrelay_worker.engine.rope import Rope
from kvrelay_worker.engine.shape import open_context
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import ModelError
from kvrelay_worker.startup import host_memory
from kvrelay_worker.startup.fitting import ram_cache_bytes
from kvrelay_worker.startup.loading import load_engine
from support import TOLERANCE

MIB = 1 << 20
PROMPT = np.random.default_rng(0).integers(tiny_models.N_VOCAB, size=200).tolist()
ALL_MODELS = [*tiny_models.FAMILIES, "qwen35moe"]


def load(path, beside=(), **settings):
    config = WorkerConfig(**{"model": str(path), "ctx": 1024, "slots": 2, **settings})
    return load_engine(config, models.resolve(str(path)), Engine, beside=beside)


def logits(engine):
    engine.clear(0)
    for start in range(0, len(PROMPT), engine.batch_tokens):
        (row,) = engine.evaluate([Run(0, PROMPT[start : start + engine.batch_tokens], start, True)])
    return row.copy()


def distance(one, other):
    return np.abs(logits(one) - logits(other)).max()


def handles(engine):
    return [memory.context._handle for memory in engine._memories]


@pytest.mark.parametrize("family", ALL_MODELS)
@pytest.mark.parametrize(
    "options",
    [
        EngineOptions(8, 1),
        EngineOptions(3, 1, 6000, "q8_0", "q8_0", exact=True),
        EngineOptions(4, 1, 4000, draft_tokens=4, flash_attention=False, micro_batch_tokens=64),
    ],
)
def test_the_estimate_is_near_what_a_real_load_allocates(tiny, family, options):
    estimate = needs_of(Weights([tiny(family)], dry=True), options)["CPU"]
    engine = Engine(Weights([tiny(family)]), "", options)
    real = [breakdown(handle)["CPU"] for handle in handles(engine)]
    assert estimate.total == pytest.approx(real[0].weights + sum(one.state + one.buffers for one in real), rel=0.1)
    assert estimate.weights == pytest.approx(tiny(family).stat().st_size, rel=0.1)
    engine.close()


RESIDENT = """
import sys, psutil
from pathlib import Path
from kvrelay_worker.engine import context, engine, estimate, layout, library, weights
paths, ctx, filled = [Path(sys.argv[1])], int(sys.argv[2]), int(sys.argv[3])
options = layout.EngineOptions(slots=8, threads=1, ctx=ctx)
library.start()
before = psutil.Process().memory_info().rss
loaded = engine.Engine(weights.Weights(paths), "", options)
for start in range(0, filled, 256):
    loaded.evaluate([context.Run(0, [5] * 256, start, True)])
growth = psutil.Process().memory_info().rss - before
print(estimate.needs_of(weights.Weights(paths, dry=True), options)["CPU"].total, growth)
"""


def assert_near_resident(path, ctx, filled):
    output = subprocess.check_output([sys.executable, "-c", RESIDENT, path, str(ctx), str(filled)])
    estimate, growth = map(int, output.split())
    print(f"{path.name}, {ctx}: estimate {estimate / MIB:.1f} MiB, resident {growth / MIB:.1f} MiB")
    assert estimate == pytest.approx(growth, rel=0.1)


@pytest.mark.real_model
@pytest.mark.parametrize(("ctx", "filled"), [(16384, 0), pytest.param(2048, 2048, marks=pytest.mark.optin)])
def test_resident_memory_of_the_real_model(ctx, filled):
    assert_near_resident(models.resolve(models.DEFAULT_MODEL).paths[0], ctx, filled)


@pytest.mark.optin
@pytest.mark.parametrize("family", [family for family in ALL_MODELS if family != "qwen2vl"])  # it has one width only
def test_resident_memory_of_each_family(tiny, family):
    assert_near_resident(tiny(family, width=1024), 2048, 2048)


def test_the_estimate_covers_an_mtp_head_and_its_context(tiny):
    options, paths = EngineOptions(4, 1, 4096, draft_tokens=4), [tiny("qwen35", mtp=True)]
    estimate = needs_of(Weights(paths, mtp=True, dry=True), options, mtp=True)["CPU"]
    weights = Weights(paths, mtp=True)
    shape = lay_out(weights, options).shape
    target = open_context(weights, shape)
    main, head = (breakdown(one)["CPU"] for one in (target, open_context(weights, replace(shape, snapshots=0), target)))
    assert estimate.total == pytest.approx(main.total + head.state + head.buffers, rel=0.1)


def test_a_context_too_large_for_a_dry_run_is_extrapolated(tiny):
    dry = Weights([tiny()], dry=True)
    small, huge = (needs_of(dry, EngineOptions(1, 1, ctx))["CPU"] for ctx in (1 << 16, 1 << 30))
    assert (huge.weights, huge.state) == (small.weights, pytest.approx(small.state << 14, rel=0.01))


def test_the_context_shrinks_to_fit_and_leaves_room_beside(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(host_memory, "free_bytes", lambda: (128 + 12) * MIB)
    projector = tmp_path / "projector.gguf"
    projector.write_bytes(b"GGUF" + bytes(4 * MIB))
    alone, with_projector, with_draft = (
        load(tiny(), beside, ctx=None).pool_tokens for beside in ([], [projector], [tiny(seed=1)])
    )
    assert 16384 > alone > with_projector > with_draft >= 4096  # a draft model has state and buffers too
    assert f"running with --ctx {alone}" in caplog.text
    assert "lower --cache-ram" in caplog.text
    with pytest.raises(ModelError, match=rf"CPU needs .* It fits with --ctx {alone}\."):
        load(tiny(), ctx=16384)
    with pytest.raises(ModelError, match="with 16000 tokens"):
        load(tiny(), ctx=None, fit_ctx=16000)
    assert load(tiny(), ctx=16384, fit="off").pool_tokens == 16384


def test_the_default_fingerprint_is_that_of_stored_state(tiny):
    assert load(tiny()).fingerprint | {"engine": ""} == {
        "weights": models.weights_digest(models.resolve(str(tiny()))),
        "engine": "",
        "type_k": "f16",
        "type_v": "f16",
        "layout": "dense, flash attention, pages of 256",
        "rope": "the model's",
        "exact": "false",
    }


YARN = {"rope_scaling": "yarn", "rope_scale": 4.0, "yarn_orig_ctx": 512}


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, {"rope_freq_base": 500.0}),
        ({}, {"rope_scale": 2.0}),
        ({}, {"rope_freq_scale": 0.25}),
        ({"rope_scale": 4.0}, {"rope_scaling": "none"}),
        (YARN, {"rope_scaling": "linear"}),
        (YARN, {"yarn_orig_ctx": 64}),
        (YARN, {"yarn_ext_factor": 0.5}),
        (YARN, {"yarn_ext_factor": 0.0}),
        ({}, {"yarn_attn_factor": 1.5}),
        (YARN, {"yarn_beta_fast": 4.0}),
        (YARN, {"yarn_beta_slow": 8.0}),
    ],
)
def test_each_rope_flag_changes_the_logits_and_the_fingerprint(tiny, base, change):
    one, other = load(tiny(), **base), load(tiny(), **base | change)
    assert distance(one, other) > TOLERANCE
    assert one.fingerprint["rope"] != other.fingerprint["rope"]
    assert Rope.parse(other.fingerprint["rope"]) == other.weights.rope
    before = logits(other)
    other.rebuild(0)  # making a YaRN context changes llama.cpp's record of the model
    assert (logits(other) == before).all()


def test_scaling_stretches_the_trained_length(tiny):
    assert load(tiny(), ctx=0, **YARN).pool_tokens == 2048
    by_scale, by_frequency = load(tiny(), rope_scale=3.0), load(tiny(), rope_freq_scale=0.33333334)
    assert by_scale.fingerprint == by_frequency.fingerprint


def test_long_rope_factors_are_in_the_fingerprint(tmp_path):
    model = tiny_models._Builder(tmp_path / "long.gguf", "llama", 0, 64, 16)
    model.vocabulary(tiny_models.CHAT_TEMPLATE)
    tiny_models.FAMILIES["llama"](model)
    model.writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
    model.writer.add_rope_scaling_orig_ctx_len(1024)
    model.tensor("rope_factors_long.weight", 16, mean=4.0, spread=0.0)
    model.tensor("rope_factors_short.weight", 16, mean=1.0, spread=0.0)
    model.finish()
    engines = [load(tmp_path / "long.gguf", ctx=ctx) for ctx in (512, 768, 769, 4096)]
    same_logits = [distance(engines[0], engine) < TOLERANCE for engine in engines]
    assert [engine.fingerprint == engines[0].fingerprint for engine in engines] == same_logits == [1, 1, 0, 0]


def test_an_adapter_counts_by_content_and_scale(tiny, tmp_path):
    one, two = (str(tiny_models.write_adapter(tmp_path / f"{seed}.gguf", seed=seed)) for seed in (1, 2))
    copy = str(shutil.copy(one, tmp_path / "with: colon.gguf"))
    groups = [
        [{}, {"lora_scaled": [f"{one}:0"]}],
        [{"lora": [one]}, {"lora_scaled": [f"{copy}:1"]}],
        [{"lora": [two]}],
        [{"lora_scaled": [f"{one}:0.5"]}],
        [{"lora": [one, two]}, {"lora": [two, copy]}],
    ]
    engines = [(index, load(tiny(), **settings)) for index, group in enumerate(groups) for settings in group]
    for index, engine in engines:
        for other_index, other in engines:
            assert (engine.fingerprint["weights"] == other.fingerprint["weights"]) == (index == other_index)
            assert (distance(engine, other) < TOLERANCE) == (index == other_index)
    before = logits(engine)
    engine.rebuild(0)
    assert np.abs(logits(engine) - before).max() < TOLERANCE
    with pytest.raises(ModelError, match="--exact takes at most one"):
        load(tiny(), exact=True, lora=[one, two])


def test_a_wrong_adapter_is_refused(tiny, tmp_path):
    (tmp_path / "adapter.safetensors").write_bytes(bytes(16))
    for path, cause in {
        tmp_path / "absent.gguf": "does not exist",
        tmp_path / "adapter.safetensors": "convert_lora_to_gguf",
        tiny(): "general.type",
        tiny_models.write_adapter(tmp_path / "gemma.gguf", "gemma3"): "arch mismatch",
        tiny_models.write_adapter(tmp_path / "wide.gguf", width=128): "incorrect shape",
    }.items():
        with pytest.raises(ModelError, match=cause):
            load(tiny(), lora=[str(path)])


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"batch_size": 64, "ubatch_size": 1, "slots": 64}, (64, 1)),
        ({"batch_size": 100, "ubatch_size": 4096}, (100, 100)),
        ({"ubatch_size": 1024}, (1024, 1024)),
        ({"batch_size": 65536}, (1280, 512)),
        ({"batch_size": 2048, "exact": True}, (256, 256)),
    ],
)
def test_batch_sizes_reach_llama_cpp(tiny, family, settings, sizes):
    engine = load(tiny(family), threads_batch=2 if family == "llama" else None, **settings)
    handle = handles(engine)[0]
    assert (llama_cpp.llama_n_batch(handle), llama_cpp.llama_n_ubatch(handle)) == sizes
    assert (llama_cpp.llama_n_threads(handle), llama_cpp.llama_n_threads_batch(handle)) == (1, 1 + (family == "llama"))
    llama_cpp.llama_set_n_threads(handle, 1, 1)
    assert distance(engine, load(tiny(family))) < TOLERANCE
    assert len(engine.evaluate([Run(slot, [5], engine.next_pos(slot), True) for slot in range(engine.slots)])) > 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 63}, "--batch-size 63 is below 64"),
        ({"batch_size": 64, "slots": 65}, "--batch-size 64 is below 65"),
        ({"exact": True, "ubatch_size": 128}, "--exact evaluates 256"),
        ({"speculate": "ngram", "draft_max": 8, "ubatch_size": 5}, "raise --ubatch-size to 6"),
        ({"flash_attn": "off", "cache_type_v": "q8_0"}, "needs --flash-attn on"),
        ({"rope_scale": 2.0, "rope_freq_scale": 0.5}, "one or the other"),
        ({"mlock": True, "load_mode": "dio"}, "one or the other"),
        ({"override_tensor": ["exps=CUDA7"]}, "the devices in use are CPU"),
        ({"override_tensor": ["(?P<name>exps)=CPU"]}, "check --override-tensor"),
        ({"ctx": 1}, "too few tokens"),
    ],
)
@pytest.mark.parametrize("fit", ["on", "off"])
def test_what_would_abort_is_refused(tiny, settings, message, fit):
    with pytest.raises(ModelError, match=message):
        load(tiny("qwen35"), fit=fit, **settings)


def test_quantized_keys_need_whole_blocks_without_flash_attention_too(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_models, "_HEAD_WIDTH", 48)
    with pytest.raises(ModelError, match="multiple of 32"):
        load(tiny_models.write(tmp_path / "m.gguf", "llama"), flash_attn="off", cache_type_k="q8_0")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("mmap", "mlock"), [(True, False), (True, True), (False, False), (False, True)])
def test_mmap_and_mlock_show_in_the_process(tiny, tmp_path, caplog, mmap, mlock):
    def locked_kib():
        return int(Path("/proc/self/status").read_text().split("VmLck:")[1].split()[0])

    path, before_kib = shutil.copy(tiny(), tmp_path / "own.gguf"), locked_kib()
    load(path, mmap=mmap, mlock=mlock)
    assert (str(path) in {area.path for area in psutil.Process().memory_maps()}) == mmap
    assert (locked_kib() > before_kib or "could not lock" in caplog.text) == mlock


def test_offload_without_effect_is_warned_of(tiny, caplog):
    caplog.set_level(logging.WARNING)
    load(tiny("qwen35moe"), n_cpu_moe=1, override_tensor=["attn_q=cpu"], cache_ram=0)
    assert not caplog.messages
    load(tiny(), cpu_moe=True, override_tensor=["attn_q=CPU", "atn_k=CPU"], cache_ram=0)
    assert [message.split()[1] for message in caplog.messages] == ["atn_k=CPU", "and"]


ON_GPUS = """
import logging, sys
from kvrelay_worker import models
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.startup.loading import load_engine
for settings in ({}, {"cache_type_v": "q8_0"}, {"flash_attn": "off"}, {"ctx": None, "slots": None}):
    config = WorkerConfig(**{"model": sys.argv[1], "ctx": 8192, "fit_target": 0, "ubatch_size": 8, **settings})
    engine = load_engine(config, models.resolve(config.model), Engine)
    print(engine.batch_tokens, engine.slots, engine.pool_tokens, engine.slot_tokens)
    engine.close()
"""


def test_defaults_on_two_gpus_that_lack_flash_attention(tiny, tmp_path):
    (tmp_path / "on_gpus.py").write_text(ON_GPUS)
    command = [
        sys.executable,
        "-m",
        "pretend_gpus",
        "256,256",
        tmp_path / "ledger",
        "on_gpus",
        tiny(trained_tokens=4096),
    ]
    environment = os.environ | {"PRETEND_GPUS_LACK": "FLASH_ATTN_EXT", "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True, check=True
    )
    assert result.stdout.splitlines() == [*["4096 8 8192 8192"] * 3, f"4096 64 {64 * 4096} 4096"]
    assert re.findall(r"cannot run flash attention .* V (\w+)", result.stderr) == ["f16", "q8_0", "f16"]


def test_the_ram_cache_grows_with_the_pool_within_a_share_of_free_ram(monkeypatch):
    def cache_gib(pool_tokens, free_gib, given=None):
        monkeypatch.setattr(host_memory, "free_bytes", lambda: free_gib << 30)
        packer = SimpleNamespace(
            state_sizes=lambda: (1 << 17, 0), engine=SimpleNamespace(pool_tokens=pool_tokens, slots=8)
        )
        return ram_cache_bytes(WorkerConfig(model="m", cache_ram=given), packer) >> 30

    assert [cache_gib(4096, 512), cache_gib(1 << 18, 512), cache_gib(1 << 18, 64), cache_gib(1 << 18, 4)] == [
        2,
        32,
        8,
        2,
    ]
    assert cache_gib(1 << 18, 512, given=0) == 0
