"""The settings of a llama.cpp context."""

from dataclasses import dataclass
from typing import Any

import llama_cpp

from kvrelay_worker.engine import library
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import ModelError

MICRO_BATCH_TOKENS = 512
POOLINGS = ("none", "mean", "cls", "last", "rank")  # in llama.cpp's order
# Every context has room for the logits of so many tokens, in which a prompt is scored.
SCORED_TOKENS = 64
_QUANT_BLOCK = 32


@dataclass(frozen=True)
class ContextShape:
    """The sizes, threads and types with which a context is made."""

    cells: int
    sequences: int
    batch_tokens: int
    threads: int
    type_k: str = "f16"
    type_v: str = "f16"
    # The most drafted tokens that one sequence has checked in a batch.
    draft_tokens: int = 0
    # Earlier recurrent states that each sequence keeps, to undo rejected drafts.
    snapshots: int = 0
    max_micro_batch_tokens: int = MICRO_BATCH_TOKENS
    # For batches of several tokens. None: as `threads`.
    batch_threads: int | None = None
    flash_attention: bool = True
    # If not, the state stays in RAM.
    kv_offload: bool = True
    # One of POOLINGS, for a context that gives vectors in place of logits.
    pooling: str | None = None

    @property
    def micro_batch_tokens(self) -> int:
        """The most tokens in one pass through the weights. llama.cpp splits a larger batch."""
        return min(self.max_micro_batch_tokens, self.batch_tokens, self.cells)

    @property
    def outputs(self) -> int:
        """The most rows of logits in a batch."""
        wanted = self.batch_tokens if self.pooling else max(self.sequences * (1 + self.draft_tokens), SCORED_TOKENS)
        return min(wanted, max(self.batch_tokens, self.sequences))


def _check(weights: Weights, shape: ContextShape) -> None:
    """Refuses what llama.cpp would abort on."""
    if shape.snapshots and shape.micro_batch_tokens <= shape.snapshots + 1:
        raise ModelError(
            f"a micro-batch of {shape.micro_batch_tokens} tokens cannot check {shape.snapshots} drafts on a model with "
            f"recurrent state: raise --ubatch-size to {shape.snapshots + 2}, or lower --draft-max"
        )
    if shape.flash_attention:
        return
    if weights.offload.split_mode == "tensor" and weights.gpus:
        raise ModelError("--split-mode tensor needs --flash-attn on")
    if "q" in shape.type_v:
        raise ModelError(f"--cache-type-v {shape.type_v} needs --flash-attn on")
    if "q" in shape.type_k and any(width % _QUANT_BLOCK for width in weights.key_widths()):
        raise ModelError(f"--cache-type-k {shape.type_k} needs heads whose width is a multiple of {_QUANT_BLOCK}")


def open_context(weights: Weights, shape: ContextShape, target: Any = None, *, watcher: Any = None) -> Any:
    """Makes a llama.cpp context. With a `target` context, the new one runs the model's MTP head for it.

    A `watcher` is called with each node of each graph that the context computes.
    """
    _check(weights, shape)
    params = llama_cpp.llama_context_default_params()
    if target:
        params.ctx_type, params.ctx_other = llama_cpp.LLAMA_CONTEXT_TYPE_MTP, target
    params.n_ctx = shape.cells
    params.n_batch = shape.batch_tokens
    params.n_ubatch = shape.micro_batch_tokens
    params.n_seq_max, params.n_outputs_max, params.n_rs_seq = shape.sequences, shape.outputs, shape.snapshots
    params.n_threads, params.n_threads_batch = shape.threads, shape.batch_threads or shape.threads
    params.type_k = getattr(llama_cpp, f"GGML_TYPE_{shape.type_k.upper()}", _GGML_TYPE_BF16)
    params.type_v = getattr(llama_cpp, f"GGML_TYPE_{shape.type_v.upper()}", _GGML_TYPE_BF16)
    # Never "auto": the layout of the state would then depend on the back end.
    params.flash_attn_type = (
        llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED if shape.flash_attention else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    )
    if watcher:
        params.cb_eval = watcher
    params.offload_kqv = shape.kv_offload
    if shape.pooling:
        params.embeddings, params.pooling_type = True, POOLINGS.index(shape.pooling)
    weights.rope.apply(params)
    params.kv_unified = True  # copying a range of cells needs it
    params.swa_full = False
    params.no_perf = True
    handle = llama_cpp.llama_init_from_model(weights.handle, params)
    if not handle:
        raise ModelError(
            f"llama.cpp cannot make a context of {shape.cells} tokens ({library.take_errors()}): "
            "check --ctx, --slots and the K/V types"
        )
    weights.apply_adapters(handle)
    return handle


_GGML_TYPE_BF16 = 30  # the binding has no name for it
