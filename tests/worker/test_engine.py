"""The engine's guards, its offload flags, and the watchdog."""

import ctypes
import functools

import numpy as np
import pytest

from bare_handoff import hand_off
from kvrelay_chaos import tiny_models
from kvrelay_common.cuts import Cuts
from kvrelay_worker.engine import library
from kvrelay_worker.engine.context import Run
from kvrelay_worker.engine.drafter import Drafter
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.layout import EngineOptions
from kvrelay_worker.engine.offload import Offload, model_params
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import EngineError, ModelError
from kvrelay_worker.scheduler.watchdog import Watchdog


def open_engine(path, **options):
    return Engine(Weights([path]), "digest", EngineOptions(**{"slots": 2, "threads": 1, "ctx": 1024, **options}))


def test_calls_that_would_abort_are_errors(tiny):
    engine = open_engine(tiny())
    with pytest.raises(EngineError, match="a batch takes"):
        engine.evaluate([Run(0, [5] * 5000, 0, True)])
    with pytest.raises(EngineError, match="no sequence 9"):
        engine.evaluate([Run(9, [5], 0, True)])


def test_a_page_must_be_consumed_exactly_and_lie_where_it_says(tiny):
    engine = open_engine(tiny())
    engine.evaluate([Run(0, [5] * 100, 0, False)])
    page = engine.export_page(0, 0, 100)
    with pytest.raises(EngineError, match=f"read {len(page)} of {len(page) + 8} bytes"):
        engine.import_page(1, np.concatenate([page, page[:8]]), 0, 100, 100)
    with pytest.raises(EngineError, match="read 0 of"):
        engine.import_page(1, page[:-8], 0, 100, 100)
    with pytest.raises(EngineError, match="outside 256 to 355"):
        engine.import_page(1, page, 256, 356, 356)
    engine.import_page(1, page, 0, 100, 100)
    assert (engine.next_pos(1), engine.holds_cells(1, 100), engine.holds_cells(1, 101)) == (100, True, False)


def test_the_fingerprint_covers_state_and_not_offload(tiny):
    base = open_engine(tiny()).fingerprint_digest
    assert open_engine(tiny(), slots=3, threads=2, ctx=512).fingerprint_digest == base
    assert open_engine(tiny(), batch_tokens=64, micro_batch_tokens=8, batch_threads=2).fingerprint_digest == base
    for options in ({"type_k": "q8_0"}, {"type_v": "q8_0"}, {"exact": True}, {"flash_attention": False}):
        assert open_engine(tiny(), **options).fingerprint_digest != base


def test_offload_reaches_llama_cpp(monkeypatch):
    gpus = [library.Device("CUDA0", True, 0x10), library.Device("CUDA1", True, 0x20)]
    monkeypatch.setattr(library, "devices", lambda: gpus)
    assert model_params(Offload()).n_gpu_layers == -1  # all
    params = model_params(Offload(gpu_layers=7, devices=("cuda1", "CUDA0"), tensor_split=(3, 1)))
    assert (params.n_gpu_layers, params.tensor_split[:3]) == (7, [3, 1, 0])
    assert ctypes.cast(params.devices, ctypes.POINTER(ctypes.c_size_t))[:3] == [0x20, 0x10, 0]
    with pytest.raises(ModelError, match="this build has CUDA0, CUDA1"):
        model_params(Offload(devices=("Metal",)))


def test_the_limit_for_a_hang_follows_the_measured_step():
    watchdog = Watchdog(floor_s=4, token_s=0.001)
    watchdog.measured(1, 100, 0.01)
    watchdog.measured(256, 256, 30)
    watchdog.begin(0, tokens=1, context_tokens=100)
    assert (watchdog.is_stuck(3.9), watchdog.is_stuck(4.1)) == (False, True)
    watchdog.begin(0, tokens=256, context_tokens=512)
    assert (watchdog.is_stuck(299), watchdog.is_stuck(301)) == (False, True)
    assert watchdog.limit_s(256, 8192) == 4 * 300  # attention has grown since
    assert (watchdog.is_hopeless(419), watchdog.is_hopeless(421)) == (False, True)
    watchdog.end()
    assert not watchdog.is_stuck(1e9)


@pytest.mark.parametrize(
    ("kv_type", "flash"),
    [*((kind, True) for kind in ("f16", "bf16", "f32", "q8_0", "q4_0")), ("f16", False), ("f32", False)],
)
@pytest.mark.parametrize("family", ["llama", "qwen2vl", "gemma3", "mamba2", "qwen35"])
def test_the_scan_reaches_the_end_of_every_kind_of_state(tiny, family, kv_type, flash):
    engine = open_engine(tiny(family), type_k=kv_type, type_v=kv_type, flash_attention=flash)
    engine.evaluate([Run(0, list(range(5, 105)), 31_740, False)])  # as f16, these positions would be NaN
    blobs = [(engine.export_page(0, 31_740, 31_840), False)] if family != "mamba2" else []
    for blob, checkpoint in blobs + [(engine.export_checkpoint(0), True)] * engine.needs_checkpoint:
        assert engine.is_finite(blob, checkpoint=checkpoint)
        end = len(blob) - (0 if checkpoint else 64)  # a page ends with an empty checkpoint
        blob[end - 36 : end] = 0xFF
        assert not engine.is_finite(blob, checkpoint=checkpoint)


@pytest.mark.parametrize("family", ["mamba", "qwen35"])
def test_a_checkpoint_of_two_states_would_abort(tiny, family):
    engine = open_engine(tiny(family))
    engine.evaluate([Run(0, [5, 6], 0, False)])
    checkpoint = engine.export_checkpoint(0)
    checkpoint[8] = 2
    with pytest.raises(EngineError, match="exactly one"):
        engine.import_checkpoint(1, checkpoint)


@pytest.mark.parametrize(
    ("family", "drafts"), [("llama", False), ("gemma3", False), ("gemma3", True), ("qwen35", True)]
)
def test_state_is_exported_into_a_callers_buffer(tiny, family, drafts):
    engine = open_engine(tiny(family))
    drafter = Drafter(engine, open_engine(tiny(family, seed=1)), "", head=False) if drafts else None
    packer, runs, cuts = Packer(engine, drafter), [Run(0, [5] * 100, 0, False)], Cuts([5] * 100)
    engine.evaluate(runs)
    if drafter:
        drafter.begin(0)
        drafter.note(runs)
    exports = [(packer.page_bytes(cuts, 100), functools.partial(packer.export_page, 0, cuts, 100))]
    exports += [(packer.checkpoint_bytes(0), functools.partial(packer.export_checkpoint, 0))] * packer.needs_checkpoint
    for n_bytes, export in exports:
        buffer = np.full(n_bytes + 8, 0xAB, np.uint8)
        blob = export(out=buffer)
        assert (len(blob), blob.ctypes.data) == (n_bytes, buffer.ctypes.data)
        assert buffer.tobytes() == export().tobytes() + b"\xab" * 8
        with pytest.raises(EngineError, match="cannot be written"):
            export(out=buffer[: n_bytes - 1])


def test_a_slot_ends_where_learned_positions_do(tmp_path):
    model = tiny_models._Builder(tmp_path / "gpt2.gguf", "gpt2", 0, 64, 0)
    model.trained_tokens = 300
    model.vocabulary(tiny_models.CHAT_TEMPLATE)
    model.trunk(1)
    model.writer.add_layer_norm_eps(1e-5)
    model.tensor("position_embd.weight", 64, 300)
    model.tensor("output_norm.bias", 64)
    linear = {"attn_qkv": (64, 128), "attn_output": (64, 64), "ffn_up": (64, 128), "ffn_down": (128, 64)}
    for name, shape in (linear | {"attn_norm": (64,), "ffn_norm": (64,)}).items():
        model.tensor(f"blk.0.{name}.weight", *shape)
        model.tensor(f"blk.0.{name}.bias", shape[-1])
    model.finish()
    engine = open_engine(tmp_path / "gpt2.gguf", batch_tokens=512)
    assert (engine.slot_tokens, engine.batch_tokens, engine.pool_tokens) == (300, 300, 1024)


def test_scattered_cells_are_seen_to_be_slow_only_without_flash_attention(tiny):
    plain, flash = open_engine(tiny(), slots=3, flash_attention=False), open_engine(tiny(), slots=3)
    for engine in (plain, flash):
        engine.evaluate([Run(2, [5] * 256, 0, False)])
        for position in range(256):
            engine.evaluate([Run(slot, [5], position, False) for slot in (0, 1)])
    together, scattered = (min(plain.slow_export_s(slot, 0, 256) for _ in range(5)) for slot in (2, 0))
    assert scattered > 2 * together
    assert (flash.slow_export_s(0, 0, 256), plain.holds_cells(0, 256)) == (0, True)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_the_planner_is_told_the_size_of_a_bare_handoff(tiny, family):
    assert hand_off(tiny(family)) in ("dense", "mixed", "whole")
