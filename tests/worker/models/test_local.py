"""GGUF files on disk, and their digests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from blake3 import blake3

from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import ModelFiles, cache, digest, resolve, weights_digest


def put(path, content=b"GGUF weights"):
    path.write_bytes(content)
    return path


def test_a_path_may_be_relative_a_link_or_under_the_home_folder(tmp_path, monkeypatch):
    link = tmp_path / "Llama-3.2-1B.Q8_0.gguf"
    link.symlink_to(put(tmp_path / "blob"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert resolve(f"~/{link.name}") == resolve(link.name) == ModelFiles("Llama-3.2-1B.Q8_0", (link,))


def test_any_part_names_the_whole_split_model(tmp_path, refusal):
    parts = tuple(put(tmp_path / f"big-0000{i}-of-00003.gguf") for i in (1, 2, 3))
    assert {resolve(str(part)) for part in parts} == {ModelFiles("big", parts)}
    put(parts[2], b"")
    assert f"{parts[2]} is empty" in refusal(parts[0])
    parts[1].unlink()
    assert f"part 2 of 3 is missing: put {parts[1].name}" in refusal(parts[0])


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("", "no model was given"),
        ("absent.gguf", "absent.gguf does not exist: check the path"),
        ("models/absent.gguf", "absent.gguf does not exist: check the path"),
        ("org/repo:Q8_0", "write hf:org/repo:Q8_0"),
        ("https://huggingface.co/org/repo/tree/main", "write hf:org/repo"),
        ("hf:repo", "does not name a repository"),
        ("hf:../repo", "does not name a repository"),
        ("hf:org/repo:", "does not name a repository"),
        ("models", "models/inside.gguf"),
        ("nothing", "a folder with no model"),
        ("empty.gguf", "is empty"),
        ("page.gguf", "is not a GGUF file"),
        ("model.safetensors", "pass its folder"),
        ("pointer.gguf", "git lfs pull"),
        ("pipe.gguf", "not a regular file"),
        ("loop.gguf", "cannot read"),
    ],
)
def test_each_mistake_has_its_own_message(tmp_path, monkeypatch, refusal, spec, expected):
    monkeypatch.chdir(tmp_path)
    os.mkdir("nothing")
    os.mkdir("models")
    os.mkfifo("pipe.gguf")
    os.symlink("loop.gguf", "loop.gguf")
    put(Path("models/inside.gguf"))
    put(Path("empty.gguf"), b"")
    put(Path("page.gguf"), b"<html>")
    put(Path("model.safetensors"), bytes(16))
    put(Path("pointer.gguf"), b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert expected in refusal(spec)


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads any file")
def test_a_file_without_read_permission(tmp_path, refusal):
    put(tmp_path / "m.gguf").chmod(0)
    assert "Permission denied" in refusal(tmp_path / "m.gguf")


def test_a_local_file_needs_no_heavy_import(tiny):
    code = "import sys; from kvrelay_worker.models import *; weights_digest(resolve(sys.argv[1])); print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code, tiny()], text=True).split())
    assert imported & {"blake3", "huggingface_hub", "llama_cpp", "gguf", "sentencepiece"} == {"blake3"}


def test_the_cache_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("KVRELAY_HOME", "~/own")
    assert cache.home() == tmp_path / "own"
    monkeypatch.delenv("KVRELAY_HOME")
    assert cache.home() == tmp_path / "xdg" / "kvrelay"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.home() == tmp_path / ".cache" / "kvrelay"


def digest_of(*paths):
    return weights_digest(ModelFiles(paths[0].name, paths))


def test_the_digest_covers_all_the_content_and_nothing_else(tmp_path):
    content = bytes(9 << 20) + b"end"
    a, b, other = put(tmp_path / "a", content), put(tmp_path / "b", content), put(tmp_path / "other")
    assert digest_of(a) == digest_of(b) == blake3(content).hexdigest()
    assert digest_of(a, other) == digest_of(b, other)
    assert len({digest_of(a), digest_of(a, b), digest_of(a, other), digest_of(other, a)}) == 4


def test_a_file_is_hashed_once_until_it_changes(tmp_path, home, monkeypatch, capsys):
    monkeypatch.setattr(digest, "_PROGRESS_FROM_BYTES", 0)
    path = put(tmp_path / "m.gguf", b"one")

    def hashed_and_digest():
        value = digest_of(path)
        return "Hashing m.gguf" in capsys.readouterr().err, value

    assert hashed_and_digest() == (True, blake3(b"one").hexdigest())
    assert hashed_and_digest() == (False, blake3(b"one").hexdigest())
    # As `cp -p` over the old file would: the same inode, size and modification time.
    before = path.stat()
    os.utime(put(path, b"two"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hashed_and_digest() == (True, blake3(b"two").hexdigest())
    put(*home.rglob("*.json"), b"[")
    assert hashed_and_digest() == (True, blake3(b"two").hexdigest())


def test_an_unwritable_cache_costs_only_the_remembering(tmp_path, home):
    put(home, b"a file where the folder should be")
    assert digest_of(put(tmp_path / "m.gguf", b"one")) == blake3(b"one").hexdigest()


def test_a_file_that_changes_or_goes_has_no_digest(tmp_path, monkeypatch):
    path = put(tmp_path / "m.gguf", b"one")
    real_open = Path.open

    def grow_then_open(self, *args, **kwargs):
        if self == path:
            os.truncate(path, 100)
        return real_open(self, *args, **kwargs)

    monkeypatch.setattr(Path, "open", grow_then_open)
    with pytest.raises(ModelError, match="changed while"):
        digest_of(path)
    with pytest.raises(ModelError, match="cannot read"):
        digest_of(tmp_path / "absent")
