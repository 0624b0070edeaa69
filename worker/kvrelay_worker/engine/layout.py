"""What the operator's settings come to for one model: its contexts, and the fingerprint of their state."""

from dataclasses import dataclass

from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_worker.engine import library
from kvrelay_worker.engine.shape import ContextShape
from kvrelay_worker.engine.weights import Weights

_DEFAULT_POOL_TOKENS = 16384
_DEFAULT_EXACT_SLOT_TOKENS = 4096
_GPU_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class EngineOptions:
    slots: int
    threads: int
    ctx: int | None = None
    type_k: str = "f16"
    type_v: str = "f16"
    exact: bool = False
    # Zero without speculation.
    draft_tokens: int = 0


@dataclass(frozen=True)
class Layout:
    contexts: int
    # The most tokens that one slot may hold.
    slot_tokens: int
    shape: ContextShape


def lay_out(weights: Weights, options: EngineOptions) -> Layout:
    contexts = options.slots if options.exact else 1
    default_tokens = _DEFAULT_EXACT_SLOT_TOKENS if options.exact else _DEFAULT_POOL_TOKENS
    slot_tokens = options.ctx // contexts if options.ctx else min(weights.trained_tokens, default_tokens)
    shape = ContextShape(
        # A cached page is loaded whole before its unwanted tail is dropped, which takes spare cells.
        cells=slot_tokens + PAGE_TOKENS,
        sequences=options.slots // contexts + 1,
        batch_tokens=_GPU_BATCH_TOKENS if weights.gpus and not options.exact else PAGE_TOKENS,
        threads=options.threads,
        type_k=options.type_k,
        type_v=options.type_v,
        draft_tokens=options.draft_tokens,
        snapshots=options.draft_tokens if weights.is_hybrid or weights.is_recurrent else 0,
    )
    return Layout(contexts, slot_tokens, shape)


def fingerprint_of(weights: Weights, weights_digest: str, options: EngineOptions, family: str) -> dict[str, str]:
    return {
        "weights": weights_digest,
        "engine": library.VERSION,
        "type_k": options.type_k,
        "type_v": options.type_v,
        "layout": f"{family}, flash attention, pages of {PAGE_TOKENS}",
        "rope": "the model's",
        "exact": str(options.exact).lower(),
    }
