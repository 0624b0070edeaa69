"""Runs tiny models once, so that the driver has compiled and cached their shaders before any test waits for a worker.

usage: python -m on_vulkan vulkan_shaders [FAMILY...]
"""

import sys
import tempfile
from pathlib import Path

from kvrelay_chaos import tiny_models
from kvrelay_worker.engine.context import Run
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.layout import EngineOptions
from kvrelay_worker.engine.offload import Offload
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.scheduler.warm_up import warm_up

with tempfile.TemporaryDirectory() as folder:
    for name in sys.argv[1:] or [*tiny_models.FAMILIES, "llama:q8_0"]:
        print(f"Compiling the shaders for {name}", flush=True)
        family, _, kind = name.partition(":")
        weights = Weights([tiny_models.write(Path(folder, f"{name}.gguf"), family)], Offload(devices=("Vulkan0",)))
        engine = Engine(weights, "", EngineOptions(8, 1, 4096, kind or "f16", kind or "f16", batch_tokens=256))
        warm_up(engine)
        position = 0
        for count in [255, 1, 1, 255] * 3:  # a deep context has kernels of its own
            engine.evaluate([Run(0, [5] * count, position, True)])
            position += count
        engine.close()
