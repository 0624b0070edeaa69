"""What `make` does to the llama.cpp that a clone already has, and what the installed build holds."""

import collections
import os
import shutil
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import llama_cpp
import pytest

from deploy import pretend_pip
from kvrelay_worker.engine import library
from kvrelay_worker.errors import ModelError
from tools import ROOT, program

CUDA = "-DGGML_CUDA=on -DCMAKE_CUDA_ARCHITECTURES=89"
LIBRARIES = Path(llama_cpp.__file__).with_name("lib")


class Clone:
    """The Makefile and the scripts, with a lock file of version 2 and a pretended pip."""

    def __init__(self, folder):
        self.folder, self.site = folder, folder / "site"
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        shutil.copy(ROOT / "Makefile", folder)
        (folder / ".venv/bin").mkdir(parents=True)
        (folder / ".venv/bin/python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
        (folder / ".venv/bin/python").chmod(0o755)
        (folder / ".venv/bin/pip").touch()
        (folder / "pyproject.toml").touch()
        self.site.mkdir()
        shutil.copy(pretend_pip.__file__, self.site / "pip.py")
        self.lock("2")

    def lock(self, version):
        (self.folder / "requirements.lock").write_text(f"click==8\nllama-cpp-python=={version}\nnumpy==2\n")
        if (ready := self.folder / ".venv/.ready").exists():
            os.utime(ready, (1, 1))

    def make(self, target, **variables):
        environment = {"PATH": os.defpath, "PYTHONPATH": str(self.site), "TMPDIR": str(self.folder), "CXX": "c++"}
        command = [program("make"), target]
        return subprocess.run(command, cwd=self.folder, env=environment | variables, capture_output=True, text=True)

    @property
    def compiles(self):
        return path.read_text().splitlines() if (path := self.site / "compiles").exists() else []

    @property
    def engine(self):
        """The installed version, and then its back ends other than the CPU's."""
        (metadata,) = self.site.glob("*.dist-info")
        names = {path.name.removeprefix("libggml-").partition(".")[0] for path in self.site.glob("*/lib/libggml-*")}
        return " ".join([metadata.stem.partition("-")[2], *sorted(names - {"base", "cpu"})])


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


def test_a_new_clone_compiles_once_past_pips_cache_and_shows_progress(clone):
    done = clone.make("setup")
    assert (done.returncode, clone.engine) == (0, "2 rpc")
    assert "step 1 of 60" in done.stdout and "step 60 of 60" in done.stdout and "file.cpp" not in done.stdout
    assert (clone.site / "requirements").read_text().split() == ["click==8", "numpy==2"]
    clone.lock("2")
    assert clone.make("setup").returncode == 0
    (command,) = clone.compiles
    assert "--no-cache-dir --no-binary llama-cpp-python" in command


def test_a_new_version_is_compiled_with_the_flags_of_the_last(clone):
    clone.make("setup", CMAKE_ARGS=CUDA)
    clone.lock("3")
    assert clone.make("setup").returncode == 0
    assert clone.engine == "3 cuda rpc"
    assert (clone.site / "llama_cpp/lib/cmake_args.txt").read_text() == CUDA


def test_new_flags_take_effect_in_a_clone_that_is_set_up(clone):
    for variables in ({}, {"CMAKE_ARGS": CUDA}, {"CMAKE_ARGS": CUDA}):
        assert clone.make("setup", **variables).returncode == 0
    assert (clone.engine, len(clone.compiles)) == ("2 cuda rpc", 2)


@pytest.mark.parametrize(
    ("before", "recorded", "target", "given", "after", "compiles", "refuses"),
    [
        # Builds by pip alone, whose flags nobody knows.
        ("2", None, "setup", None, "2 rpc", 1, False),
        ("2 rpc", None, "setup", None, "2 rpc", 0, False),
        ("2 cuda", None, "setup", None, "2 cuda", 0, False),
        ("1 cuda", None, "setup", None, "1 cuda", 0, True),
        ("1 cuda", None, "setup", "-DGGML_CUDA=ON", "2 cuda rpc", 1, False),
        ("2 cuda", None, "engine", None, "2 cuda", 0, True),
        # conda's compilers set CMAKE_ARGS for their own ends.
        ("1 cuda rpc", CUDA, "setup", "-DCMAKE_AR=ar", "1 cuda rpc", 0, True),
        ("2 cuda rpc", CUDA, "setup", f"{CUDA} -DGGML_CUDA=off", "2 cuda rpc", 0, True),
        ("1 cuda rpc", CUDA, "setup", "", "2 cuda rpc", 1, False),
        ("2 cuda rpc", CUDA, "engine", None, "2 cuda rpc", 1, False),
        ("2 cuda rpc", CUDA, "engine", "", "2 rpc", 1, False),
        ("2 cuda rpc", CUDA, "engine", "-DGGML_VULKAN=on", "2 rpc vulkan", 1, False),
        ("2", "-DGGML_RPC=off", "setup", None, "2", 0, False),
    ],
)
def test_a_gpu_build_is_never_lost_unasked(clone, before, recorded, target, given, after, compiles, refuses):
    version, *backends = before.split()
    pretend_pip.install(clone.site, version, backends, recorded)
    done = clone.make(target, **({} if given is None else {"CMAKE_ARGS": given}))
    assert (clone.engine, len(clone.compiles), done.returncode != 0) == (after, compiles, refuses)
    assert (clone.folder / ".venv/.ready").exists() != refuses
    is_advised = "CMAKE_ARGS='-DGGML_CUDA=on' make engine" in done.stdout + done.stderr
    assert is_advised == (refuses or after == "2 cuda")


def test_a_failed_build_names_its_cause_and_leaves_the_last(clone):
    pretend_pip.install(clone.site, "1", ["cuda", "rpc"], CUDA)
    (clone.site / "no-toolkit").touch()
    done = clone.make("setup")
    assert done.returncode and done.stderr.startswith(pretend_pip.CUDA_ERROR)
    assert clone.engine == "1 cuda rpc" and not (clone.folder / ".venv/.ready").exists()
    (log,) = clone.folder.glob("kvrelay-engine-*/log")
    assert str(log) in done.stderr and log.read_text().startswith("-- Configuring")


def test_the_image_may_copy_what_its_build_reads():
    copied = [line.split()[1:-1] for line in (ROOT / "Dockerfile").read_text().splitlines() if line[:5] == "COPY "]
    files = {name for names in copied for name in names if (ROOT / name).is_file()}
    assert files == {"requirements.lock", "scripts/build_engine.py", "scripts/engine.cmake"}
    assert {f"!{name}" for name in files} <= set((ROOT / ".dockerignore").read_text().split())


@pytest.mark.skipif(not (LIBRARIES / "cmake_args.txt").exists(), reason="make did not compile this llama.cpp")
def test_the_installed_build_has_rpc_and_each_library_once():
    copies = collections.Counter(
        path.name.partition(".")[0] for path in files("llama-cpp-python") if "lib" in path.parts
    )
    assert copies.keys() >= {"libllama", "libmtmd", "libggml", "libggml-base"}
    assert set(copies.values()) == {1} and "libllama-common" not in copies
    assert library.has_backend("RPC")


def test_a_back_end_that_the_build_lacks_is_named():
    assert not library.has_backend("Abacus")
    with pytest.raises(ModelError, match="has no Abacus back end"):
        library.backend_function("Abacus", "count", None)
