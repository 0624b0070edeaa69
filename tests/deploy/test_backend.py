"""What a worker says of its back end, with a GPU and without."""

import subprocess
import sys

import pytest

from kvrelay_chaos.rig import wait_until
from kvrelay_cli.commands import worker
from kvrelay_cli.options import given
from kvrelay_worker import models
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine import library
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.errors import ModelError
from kvrelay_worker.startup import host_memory
from kvrelay_worker.startup.loading import load_engine
from tools import ROOT

WARNING = "WARNING both: a GPU was asked for, but {}: running on the CPU"
NONE_FOUND, NONE_NAMED = WARNING.format("this build of llama.cpp finds none"), WARNING.format("--device names none")

pytestmark = pytest.mark.skipif(any(device.is_gpu for device in library.devices()), reason="this machine has a GPU")


@pytest.mark.parametrize(
    ("has_gpu", "flags", "backend", "warning"),
    [
        (False, "--gpu-layers all", "CPU", NONE_FOUND),
        (True, "--gpu-layers all --device GPU0", "GPU0", None),
        (True, "--gpu-layers 2 --device none", "CPU", NONE_NAMED),
    ],
    ids=["missing", "used", "left out"],
)
def test_a_worker_logs_its_back_end(tiny, tmp_path, has_gpu, flags, backend, warning):
    module = ["pretend_gpus", "64", str(tmp_path / "ledger"), "kvrelay_cli"] if has_gpu else ["kvrelay_cli"]
    flags += " --listen 127.0.0.1:0 --ctx 512 --fit-target 0"
    command, log = [sys.executable, "-m", *module, "worker", "--model", tiny(), *flags.split()], tmp_path / "log"
    with log.open("w") as file, subprocess.Popen(command, cwd=ROOT / "tests", stderr=file) as process:
        try:
            wait_until(lambda: process.poll() is not None or " as both: " in log.read_text(), "the model to load")
        finally:
            process.kill()
    assert f" as both: {backend}, " in (text := log.read_text())
    assert warning in text if warning else "asked for" not in text


def load(model, flags):
    values = worker.command.make_context("worker", ["--model", str(model), *flags.split()]).params
    config = WorkerConfig(**given({name: values[name] for name in ("model", "gpu_layers", "device", "tensor_split")}))
    return load_engine(config, models.resolve(str(model)), Engine)


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        ("", False),
        ("--gpu-layers auto", False),
        ("--gpu-layers 0", False),
        ("--device none", False),
        ("--gpu-layers 1", True),
        ("--tensor-split 3,1", True),
    ],
)
def test_only_asking_for_a_gpu_brings_the_warning(tiny, caplog, flags, warns):
    load(tiny(), flags)
    assert ("a GPU was asked for" in caplog.text) == warns


def test_the_warning_comes_even_if_the_model_does_not_fit_on_the_cpu(tiny, caplog, monkeypatch):
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 1 << 20)
    with pytest.raises(ModelError, match="fit"):
        load(tiny(), "--gpu-layers all")
    assert "a GPU was asked for" in caplog.text


def test_a_missing_device_is_an_error_that_lists_the_others(tiny):
    with pytest.raises(ModelError, match="--device CUDA0: this build has CPU"):
        load(tiny(), "--device CUDA0")
