"""A model that turns inputs into vectors: embeddings, or a reranker's scores. It keeps no state between calls."""

import ctypes
import dataclasses
from collections.abc import Sequence

import llama_cpp
import numpy as np
from blake3 import blake3

from kvrelay_common.pages import Tokens
from kvrelay_worker.engine import library
from kvrelay_worker.engine.context import Rows, pointer_to
from kvrelay_worker.engine.layout import EngineOptions, fingerprint_of
from kvrelay_worker.engine.shape import MICRO_BATCH_TOKENS, POOLINGS, ContextShape, open_context
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import EngineError, ModelError

MOST_INPUTS = 64
_DEFAULT_INPUT_TOKENS = 8192
# Attention is computed between all the tokens of a batch, also of different inputs. On a CPU that soon costs more than
# the shared pass through the weights saves.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 128, 2048


def _pooling_of(weights: Weights, asked: str | None) -> str:
    """What was asked for, or else what the model's file says or its classifier implies."""
    ranks = weights.has_tensor("cls.weight") or weights.has_tensor("cls.output.weight")
    if asked == "rank" and not ranks:
        raise ModelError("this model has no classifier, so it cannot rerank: serve it with --embedding")
    stated = weights.metadata(f"{weights.architecture}.pooling_type")
    by_number = {str(number): name for number, name in enumerate(POOLINGS)}
    return asked or by_number.get(stated or "", "rank" if ranks else "none")


@library.trial()
def _reads_in_chunks(weights: Weights, shape: ContextShape) -> bool:
    """Whether the model is causal and has a cache. Otherwise an input must pass through it in one piece."""
    context = open_context(weights, dataclasses.replace(shape, cells=256, batch_tokens=MOST_INPUTS))
    is_causal = library.function("llama_get_causal_attn", ctypes.c_bool, ctypes.c_void_p)(context)
    has_cache = llama_cpp.llama_get_memory(context)
    llama_cpp.llama_free(context)
    return bool(is_causal and has_cache)


class Pooler:
    """Evaluates batches of whole inputs. One thread makes all calls."""

    def __init__(self, weights: Weights, weights_digest: str, options: EngineOptions, pooling: str | None) -> None:
        self.weights, self.vocabulary, self.pooling = weights, weights.vocabulary, _pooling_of(weights, pooling)
        # Never more than it was trained on: BERT has no embedding for a later position, and llama.cpp would abort.
        self.input_tokens = min(options.ctx or _DEFAULT_INPUT_TOKENS, weights.trained_tokens)
        # How many tokens of short inputs are worth evaluating together.
        self.batch_tokens = options.batch_tokens or (_GPU_BATCH_TOKENS if weights.gpus else _CPU_BATCH_TOKENS)
        most_tokens = max(self.input_tokens, self.batch_tokens, MOST_INPUTS)
        shape = ContextShape(
            most_tokens,
            MOST_INPUTS,
            most_tokens,
            options.threads,
            options.type_k,
            options.type_v,
            max_micro_batch_tokens=most_tokens,
            batch_threads=options.batch_threads,
            flash_attention=options.flash_attention,
            kv_offload=options.kv_offload,
            pooling=self.pooling,
        )
        if _reads_in_chunks(weights, shape):
            chunk_tokens = max(options.micro_batch_tokens or MICRO_BATCH_TOKENS, self.batch_tokens, MOST_INPUTS)
            shape = dataclasses.replace(shape, batch_tokens=min(chunk_tokens, most_tokens))
        self._chunk_tokens = shape.batch_tokens
        self._handle = open_context(weights, shape)
        self._memory = llama_cpp.llama_get_memory(self._handle)
        count = llama_cpp.llama_model_n_cls_out if self.pooling == "rank" else llama_cpp.llama_model_n_embd_out
        self.dimensions: int = count(weights.handle)
        self.fingerprint = fingerprint_of(weights, weights_digest, options, f"pooled by {self.pooling}")
        # Vectors of different poolings must never answer one request, so to a coordinator they are different weights.
        self.fingerprint["weights"] = blake3(f"{self.fingerprint['weights']} {self.pooling}".encode()).hexdigest()
        self.prove()

    def prove(self) -> None:
        """Raises EngineError unless a short input gives a finite vector."""
        (vectors,) = self.pool([np.arange(min(4, self.input_tokens), dtype=np.int32)])
        if not np.isfinite(vectors).all():
            raise EngineError("a short test input gives a non-finite vector: the weights or the back end are faulty")

    def close(self) -> None:
        llama_cpp.llama_free(self._handle)

    def pool(self, inputs: Sequence[Tokens]) -> list[Rows]:
        """For each input one row, or without pooling one for each token.

        The inputs are one of up to `input_tokens`, or up to MOST_INPUTS that have `batch_tokens` together.
        """
        lengths = list(map(len, inputs))
        most_tokens = self.input_tokens if len(inputs) == 1 else self.batch_tokens
        if not (
            0 < len(inputs) <= MOST_INPUTS
            and min(lengths)
            and max(lengths) <= self.input_tokens
            and sum(lengths) <= most_tokens
        ):
            raise EngineError(f"{len(inputs)} inputs of {sum(lengths)} tokens do not make a batch")
        results = []
        try:
            if sum(lengths) <= self._chunk_tokens:
                results = self._evaluate(inputs, 0)
            else:
                results = [self._pool_chunks(inputs[0])]
            return results
        finally:
            if self._memory:  # A NaN left in a free cell could spoil the next batch.
                llama_cpp.llama_memory_clear(self._memory, not all(np.isfinite(rows).all() for rows in results))

    def _pool_chunks(self, tokens: Tokens) -> Rows:
        """llama.cpp pools each chunk of a long input by itself."""
        starts = range(0, len(tokens), self._chunk_tokens)
        chunks = [tokens[start : start + self._chunk_tokens] for start in starts]
        parts = [self._evaluate([chunk], start)[0] for start, chunk in zip(starts, chunks, strict=True)]
        if self.pooling == "none":
            return np.concatenate(parts)
        if self.pooling == "mean":
            mean: Rows = np.average(parts, axis=0, weights=list(map(len, chunks))).astype(np.float32)
            return mean
        return parts[0 if self.pooling == "cls" else -1]

    def _evaluate(self, inputs: Sequence[Tokens], position: int) -> list[Rows]:
        lengths = list(map(len, inputs))
        tokens = np.concatenate(inputs, dtype=np.int32)
        positions = np.concatenate([np.arange(position, position + length, dtype=np.int32) for length in lengths])
        sequences = np.repeat(np.arange(len(inputs), dtype=np.int32), lengths)
        # llama.cpp wants a pointer to a list of sequence ids for each token.
        pointers = sequences.ctypes.data + sequences.itemsize * np.arange(len(tokens), dtype=np.uintp)
        counts, outputs = np.ones(len(tokens), np.int32), np.ones(len(tokens), np.int8)
        batch = llama_cpp.llama_batch(
            len(tokens),
            token=pointer_to(tokens, ctypes.c_int32),
            pos=pointer_to(positions, ctypes.c_int32),
            n_seq_id=pointer_to(counts, ctypes.c_int32),
            seq_id=pointer_to(pointers, ctypes.POINTER(ctypes.c_int32)),
            logits=pointer_to(outputs, ctypes.c_int8),
        )
        run = llama_cpp.llama_decode if self._memory else llama_cpp.llama_encode
        if status := run(self._handle, batch):
            raise EngineError(f"llama.cpp returned {status}: {library.take_errors()}")
        if self.pooling == "none":
            rows = self._copy(llama_cpp.llama_get_embeddings(self._handle), len(tokens))
            return np.split(rows, np.cumsum(lengths)[:-1])
        return [self._copy(llama_cpp.llama_get_embeddings_seq(self._handle, index), 1) for index in range(len(inputs))]

    def _copy(self, first: "ctypes._Pointer[ctypes.c_float]", n_rows: int) -> Rows:
        if not first:
            raise EngineError(f"the model gives no vector: {library.take_errors()}")
        return np.frombuffer(ctypes.string_at(first, 4 * n_rows * self.dimensions), np.float32).reshape(n_rows, -1)
