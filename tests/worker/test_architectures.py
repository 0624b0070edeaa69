"""Export and restore on a random model of every architecture that the pinned llama.cpp can make.

KVRELAY_ARCHITECTURES may name a folder of such models, from an earlier run.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest

from bare_handoff import hand_off
from random_architectures import write_models

pytestmark = pytest.mark.optin

PAGED_OWN_MEMORY = {"deepseek32", "glm-dsa", "hy_v4", "minimax-m3", "mistral-large4"}


def in_a_process(path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["kvrelay_worker.engine.packer", "pytest"])
    with ProcessPoolExecutor(1, context) as process:
        try:
            return process.submit(hand_off, path).result()
        except BrokenProcessPool:
            return "FAILED: the process died"
        except Exception as error:
            return f"FAILED: {str(error).splitlines()[0]}"


@pytest.mark.timeout(3600)
def test_every_architecture_is_restored_right_or_refused(tmp_path):
    folder = os.environ.get("KVRELAY_ARCHITECTURES")
    outcomes = {}
    for path in sorted(Path(folder).glob("*.gguf")) if folder else write_models(tmp_path):
        outcomes[path.stem] = in_a_process(path)
        print(f"{path.stem}: {outcomes[path.stem]}", flush=True)
    assert not {name: outcome for name, outcome in outcomes.items() if outcome.startswith("FAILED")}
    assert sum(not outcome.startswith("refused") for outcome in outcomes.values()) >= 130
    assert {outcome for name, outcome in outcomes.items() if name.rpartition("-")[0] in PAGED_OWN_MEMORY} == {"dense"}
