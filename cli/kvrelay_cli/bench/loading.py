"""Measures what a request waits when a host has to load its model."""

import contextlib
import tempfile
import threading
import time
from pathlib import Path

from kvrelay import Client
from kvrelay_cli.bench.servers import CONTEXT_TOKENS, FREE_PORT, Figures, Setup
from kvrelay_cli.supervisor import Supervisor
from kvrelay_common.cores import usable_cores
from kvrelay_worker.models import files

_PROMPT = [1, 2]
# Long enough for the last model to count as idle, and for the host to have its next process ready.
_PAUSE_S = 4.0


def _bare_s(model: files.ModelFiles) -> float:
    """llama.cpp's own time, in a process that has it imported: the weights, a context, and the prompt's logits."""
    from kvrelay_worker.engine.reference import Reference
    from kvrelay_worker.engine.weights import Weights

    started_s = time.monotonic()
    with (
        contextlib.closing(Weights(model.paths)) as weights,
        Reference(weights, CONTEXT_TOKENS, threads=usable_cores()) as reference,
    ):
        reference.prefill(_PROMPT)
        return time.monotonic() - started_s


def loading(setup: Setup) -> Figures:
    """The time to a first token from a model that a full host has to swap in, beside llama.cpp's own."""
    model = files.from_path(setup.model)
    with tempfile.TemporaryDirectory() as folder, Supervisor(threading.Event()) as supervisor:
        for name in "ab":
            for part in model.paths:
                Path(folder, name + part.name.removeprefix(model.name)).symlink_to(part)
        host = {"models_dir": folder, "ctx": CONTEXT_TOKENS, "log_level": "warning"}
        addresses = supervisor.start({"host": host}, {"grpc": FREE_PORT, "log_level": "warning"}, "host")
        assert addresses is not None
        with Client(addresses["grpc"]) as client:

            def first_token_s(name: str) -> float:
                time.sleep(_PAUSE_S)
                started_s = time.monotonic()
                client.generate(_PROMPT, model=name, max_tokens=1)
                return time.monotonic() - started_s

            first_token_s("a")
            while True:
                for name in "ba":
                    bare_s, swap_s = _bare_s(model), first_token_s(name)
                    yield {"swap_s": swap_s, "llama_cpp_s": bare_s, "added_s": swap_s - bare_s}
