"""A bare llama.cpp context that shares no batching, paging or sampling with the worker: the yardstick for both
correctness and speed."""

import ctypes
from collections.abc import Sequence

import llama_cpp
import numpy as np

from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_worker.engine import library
from kvrelay_worker.engine.context import Logits
from kvrelay_worker.engine.shape import ContextShape, open_context
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import EngineError


class Reference:
    def __init__(
        self,
        weights: Weights,
        cells: int = 4096,
        *,
        threads: int = 1,
        type_k: str = "f16",
        type_v: str = "f16",
        sequences: int = 1,
        batch_tokens: int = PAGE_TOKENS,
        flash_attention: bool = True,
    ) -> None:
        self._weights, self._batch_tokens = weights, batch_tokens
        shape = ContextShape(
            max(cells, batch_tokens), sequences, batch_tokens, threads, type_k, type_v, flash_attention=flash_attention
        )
        self._context = open_context(weights, shape)
        self._batch = llama_cpp.llama_batch_init(batch_tokens, 0, 1)
        self._lengths = [0] * sequences

    def __enter__(self) -> "Reference":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        self._lengths = [0] * len(self._lengths)

    def _decode(self, entries: Sequence[tuple[int, int, bool]]) -> None:
        """Each entry is a sequence, its next token, and whether to compute logits."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for i, (sequence, token, output) in enumerate(entries):
            batch.token[i], batch.pos[i], batch.logits[i] = token, self._lengths[sequence], output
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            self._lengths[sequence] += 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise EngineError(f"llama_decode returned {status}: {library.take_errors()}")

    def _row(self, index: int) -> Logits:
        row = llama_cpp.llama_get_logits_ith(self._context, ctypes.c_int32(index))
        return np.ctypeslib.as_array(row, (self._weights.vocabulary.size,))

    def prefill(self, tokens: Sequence[int], sequence: int = 0) -> Logits:
        """The last token's logits, valid until the next call."""
        entries = [(sequence, token, i == len(tokens) - 1) for i, token in enumerate(tokens)]
        for start in range(0, len(entries), self._batch_tokens):
            self._decode(entries[start : start + self._batch_tokens])
        return self._row(-1)

    def step(self, tokens: Sequence[int]) -> list[Logits]:
        """Feeds token i to sequence i, in one batch. The rows are valid until the next call."""
        self._decode([(sequence, token, True) for sequence, token in enumerate(tokens)])
        return [self._row(i) for i in range(len(tokens))]

    def logits(self, prompt: Sequence[int], answer: Sequence[int]) -> Logits:
        """Row i is what token i of the answer should have been sampled from."""
        self.clear()
        rows = [self.prefill(prompt).copy()]
        rows += [self.step([token])[0].copy() for token in answer[:-1]]
        return np.stack(rows)
