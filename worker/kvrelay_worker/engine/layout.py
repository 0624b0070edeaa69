"""What the operator's settings come to for one model: its contexts, and the fingerprint of their state."""

from dataclasses import dataclass

from kvrelay_common.pace import EFFICIENT_CHUNK
from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_worker.engine import library
from kvrelay_worker.engine.shape import MICRO_BATCH_TOKENS, ContextShape
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import ModelError
from kvrelay_worker.models.adapters import adapted_digest, describe_adapters

PLAIN_ATTENTION = "no flash attention"
_DEFAULT_POOL_TOKENS = 16384
_DEFAULT_EXACT_SLOT_TOKENS = 4096
_GPU_BATCH_TOKENS = 2048
# For lenders' CPUs, in passes of one page.
_LENT_CPU_BATCH_TOKENS = 1024
_MOST_PIPELINE_STAGES = 8
# Each is a whole recurrent state for every slot, tens of MiB in a real model. A draft is no longer than their count.
_MAX_SNAPSHOTS = 4


@dataclass(frozen=True)
class EngineOptions:
    """The operator's settings for an engine. None leaves a size to `lay_out`."""

    slots: int
    threads: int
    ctx: int | None = None
    type_k: str = "f16"
    type_v: str = "f16"
    exact: bool = False
    # Zero without speculation.
    draft_tokens: int = 0
    batch_tokens: int | None = None
    micro_batch_tokens: int | None = None
    batch_threads: int | None = None
    flash_attention: bool = True
    kv_offload: bool = True
    # Keeps one request from using all of a pool that has outgrown the model's trained length.
    most_slot_tokens: int | None = None


@dataclass(frozen=True)
class Layout:
    """How an engine's slots lie in contexts, all of one shape."""

    contexts: int
    # The most tokens that the slots of one context may hold together.
    context_tokens: int
    shape: ContextShape


def _gpu_batch_tokens(weights: Weights) -> int:
    """GPUs that share the layers work as a pipeline, which drains after every batch. So more need longer batches."""
    stages = len(weights.gpus) if weights.offload.split_mode == "layer" else min(len(weights.gpus), 1)
    return (_GPU_BATCH_TOKENS if weights.on_gpu else _LENT_CPU_BATCH_TOKENS) * min(stages, _MOST_PIPELINE_STAGES)


def _micro_batch_tokens(weights: Weights) -> int:
    """A CPU gains nothing from a longer pass than a page's, and shorter ones fill a pipeline sooner."""
    return PAGE_TOKENS if weights.gpus and not weights.on_gpu else MICRO_BATCH_TOKENS


def _batch_tokens(weights: Weights, options: EngineOptions) -> int:
    if options.exact:
        if min(options.batch_tokens or PAGE_TOKENS, options.micro_batch_tokens or PAGE_TOKENS) < PAGE_TOKENS:
            raise ModelError(
                f"--exact evaluates {PAGE_TOKENS} tokens at a time: --batch-size and --ubatch-size cannot be less"
            )
        return PAGE_TOKENS
    if options.batch_tokens is None:
        return max(_gpu_batch_tokens(weights) or PAGE_TOKENS, options.micro_batch_tokens or 0)
    if options.batch_tokens < (least := max(EFFICIENT_CHUNK, options.slots, options.draft_tokens + 1)):
        raise ModelError(
            f"--batch-size {options.batch_tokens} is below {least}: a batch must hold {EFFICIENT_CHUNK} tokens, "
            "a token for each of --slots, and one draft"
        )
    return options.batch_tokens


def lay_out(weights: Weights, options: EngineOptions) -> Layout:
    """Settles the sizes that `options` leaves open. Raises ModelError for a batch that is too small."""
    contexts = options.slots if options.exact else 1
    default_tokens = _DEFAULT_EXACT_SLOT_TOKENS if options.exact else _DEFAULT_POOL_TOKENS
    context_tokens = options.ctx // contexts if options.ctx else min(weights.trained_tokens, default_tokens)
    shape = ContextShape(
        # A cached page is loaded whole before its unwanted tail is dropped, which takes spare cells.
        cells=context_tokens + PAGE_TOKENS,
        sequences=options.slots // contexts + 1,
        batch_tokens=_batch_tokens(weights, options),
        threads=options.threads,
        type_k=options.type_k,
        type_v=options.type_v,
        draft_tokens=options.draft_tokens,
        snapshots=min(options.draft_tokens, _MAX_SNAPSHOTS) if weights.is_hybrid or weights.is_recurrent else 0,
        max_micro_batch_tokens=options.micro_batch_tokens or _micro_batch_tokens(weights),
        batch_threads=options.batch_threads,
        flash_attention=options.flash_attention,
        kv_offload=options.kv_offload,
    )
    return Layout(contexts, context_tokens, shape)


def fingerprint_of(weights: Weights, weights_digest: str, options: EngineOptions, family: str) -> dict[str, str]:
    """The parts that must all be equal for two engines to exchange state."""
    attention = "flash attention" if options.flash_attention else PLAIN_ATTENTION
    parts = {
        "weights": adapted_digest(weights_digest, weights.adapters),
        "engine": library.VERSION,
        "type_k": options.type_k,
        "type_v": options.type_v,
        "layout": f"{family}, {attention}, pages of {PAGE_TOKENS}",
        "rope": weights.rope.describe(),
        "exact": str(options.exact).lower(),
    }
    if weights.uses_long_rope(lay_out(weights, options).shape.cells):
        parts["rope"] += ", long factors"
    if weights.adapters:
        parts["lora"] = describe_adapters(weights.adapters)
    return parts
