"""Finds the GPUs that have no flash attention for a model. llama.cpp runs it on the CPU for them, and says nothing."""

import contextlib
import ctypes
import dataclasses

import llama_cpp

from kvrelay_worker.engine import library
from kvrelay_worker.engine.shape import ContextShape, open_context
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import ModelError


@library.trial()
def gpus_without_flash_attention(weights: Weights, shape: ContextShape) -> list[str]:
    """Evaluates one token in a small context of the same kind, and asks each GPU about each attention in its graph."""
    if not (weights.gpus and shape.flash_attention and shape.kv_offload):
        return []
    name_of = library.function("ggml_op_desc", ctypes.c_char_p, ctypes.c_void_p)
    supports = library.function("ggml_backend_dev_supports_op", ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p)
    lacking: set[str] = set()

    def on_node(node: int, *_: object) -> bool:
        if name_of(node) == b"FLASH_ATTN_EXT":
            lacking.update(gpu.name for gpu in weights.devices if not supports(gpu.handle, node))
        return False  # its result is not wanted

    watcher = llama_cpp.ggml_backend_sched_eval_callback(on_node)
    small = dataclasses.replace(shape, cells=256, sequences=1, batch_tokens=8, draft_tokens=0, snapshots=0)
    with contextlib.suppress(ModelError):  # the real context will say what is wrong
        context, token = open_context(weights, small, watcher=watcher), (llama_cpp.llama_token * 1)(0)
        llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(token, 1))
        llama_cpp.llama_free(context)
    return sorted(lacking)
