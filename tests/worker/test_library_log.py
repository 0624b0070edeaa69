"""What llama.cpp logs reaches the worker's log at its own level, and a healthy start is quiet."""

import logging
import signal
import subprocess
import sys

import pytest

from kvrelay_chaos import tiny_models
from kvrelay_worker import models
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine import library
from kvrelay_worker.engine.context import Run
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.errors import EngineError
from kvrelay_worker.startup.loading import load_engine

ABORTS = """
import sys, llama_cpp
from pathlib import Path
from kvrelay_common.logs import start_logging
from kvrelay_worker.engine import shape, weights
start_logging("info", "worker")
context = shape.open_context(weights.Weights([Path(sys.argv[1])]), shape.ContextShape(256, 1, 8, 1))
llama_cpp.llama_memory_seq_cp(llama_cpp.llama_get_memory(context), 0, 9999, 0, 1)
"""


def load(path):
    return load_engine(WorkerConfig(model=str(path), ctx=512, cache_ram=0), models.resolve(str(path)), Engine)


def loud(caplog):
    return [(record.levelname, record.getMessage()) for record in caplog.records if record.levelno > logging.INFO]


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_a_healthy_start_is_quiet(tiny, caplog, monkeypatch, family):
    monkeypatch.setattr(library, "_warned", set())
    load(tiny(family)).close()
    assert not loud(caplog)


def test_an_error_is_logged_as_one(tiny, caplog):
    engine = load(tiny())
    engine.evaluate([Run(0, [5, 6], 0, False)])
    with pytest.raises(EngineError):
        engine.evaluate([Run(0, [5], 0, False)])
    assert any(level == "ERROR" and "inconsistent sequence positions" in text for level, text in loud(caplog))


def test_a_warning_is_logged_once_and_a_trial_not_at_all(tiny, caplog, monkeypatch):
    monkeypatch.setattr(library, "_warned", set())
    engine = load(tiny())
    for start in range(0, 768, 256):
        engine.evaluate([Run(0, [5] * 256, start, False)])

    def overflow(count):
        with pytest.raises(EngineError):
            engine.evaluate([Run(1, [5] * count, 0, False)])

    with library.trial():
        overflow(3)
    assert not loud(caplog)
    overflow(4)
    overflow(5)
    assert loud(caplog) == [("WARNING", "llama.cpp: decode: failed to find a memory slot for batch of size 4")]


def test_an_abort_shows_its_cause(tiny):
    result = subprocess.run([sys.executable, "-c", ABORTS, tiny()], capture_output=True, text=True, check=False)
    assert result.returncode == -signal.SIGABRT
    assert "CRITICAL worker: llama.cpp aborts: " in result.stderr
    assert "seq_id_dst" in result.stderr
