"""Turns a worker's settings into a loaded engine."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from kvrelay_worker import models
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.config.engine import ALL_LAYERS
from kvrelay_worker.engine.attention import gpus_without_flash_attention
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.estimate import Estimator
from kvrelay_worker.engine.fit import DEFAULT_SLOTS
from kvrelay_worker.engine.layout import EngineOptions, lay_out
from kvrelay_worker.engine.offload import Offload
from kvrelay_worker.engine.pooler import Pooler
from kvrelay_worker.engine.rope import Rope
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import EngineError, ModelError
from kvrelay_worker.models.adapters import resolve_adapters
from kvrelay_worker.startup import fitting

log = logging.getLogger(__name__)

MakeEngine = Callable[[Weights, str, EngineOptions], Engine]

# By --mmap and --mlock.
_LOAD_MODES = {(True, False): "auto", (True, True): "mmap+mlock", (False, False): "none", (False, True): "mlock"}


def _offload(config: WorkerConfig) -> Offload:
    load_mode = _LOAD_MODES[config.mmap, config.mlock]
    if config.load_mode and load_mode != "auto":
        raise ModelError("--load-mode replaces --no-mmap and --mlock: give one or the other")
    rules = (rule.rpartition("=") for rule in config.override_tensor)
    return Offload(
        config.gpu_layers,
        tuple(config.device),
        tuple(config.tensor_split),
        ALL_LAYERS if config.cpu_moe else config.n_cpu_moe or 0,
        tuple((pattern, device) for pattern, _, device in rules),
        config.load_mode or load_mode,
        config.split_mode,
    )


def _rope(config: WorkerConfig) -> Rope:
    if config.rope_scale and config.rope_freq_scale:
        raise ModelError("--rope-scale N is --rope-freq-scale 1/N: give one or the other")
    return Rope(
        config.rope_scaling,
        config.rope_freq_base,
        1 / config.rope_scale if config.rope_scale else config.rope_freq_scale,
        config.yarn_orig_ctx,
        config.yarn_ext_factor,
        config.yarn_attn_factor,
        config.yarn_beta_fast,
        config.yarn_beta_slow,
    )


def _options(config: WorkerConfig, weights: Weights) -> EngineOptions:
    slots = config.slots or DEFAULT_SLOTS
    contexts = slots if config.exact else 1
    if config.ctx and config.ctx < 2 * contexts:
        share = f"with --exact each of {slots} slots gets a share of " if config.exact else ""
        raise ModelError(f"{share}--ctx {config.ctx}: too few tokens")
    options = EngineOptions(
        slots,
        config.threads,
        weights.trained_tokens * contexts if config.ctx == 0 else config.ctx,
        config.cache_type_k,
        config.cache_type_v,
        config.exact,
        config.draft_max if config.speculate else 0,
        config.batch_size,
        config.ubatch_size,
        config.threads_batch,
        config.flash_attn == "on",
        config.kv_offload,
    )
    tokens = lay_out(weights, options).context_tokens
    if config.ctx is None and config.fit == "on":
        tokens = max(tokens, min(config.fit_ctx, weights.trained_tokens))
    return dataclasses.replace(options, ctx=tokens * contexts)


def _pools(config: WorkerConfig, weights: Weights) -> bool:
    """Whether the model is to embed or rerank. Raises ModelError for flags that cannot go with that."""
    if not (config.embedding or config.reranking or config.pooling or weights.is_encoder):
        return False
    if config.reranking and config.pooling not in (None, "rank"):
        raise ModelError(f"--reranking is --pooling rank, and cannot go with --pooling {config.pooling}")
    if config.speculate or config.exact:
        raise ModelError("--speculate and --exact are for a model that generates, and this one embeds or reranks")
    return True


def _warn_of_slow_attention(weights: Weights, options: EngineOptions) -> None:
    if lacking := gpus_without_flash_attention(weights, lay_out(weights, options).shape):
        log.warning(
            "%s cannot run flash attention on this model with K %s and V %s, so attention runs on the CPU, slowly: "
            "try other cache types, or --flash-attn off",
            *(",".join(lacking), options.type_k, options.type_v),
        )


def load_model(
    config: WorkerConfig, files: models.ModelFiles, make_engine: MakeEngine, *, beside: Sequence[Path] = ()
) -> Engine | Pooler:
    """Loads the model, leaving room for the files `beside` it: a projector and a draft model."""
    offload, rope, mtp = _offload(config), _rope(config), config.speculate == "mtp"
    adapters = resolve_adapters(config.lora, config.lora_scaled)
    if config.exact and len(adapters) > 1:
        # llama.cpp adds them up in the order of their addresses, so two processes may round differently.
        raise ModelError("--exact takes at most one LoRA adapter: merge the others into the model")
    # A dry load finds what is wrong with the flags and adapters before any weights are read.
    dry = Weights(files.paths, offload, mtp=mtp, rope=rope, adapters=adapters, dry=True)
    with contextlib.closing(dry), fitting.lock_gpus(offload):
        # Before the load, which on the CPU may take long or run out of memory.
        if not dry.devices and (config.gpu_layers or config.tensor_split):
            cause = "--device names none" if config.device else "this build of llama.cpp finds none"
            log.warning("a GPU was asked for, but %s: running on the CPU", cause)
        pools, options = _pools(config, dry), _options(config, dry)
        if config.fit == "on" and not pools and config.split_mode != "row":  # llama.cpp counts split rows on one GPU
            others = [*beside, *(adapter.path for adapter in adapters)]
            with contextlib.closing(Estimator(files.paths, dry, others, mtp=mtp)) as estimator:
                offload, options = fitting.settle(config, estimator, options)
        dry.close()
        digest = models.weights_digest(files)
        weights = Weights(files.paths, offload, mtp=mtp, rope=rope, adapters=adapters)
        _warn_of_slow_attention(weights, options)
        try:
            if pools:
                options = dataclasses.replace(options, ctx=None if config.ctx is None else options.ctx)
                return Pooler(weights, digest, options, "rank" if config.reranking else config.pooling)
            engine = make_engine(weights, digest, options)
        except EngineError as error:
            raise ModelError(f"{files.paths[0]}: {error}") from None
    if engine.slot_tokens > weights.trained_tokens:
        log.warning("the model was trained on %d tokens: longer requests may get poor answers", weights.trained_tokens)
    return engine


def load_engine(
    config: WorkerConfig, files: models.ModelFiles, make_engine: MakeEngine, *, beside: Sequence[Path] = ()
) -> Engine:
    """As `load_model`, for a caller that needs a model that generates."""
    if isinstance(loaded := load_model(config, files, make_engine, beside=beside), Pooler):
        raise ModelError(f"{files.paths[0]} embeds or reranks, and cannot generate text")
    return loaded
