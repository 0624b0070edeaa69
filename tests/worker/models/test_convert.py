"""Conversion from safetensors: the same bytes everywhere, nothing half-written, and no guessing."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from kvrelay_worker.models import resolve, weights_digest
from kvrelay_worker.models.convert import cached, safetensors
from kvrelay_worker.models.convert import writer as convert
from kvrelay_worker.models.convert.source import SourceModel
from worker.models import sources


def digest_of(folder):
    return weights_digest(resolve(str(folder)))


def test_the_output_changes_only_with_the_converter_version(tmp_path):
    """Hosts with different files for one model cannot exchange state, so a change here needs a new version."""
    folder = sources.write(tmp_path / "m", **sources.VARIANTS["llama3-gqa-tied"])
    expected = {2: "6e8b4c3618e0a988f0119ef85952352a74cdf7cd7c37fa51fb0a1618359ce9ee"}
    assert digest_of(folder) == expected[cached.CONVERTER_VERSION]


def test_name_sharding_and_process_do_not_show_in_the_output(tmp_path):
    templates = [{"name": name, "template": name} for name in ("default", "tool_use", "rag", "a", "b")]
    code = "import sys; from kvrelay_worker.models import *; print(weights_digest(resolve(sys.argv[1])))"
    digests = set()
    for n in (1, 3):
        folder = sources.write(tmp_path / f"model{n}", shards=n)
        sources.edit_json(folder / "tokenizer_config.json", chat_template=templates)
        environment = os.environ | {"PYTHONHASHSEED": str(n)}
        digests.add(subprocess.check_output([sys.executable, "-c", code, folder], env=environment))
    assert len(digests) == 1


def test_equivalent_source_models_give_one_file(tmp_path):
    def add_frequencies(tensors):
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)

    rope = sources.LLAMA3_ROPE
    old = sources.write(tmp_path / "old", rope_scaling=rope, rope_theta=7e4, edit=add_frequencies)
    new = sources.write(tmp_path / "new", rope_parameters=rope | {"rope_theta": 7e4}, rope_theta=None)
    assert digest_of(old) == digest_of(new)


def test_converts_again_only_after_a_change(tmp_path, capsys, monkeypatch):
    folder = sources.write(tmp_path / "my-model")

    def converts():
        assert resolve(f"{folder}/").name == "my-model"
        return "Converting" in capsys.readouterr().err

    assert [converts(), converts()] == [True, False]
    sources.write(folder, edit=lambda tensors: tensors["model.norm.weight"].fill(2))
    assert [converts(), converts()] == [True, False]
    (folder / "chat_template.jinja").write_text("new")
    assert [converts(), converts()] == [True, False]
    monkeypatch.setattr(cached, "CONVERTER_VERSION", cached.CONVERTER_VERSION + 1)
    assert [converts(), converts()] == [True, False]


def test_memory_does_not_grow_with_the_model(tmp_path, monkeypatch):
    folder = sources.write(tmp_path / "m", hidden_size=256, intermediate_size=1024, num_hidden_layers=8)
    source = SourceModel("m", frozenset(os.listdir(folder)), folder.joinpath)
    convert.write_gguf(source, tmp_path / "whole.gguf")
    monkeypatch.setattr(safetensors, "_CHUNK_VALUES", 10_000)
    tracemalloc.start()
    try:
        convert.write_gguf(source, tmp_path / "chunked.gguf")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < (tmp_path / "chunked.gguf").stat().st_size / 4
    assert (tmp_path / "chunked.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"architectures": ["Gemma3ForCausalLM"]}, "the Gemma3ForCausalLM architecture"),
        ({"architectures": None, "model_type": "gpt2"}, "the gpt2 architecture"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"dtype": "I8"}, "I8 weights"),
        ({"hidden_act": "gelu"}, "gelu activation"),
        ({"partial_rotary_factor": 0.5}, "only a part of each head"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic RoPE scaling"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "its own beta_fast"),
        ({"rope_scaling": {"type": "linear"}}, "malformed (KeyError('factor'))"),
        ({"max_position_embeddings": "long"}, "no valid max_position_embeddings"),
        ({"vocab_size": 280}, "more tokens than the model's 280"),
        ({"edit": lambda tensors: tensors.pop("lm_head.weight")}, "lm_head.weight is missing"),
        ({"edit": lambda tensors: tensors.update(extra=np.ones(1, "f"))}, "no part of a Llama (extra)"),
        ({"edit": lambda tensors: tensors.update({"model.norm.weight": np.ones(3, "f")})}, "has shape (3,)"),
        ({"edit": lambda tensors: tensors["lm_head.weight"][5].fill(np.nan)}, "lm_head.weight holds NaN"),
    ],
)
def test_refuses_what_it_cannot_convert_and_leaves_nothing(tmp_path, home, refusal, options, expected):
    assert expected in refusal(sources.write(tmp_path / "m", **options))
    assert [path for path in home.rglob("*") if path.suffix in (".gguf", ".partial")] == []


SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("filename", "change", "expected"),
    [
        (SHARD, None, f"{SHARD} is missing"),
        (SHARD, lambda data: data[:-1], "it ends before"),
        (SHARD, lambda data: b"<html>" + data, "not a whole safetensors file"),
        (SHARD, lambda data: data.replace(b'"BF16"', b' "F32"'), "does not fit its shape"),
        (SHARD, lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors.index.json", lambda _: b"{}", "no weight_map"),
        ("config.json", None, "config.json is missing"),
        ("config.json", lambda data: data[:-1], "config.json is not JSON"),
        ("tokenizer.model", lambda data: data[:-1], "not a SentencePiece model"),
        ("tokenizer.model", None, "neither tokenizer.json nor tokenizer.model"),
        ("tokenizer.model", lambda _: b"IQ== 0\nIg== 1\n", "not a SentencePiece model"),
    ],
)
def test_names_the_damaged_file(tmp_path, refusal, filename, change, expected):
    path = sources.write(tmp_path / "m", shards=2) / filename
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    assert expected in refusal(path.parent)


def test_an_unwritable_cache_names_the_setting(tmp_path, home, refusal):
    home.write_text("a file where the folder should be")
    assert "set KVRELAY_HOME" in refusal(sources.write(tmp_path / "m"))


def test_what_a_killed_conversion_left_is_replaced(tmp_path):
    folder = sources.write(tmp_path / "m")
    (path,) = resolve(str(folder)).paths
    whole = path.read_bytes()
    path.rename(path.with_suffix(".partial")).write_bytes(bytes(2 * len(whole)))
    assert resolve(str(folder)).paths[0].read_bytes() == whole
    assert not path.with_suffix(".partial").exists()
