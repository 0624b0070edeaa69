"""One llama.cpp context with a unified pool of cells. Every call that llama.cpp would abort on is checked first."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from kvrelay_common.pages import Position, Tokens
from kvrelay_worker.engine import library
from kvrelay_worker.engine.shape import ContextShape, open_context
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import EngineError, ModelError

Blob = NDArray[np.uint8]
Logits = NDArray[np.float32]


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    sequence: int
    tokens: Tokens | Sequence[int]
    position: Position
    wants_logits: bool


def _pointer(array: NDArray[Any], element: Any) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(element))


@functools.lru_cache(maxsize=512)
def _rows_at(address: int, n_rows: int, n_vocab: int) -> tuple[Logits, ...]:
    """Views of llama.cpp's output buffer. It seldom moves, and making them costs more than sampling."""
    memory = (ctypes.c_float * (n_rows * n_vocab)).from_address(address)
    return tuple(np.frombuffer(memoryview(memory), np.float32).reshape(n_rows, n_vocab))


class Context:
    def __init__(self, weights: Weights, shape: ContextShape) -> None:
        self._weights, self.shape = weights, shape
        self._open()
        capacity = llama_cpp.llama_n_batch(self._handle)
        self._tokens = np.zeros(capacity, np.int32)
        self._positions = np.zeros(capacity, np.int32)
        self._outputs = np.zeros(capacity, np.int8)
        self._steps = np.arange(capacity, dtype=np.int32)
        self._ones = np.ones(capacity, np.int32)
        # llama.cpp wants a pointer to a list of sequence ids for each token. Ours all point into this one table.
        self._ids = np.arange(shape.sequences, dtype=np.int32)
        self._ids_address = self._ids.ctypes.data
        self._id_pointers = np.zeros(capacity, np.uintp)
        self._batch = llama_cpp.llama_batch(
            token=_pointer(self._tokens, ctypes.c_int32),
            pos=_pointer(self._positions, ctypes.c_int32),
            n_seq_id=_pointer(self._ones, ctypes.c_int32),
            seq_id=_pointer(self._id_pointers, ctypes.POINTER(ctypes.c_int32)),
            logits=_pointer(self._outputs, ctypes.c_int8),
        )

    def _open(self) -> None:
        self._handle = open_context(self._weights, self.shape)
        self._memory = llama_cpp.llama_get_memory(self._handle)
        if not self._memory:
            raise ModelError(f"{self._weights.architecture} models keep no state, so they cannot generate text")

    def close(self) -> None:
        if self._handle:
            llama_cpp.llama_free(self._handle)
            self._handle = None

    def rebuild(self) -> None:
        self.close()
        self._open()

    def wipe(self, *, zero: bool) -> None:
        """Empties every sequence. With `zero`, also the bytes of free cells, where a NaN could still do harm."""
        llama_cpp.llama_memory_clear(self._memory, zero)

    def _checked(self, sequence: int) -> int:
        if not 0 <= sequence < self.shape.sequences:
            raise EngineError(f"there is no sequence {sequence}")
        return sequence

    def evaluate(self, runs: Sequence[Run]) -> list[Logits | None]:
        """Each run's last row of logits, if it wants one. A row is llama.cpp's memory, valid until the next call."""
        end = 0
        for run in runs:
            start, end = end, end + len(run.tokens)
            if not start < end <= len(self._tokens):
                raise EngineError(f"a batch takes 1 to {len(self._tokens)} tokens")
            self._tokens[start:end] = run.tokens
            self._positions[start:end] = self._steps[: end - start] + run.position
            self._id_pointers[start:end] = self._ids_address + self._checked(run.sequence) * self._ids.itemsize
            self._outputs[start:end] = 0
            self._outputs[end - 1] = run.wants_logits
        n_rows = sum(run.wants_logits for run in runs)
        if n_rows > self.shape.sequences:
            raise EngineError("a batch has more outputs than sequences")
        self._batch.n_tokens = end
        if status := llama_cpp.llama_decode(self._handle, self._batch):
            raise EngineError(f"llama_decode returned {status}: {library.take_errors()}")
        if not n_rows:
            llama_cpp.llama_synchronize(self._handle)  # a GPU may still be at work, and a step's time should say so
            return [None] * len(runs)
        address = ctypes.addressof(llama_cpp.llama_get_logits(self._handle).contents)
        rows = iter(_rows_at(address, n_rows, self._weights.vocabulary.size))
        return [next(rows) if run.wants_logits else None for run in runs]

    def remove(self, sequence: int, start: int = -1, end: int = -1) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, self._checked(sequence), start, end)

    def share(self, source: int, target: int, start: int, end: int) -> None:
        """Makes the cells at those positions part of `target` too. No bytes move."""
        llama_cpp.llama_memory_seq_cp(self._memory, self._checked(source), self._checked(target), start, end)

    def positions(self, sequence: int) -> range:
        first = llama_cpp.llama_memory_seq_pos_min(self._memory, self._checked(sequence))
        last = llama_cpp.llama_memory_seq_pos_max(self._memory, sequence)
        return range(first, last + 1) if 0 <= first <= last else range(0)

    def state_bytes(self, sequence: int, *, partial: bool = False) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._handle, self._checked(sequence), _flags(partial)))

    def read(self, sequence: int, *, partial: bool = False) -> Blob:
        blob = np.empty(self.state_bytes(sequence, partial=partial), np.uint8)
        data = _pointer(blob, ctypes.c_uint8)
        written = llama_cpp.llama_state_seq_get_data_ext(self._handle, data, len(blob), sequence, _flags(partial))
        if not written or written != len(blob):
            raise EngineError(f"llama.cpp wrote {written} of {len(blob)} bytes of state: {library.take_errors()}")
        return blob

    def write(self, sequence: int, blob: Blob, *, partial: bool = False) -> None:
        """Success is that llama.cpp consumed exactly the blob. After a failure the sequence may hold anything."""
        data, sequence = _pointer(blob, ctypes.c_uint8), self._checked(sequence)
        consumed = llama_cpp.llama_state_seq_set_data_ext(self._handle, data, len(blob), sequence, _flags(partial))
        if not consumed or consumed != len(blob):
            raise EngineError(f"llama.cpp read {consumed} of {len(blob)} bytes of state: {library.take_errors()}")


def _flags(partial: bool) -> int:
    return int(llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0)
