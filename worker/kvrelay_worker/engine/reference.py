"""A bare llama.cpp context that shares no batching, paging or sampling with the worker: the yardstick for both
correctness and speed."""

import ctypes
import functools
from collections.abc import Sequence

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp

from kvrelay_common.cuts import Cuts
from kvrelay_common.pages import PAGE_TOKENS, as_tokens
from kvrelay_worker.engine import library
from kvrelay_worker.engine.context import Logits
from kvrelay_worker.engine.projector import Projector, Tiling
from kvrelay_worker.engine.shape import ContextShape, open_context
from kvrelay_worker.engine.shifting import shifts_cleanly
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import EngineError


class Reference:
    """Evaluates tokens in the plainest way that llama.cpp offers."""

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
        self._shape = shape = ContextShape(
            max(cells, batch_tokens), sequences, batch_tokens, threads, type_k, type_v, flash_attention=flash_attention
        )
        self._context = open_context(weights, shape)
        self._batch = llama_cpp.llama_batch_init(batch_tokens, 0, 1)
        self._lengths = [0] * sequences
        self._tiles: dict[bytes, tuple[Projector, Tiling]] = {}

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
        cuts, start = Cuts(tokens), 0
        while start < len(tokens):
            end, tile = (start // self._batch_tokens + 1) * self._batch_tokens, cuts.next_tile(start)
            if tile and tile.start == start:
                end = tile.stop
                self._decode_tile(as_tokens(tokens[start:end]).tobytes(), sequence)
            else:
                end = min(end, tile.start) if tile else end
                self._decode(entries[start:end])
            start = end
        return self._row(-1)

    def show(self, projector: Projector, tiling: Tiling) -> None:
        """From now on a prompt may have this image's tokens."""
        self._tiles |= dict.fromkeys(tiling.tiles, (projector, tiling))

    def _decode_tile(self, tile: bytes, sequence: int) -> None:
        """Evaluates one tile of an image with llama.cpp's own helper, which also says which position follows."""
        (projector, tiling), after = self._tiles[tile], llama_cpp.llama_pos()
        where = self._lengths[sequence], sequence, self._batch_tokens
        if mtmd_cpp.mtmd_helper_eval_chunk_single(
            projector.handle, self._context, tiling.tiles[tile], *where, False, ctypes.byref(after)
        ):
            raise EngineError(f"llama.cpp cannot evaluate an image: {library.take_errors()}")
        self._lengths[sequence] = after.value

    @functools.cached_property
    def _shifts(self) -> bool:
        return shifts_cleanly(self._weights, self._shape)

    def forget(self, keep: int, count: int, recent: int) -> None:
        """In sequence 0, which holds text, drops the `count` tokens between the first `keep` and the last `recent`."""
        memory, end = llama_cpp.llama_get_memory(self._context), self._lengths[0] - recent
        llama_cpp.llama_memory_seq_rm(memory, 0, keep, end)
        if self._shifts:
            llama_cpp.llama_memory_seq_add(memory, 0, end, -1, -count)
            self._lengths[0] -= count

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
