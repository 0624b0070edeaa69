"""Divides one machine's cores and GPUs among the workers that run on it."""

import importlib.util
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvrelay_common.cores import share_cores, usable_cores

# With no ggml library but these, and none to load at run time, a build has no GPU.
_CPU_LIBRARIES = ("libggml.", "libggml-base", "libggml-cpu", "libggml-blas", "libggml-rpc")
_BACKEND_VARIABLES = ("GGML_BACKEND_PATH", "LLAMA_CPP_LIB_PATH")


def gpu_names() -> list[str]:
    """The GPUs that a worker would use by default. A CPU build answers without loading llama.cpp, which is slow."""
    package = importlib.util.find_spec("llama_cpp")
    libraries = Path(package.origin).with_name("lib").glob("libggml*") if package and package.origin else ()
    if all(each.name.startswith(_CPU_LIBRARIES) for each in libraries) and not os.environ.keys() & _BACKEND_VARIABLES:
        return []
    from kvrelay_worker.engine import library

    return [device.name for device in library.default_gpus()]


def share_gpus(workers: int, given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For each worker, the flags that give it GPUs of its own or, with too few, an equal part of one.

    `given` holds the flags that all the workers have. Where those say what goes on which GPU, all use every GPU.
    """
    named = [name for name in given.get("device", ()) if name.lower() != "none"]
    gpus = list(dict.fromkeys(named)) if given.get("device") else gpu_names()
    if workers == 1 or not gpus:
        return [{} for _ in range(workers)]
    targets = {rule.rpartition("=")[2].lower() for rule in given.get("override_tensor", ())}
    if given.get("tensor_split") or targets - {"cpu"}:
        shares = [tuple(gpus)] * workers
    elif len(gpus) < workers:
        shares = [(gpus[index % len(gpus)],) for index in range(workers)]
    else:
        # Neighbours in the list usually have the fastest link between them.
        remaining = iter(gpus)
        shares = [tuple(itertools.islice(remaining, count)) for count in share_cores(len(gpus), workers)]
    return [{"device": share, "fit_share": given.get("fit_share") or shares.count(share)} for share in shares]


def share_machine(workers: int, given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each worker's flags: those `given`, with its share of the GPUs and, unless they name one, of the cores."""
    threads = share_cores(usable_cores(), workers)
    return [
        {"threads": count, **given, **gpus} for count, gpus in zip(threads, share_gpus(workers, given), strict=True)
    ]
