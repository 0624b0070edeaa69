"""Turns a worker's settings into a loaded engine."""

import logging
from collections.abc import Callable

from kvrelay_worker import models
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.layout import EngineOptions
from kvrelay_worker.engine.weights import Placement, Weights
from kvrelay_worker.errors import EngineError, ModelError

log = logging.getLogger(__name__)

MakeEngine = Callable[[Weights, str, EngineOptions], Engine]


def load_engine(config: WorkerConfig, files: models.ModelFiles, make_engine: MakeEngine) -> Engine:
    if config.exact and config.ctx and config.ctx < 2 * config.slots:
        raise ModelError(
            f"with --exact each of {config.slots} slots gets a share of --ctx {config.ctx}: too few tokens"
        )
    placement = Placement(config.gpu_layers, config.device, config.tensor_split)
    weights = Weights(files.paths, placement, mtp=config.speculate == "mtp")
    if not weights.gpus and (config.gpu_layers or config.tensor_split):
        log.warning("a GPU was asked for, but this build of llama.cpp finds none: running on the CPU")
    options = EngineOptions(
        config.slots,
        config.threads,
        config.ctx,
        config.cache_type_k,
        config.cache_type_v,
        config.exact,
        config.draft_max if config.speculate else 0,
    )
    try:
        engine = make_engine(weights, models.weights_digest(files), options)
    except EngineError as error:
        raise ModelError(f"{files.paths[0]}: {error}") from None
    if engine.slot_tokens > weights.trained_tokens:
        log.warning("the model was trained on %d tokens: longer requests may get poor answers", weights.trained_tokens)
    return engine
