"""`hf:` models, through the real client against a mock hub."""

import importlib
import json
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants, hf_hub_download, hf_hub_url

from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import resolve, resolve_projector, weights_digest
from worker.models import sources, upstream
from worker.models.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path):
    server = MockHub()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", server.url)
        patch.setenv("HF_HOME", str(tmp_path / "hf"))
        patch.setenv("HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            patch.delenv(name, raising=False)
        # The client reads its environment once, on import.
        importlib.reload(constants)
        assert hf_hub_url("org/repo", "file").startswith(server.url)
        yield server
    importlib.reload(constants)
    server.stop()


def ggufs(*names):
    return {name: b"GGUF" + name.encode() for name in names}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


SPLIT = ("Q6_K/m-00001-of-00002.gguf", "Q6_K/m-00002-of-00002.gguf")
OFFER = ggufs(
    "m-BF16.gguf",
    "m.f16.gguf",
    "m-Q4_K_M.gguf",
    "m_q4_k.gguf",
    "m-IQ4_XS-imatrix.gguf",
    "m-UD-Q4_K_XL.gguf",
    "mmproj-m-F16.gguf",
    "mmproj-m-Q8_0.gguf",
    "imatrix.gguf",
    "README.md",
    *reversed(SPLIT),
)


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":q4_k_m", ["m-Q4_K_M.gguf"]),
        (":Q4_K", ["m_q4_k.gguf"]),
        (":F16", ["m.f16.gguf"]),
        (":bf16", ["m-BF16.gguf"]),
        (":IQ4_XS", ["m-IQ4_XS-imatrix.gguf"]),
        (":ud-q4_k_xl", ["m-UD-Q4_K_XL.gguf"]),
        (":Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        (":Q6_K", list(SPLIT)),
        (":m-BF16.gguf", ["m-BF16.gguf"]),
    ],
)
def test_downloads_only_the_quantization_asked_for(hub, suffix, expected):
    hub.push("org/M-GGUF", OFFER)
    files = resolve(f"hf:org/M-GGUF{suffix}")
    assert files.name == "M-GGUF"
    assert [path.read_bytes() for path in files.paths] == [OFFER[name] for name in expected]
    assert hub.downloads == expected


def test_a_lone_model_needs_no_quantization_in_its_name_and_loads(hub, tiny):
    hub.push("org/m", {"model.gguf": tiny().read_bytes()} | ggufs("mmproj-F16.gguf"))
    with upstream.loaded(*resolve("hf:org/m").paths) as weights:
        assert weights.architecture == "llama"


@pytest.mark.parametrize(
    ("files", "suffix", "expected"),
    [
        (OFFER, ":Q8_0", "no Q8_0: write hf:org/m:QUANT with one of BF16, F16, IQ4_XS, Q4_K, Q4_K_M, Q6_K, UD-Q4_K_XL"),
        (ggufs("m-Q4_K_M.gguf"), ":Q4_K", "has no Q4_K:"),
        (ggufs("m-BF16.gguf"), ":F16", "has no F16:"),
        (ggufs("m-Q2_K.gguf", "m-IQ1_S.gguf"), "", "no default quantization"),
        (ggufs("1b-Q8_0.gguf", "3b-Q8_0.gguf"), "", "one of 1b-Q8_0.gguf, 3b-Q8_0.gguf"),
        (ggufs(SPLIT[0]), "", f"lacks {SPLIT[1]}"),
        (ggufs("mmproj-F16.gguf", "pytorch_model.bin"), "", "neither a GGUF model nor"),
        (ggufs("model.safetensors"), ":Q4_0", "convert to Q8_0 only"),
        (ggufs("eagle3-m-Q8_0.gguf"), "", "only drafters"),
        (ggufs("m-Q4_0.gguf", "mtp-m-Q8_0.gguf"), ":Q8_0", "has no Q8_0"),
        (OFFER, "@v9", "no such revision"),
    ],
)
def test_refuses_before_downloading(hub, refusal, files, suffix, expected):
    hub.push("org/m", files)
    assert expected in refusal(f"hf:org/m{suffix}")
    assert hub.downloads == []


def test_each_failure_of_the_hub_has_its_own_message(hub, refusal, monkeypatch):
    hub.push("org/gated", OFFER)
    hub.gated.add("org/gated")
    hub.push("org/page", {"m.gguf": b"<html>"})
    assert "is gated" in refusal("hf:org/gated")
    assert "was not found" in refusal("hf:org/absent")
    assert "not a valid repository name" in refusal("hf:org/a--b")
    assert "not a GGUF file" in refusal("hf:org/page")
    hub.failure_status = 503
    assert "HTTP 503" in refusal("hf:org/m")
    hub.stop()
    assert "check the network" in refusal("hf:org/m")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    importlib.reload(constants)
    assert "HF_HUB_OFFLINE is set" in refusal("hf:org/m")


def test_a_restart_asks_the_hub_nothing_and_keeps_its_commit(hub, home):
    old = hub.push("org/m", {"m-Q8_0.gguf": b"GGUF old"})
    first = resolve("hf:org/m")
    hub.push("org/m", {"m-Q8_0.gguf": b"GGUF new"})
    hub.requests.clear()
    assert resolve("hf:org/m") == resolve("hf:org/m:q8_0") == first
    assert hub.requests == []

    shutil.rmtree(home / "pins" / "org" / "m")
    assert resolve("hf:org/m").paths[0].read_bytes() == b"GGUF new"
    assert resolve(f"hf:org/m@{old}:Q8_0") == first


def test_a_deleted_download_or_a_damaged_lock_is_fetched_again(hub, home, tmp_path):
    hub.push("org/m", ggufs("m.gguf"))
    first = resolve("hf:org/m")
    shutil.rmtree(tmp_path / "hf")
    assert resolve("hf:org/m") == first
    (lock,) = (home / "pins").rglob("*.json")
    lock.write_text('{"commit": ')
    assert resolve("hf:org/m") == first
    assert hub.downloads == ["m.gguf", "m.gguf"]


def test_safetensors_convert_once_per_commit_to_the_bytes_a_folder_gives(hub, home, tmp_path):
    folder = sources.write(tmp_path / "source", shards=2)
    hub.push("org/m", contents(folder) | ggufs("pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx"))
    files = resolve("hf:org/m")
    assert files.name == "m"
    assert sorted(hub.downloads) == sorted(contents(folder))
    assert weights_digest(files) == weights_digest(resolve(str(folder)))

    shutil.rmtree(tmp_path / "hf")
    hub.requests.clear()
    assert resolve("hf:org/m") == resolve("hf:org/m:q8_0") == files
    assert hub.requests == []

    hub.push("org/m", contents(sources.write(tmp_path / "next", rope_theta=1e6)))
    shutil.rmtree(home / "pins")
    assert weights_digest(resolve("hf:org/m")) != weights_digest(files)


def test_another_architecture_costs_only_its_config(hub, refusal, tmp_path):
    hub.push("org/m", contents(sources.write(tmp_path / "source", architectures=["Qwen3ForCausalLM"])))
    assert "Qwen3ForCausalLM" in refusal("hf:org/m")
    assert hub.downloads == ["config.json"]


def test_workers_that_start_together_convert_once(hub, tmp_path):
    hub.push("org/m", contents(sources.write(tmp_path / "source")))
    code = "from kvrelay_worker.models import *; print(weights_digest(resolve('hf:org/m')))"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(3)]
    outputs = [worker.communicate() for worker in workers]
    assert [out for out, _ in outputs] == [weights_digest(resolve("hf:org/m")) + "\n"] * 3
    assert sum("Converting" in err for _, err in outputs) == 1


def test_a_repositorys_projector_is_found_and_locked_with_its_model(hub):
    hub.push("org/V-GGUF", OFFER)
    hub.push("org/Text-GGUF", ggufs("m-Q4_K_M.gguf"))
    assert resolve_projector("none", "hf:org/V-GGUF") is None
    assert resolve_projector(None, "hf:org/Text-GGUF") is None
    assert resolve_projector("hf:org/V-GGUF:q8_0", "model.gguf").name == "mmproj-m-Q8_0.gguf"
    with pytest.raises(ModelError, match="has no projector"):
        resolve_projector("hf:org/Text-GGUF", "model.gguf")
    resolve("hf:org/V-GGUF")
    hub.push("org/V-GGUF", ggufs("m-Q4_K_M.gguf", "mmproj-new-F16.gguf"))
    assert resolve_projector(None, "hf:org/V-GGUF").name == "mmproj-m-F16.gguf"
    hub.failure_status = 500
    assert resolve_projector(None, "hf:org/V-GGUF").name == "mmproj-m-F16.gguf"


DRAFTERS = ["MTP/m-Q4_K_M.gguf", *(f"{kind}-m-Q4_K_M.gguf" for kind in ("mtp", "dflash", "eagle3", "dspark"))]


@pytest.mark.parametrize(
    ("names", "suffix", "expected"),
    [
        ([*DRAFTERS, "m-Q8_0.gguf"], "", "m-Q8_0.gguf"),
        ([*DRAFTERS, "m-Q4_K_M.gguf"], ":Q4_K_M", "m-Q4_K_M.gguf"),
        ([*DRAFTERS, "m.gguf"], "", "m.gguf"),
        ([*DRAFTERS, "m.gguf"], f":{DRAFTERS[0]}", DRAFTERS[0]),
        (["m-MTP-Q4_K_M.gguf", "m-MTP-Q8_0.gguf"], "", "m-MTP-Q4_K_M.gguf"),
        (["m-UD-Q4_K_M.gguf", "m-Q8_0.gguf"], "", "m-UD-Q4_K_M.gguf"),
        (["m-UD-Q4_K_M.gguf", "m-Q8_0.gguf"], ":q4_k_m", "m-UD-Q4_K_M.gguf"),
        (["m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"], ":Q4_K_M", "m-Q4_K_M.gguf"),
        (["m-I-Compact.gguf", "m-I-Quality.gguf"], ":i-compact", "m-I-Compact.gguf"),
    ],
)
def test_drafters_are_passed_over_and_a_tag_is_a_whole_word(hub, names, suffix, expected):
    hub.push("org/m", ggufs(*names))
    resolve(f"hf:org/m{suffix}")
    assert hub.downloads == [expected]


@pytest.mark.parametrize(
    ("projectors", "expected"),
    [
        (["3b/mmproj-F16.gguf", "7b/mmproj-Q8_0.gguf", "mmproj-F16.gguf"], ["7b/mmproj-Q8_0.gguf"]),
        (["3b/mmproj-F16.gguf", "mmproj-F32.gguf"], ["mmproj-F32.gguf"]),
        (["3b/mmproj-F16.gguf", "mmproj/F16.gguf"], ["mmproj/F16.gguf"]),
        (["3b/mmproj-F16.gguf"], []),
    ],
)
def test_a_model_gets_the_nearest_projector_and_never_another_models(hub, projectors, expected):
    hub.push("org/m", ggufs("3b/m-Q8_0.gguf", "7b/Q8_0/m-Q8_0.gguf", *projectors))
    resolve_projector(None, "hf:org/m:7b/Q8_0/m-Q8_0.gguf")
    assert hub.downloads == expected


@pytest.mark.parametrize("by_commit", [False, True])
@pytest.mark.parametrize("offline", [False, True])
def test_without_the_hub_files_that_another_program_cached_are_used(hub, refusal, monkeypatch, offline, by_commit):
    commit = hub.push("org/m", OFFER)
    names = (*SPLIT, "mmproj-m-Q8_0.gguf")
    paths = [hf_hub_download("org/m", name, revision=commit if by_commit else None) for name in names]
    hub.failure_status = 503
    if offline:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        importlib.reload(constants)
    for spec in ("hf:org/m", "hf:org/m:Q6_K", f"hf:org/m@{commit}"):
        assert list(map(str, [*resolve(spec).paths, resolve_projector(None, spec)])) == paths
    assert "of the files in the cache, org/m has no F16" in refusal("hf:org/m:F16")
    assert ("HF_HUB_OFFLINE" if offline else "HTTP 503") in refusal("hf:org/m@other-branch")


def test_a_locked_commit_that_has_vanished_is_named_with_the_way_out(hub, refusal, home, tmp_path):
    commit = hub.push("org/m", {"m.gguf": b"GGUF old"})
    resolve("hf:org/m")
    shutil.rmtree(tmp_path / "hf")
    hub.repos.clear()
    hub.push("org/m", {"m.gguf": b"GGUF new"})
    (lock,) = (home / "pins").rglob("*.json")
    assert f"at commit {commit}, which this machine has locked: delete {lock}" in refusal("hf:org/m")
    lock.unlink()
    assert resolve("hf:org/m").paths[0].read_bytes() == b"GGUF new"


def test_a_lock_of_version_1_keeps_the_weights_that_it_was_made_for(hub, home):
    offer = ggufs("m-UD-Q4_K_M.gguf", "m-Q8_0.gguf")
    (folder := home / "pins/org/m").mkdir(parents=True)
    (folder / "main@.json").write_text(json.dumps({"commit": hub.push("org/m", offer), "files": list(offer)}))
    assert resolve("hf:org/m").paths[0].name == "m-Q8_0.gguf"
