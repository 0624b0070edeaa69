"""One llama.cpp context with a unified pool of cells. Every call that llama.cpp would abort on is checked first."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from kvrelay_common.pages import Position, Tokens
from kvrelay_worker.engine import library, remote
from kvrelay_worker.engine.runs import count_runs
from kvrelay_worker.engine.shape import ContextShape, open_context
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import EngineError, ModelError

Blob = NDArray[np.uint8]
Logits = NDArray[np.float32]
Rows = NDArray[np.float32]


class Patch(NamedTuple):
    """Cells of an image, as the projector gives them."""

    embeddings: Rows
    # One row for each of M-RoPE's four axes. Other models read the first.
    positions: NDArray[np.int32]
    # If not, the cells attend to each other, and must be evaluated together.
    causal: bool

    def part(self, start: int, end: int) -> "Patch":
        return Patch(self.embeddings[start:end], np.ascontiguousarray(self.positions[:, start:end]), self.causal)


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    sequence: int
    tokens: Tokens | Sequence[int]
    position: Position
    wants_logits: bool
    # So many tokens before the last get a row of logits too: they have drafts after them, or are being scored.
    drafted: int = 0
    # Takes the place of `tokens` and `position`. Such a run is alone in its batch, and gives no logits.
    patch: Patch | None = None
    # For an MTP head: the hidden row of the token before each. Zeros if left out.
    hidden: Rows | None = None


def pointer_to(array: NDArray[Any], element: Any) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(element))


def space_for(n_bytes: int, out: Blob | None) -> Blob:
    """The first `n_bytes` of a caller's buffer, or else a new array."""
    if out is None:
        return np.empty(n_bytes, np.uint8)
    if len(out) < n_bytes or not (out.flags.c_contiguous and out.flags.writeable):
        raise EngineError(f"{n_bytes} bytes of state cannot be written to a buffer of {len(out)}")
    return out[:n_bytes]


@functools.lru_cache(maxsize=512)
def _rows_at(address: int, n_rows: int, n_vocab: int) -> Rows:
    """A view of llama.cpp's output buffer. It seldom moves, and making one costs more than sampling."""
    memory = (ctypes.c_float * (n_rows * n_vocab)).from_address(address)
    return np.frombuffer(memoryview(memory), np.float32).reshape(n_rows, n_vocab)


class Context:
    """A pool of cells that several sequences share, and the means to evaluate, move and drop their state."""

    _handle: Any

    def __init__(self, weights: Weights, shape: ContextShape, target: "Context | None" = None) -> None:
        """With a `target`, this context runs an MTP head for it, and must be closed first."""
        self._weights, self.shape, self._target = weights, shape, target
        self._gives_hidden = target is not None
        self.hidden_width: int = llama_cpp.llama_model_n_embd_out(weights.handle)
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
            token=pointer_to(self._tokens, ctypes.c_int32),
            pos=pointer_to(self._positions, ctypes.c_int32),
            n_seq_id=pointer_to(self._ones, ctypes.c_int32),
            seq_id=pointer_to(self._id_pointers, ctypes.POINTER(ctypes.c_int32)),
            logits=pointer_to(self._outputs, ctypes.c_int8),
        )
        if target:
            self._hidden = np.zeros((capacity, self.hidden_width), np.float32)
            self._batch.embd = pointer_to(self._hidden, ctypes.c_float)

    def _open(self) -> None:
        self._handle = open_context(self._weights, self.shape, self._target._handle if self._target else None)
        self._memory = llama_cpp.llama_get_memory(self._handle)
        if not self._memory:
            raise ModelError(f"{self._weights.architecture} models keep no state, so they cannot generate text")
        # Some recurrent models keep none, whatever was asked for.
        self.snapshots: int = llama_cpp.llama_n_rs_seq(self._handle)
        self.can_shift: bool = llama_cpp.llama_memory_can_shift(self._memory)
        if self._gives_hidden:
            self.give_hidden()

    def give_hidden(self) -> None:
        """From now on `hidden_rows` works: for every token of a batch, or in a head's context for its outputs."""
        self._gives_hidden = True
        llama_cpp.llama_set_embeddings_nextn(self._handle, True, self._target is not None)

    def hidden_rows(self, start: int, end: int) -> Rows:
        """A copy of the hidden rows of those tokens of the last batch."""
        if not (first := llama_cpp.llama_get_embeddings_nextn_ith(self._handle, start)):
            raise EngineError(f"the model gives no hidden rows: {library.take_errors()}")
        return np.ctypeslib.as_array(first, (end - start, self.hidden_width)).copy()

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
        """Each run's last row of logits, if it wants one; for a run with drafts, an array of its last rows.

        They are llama.cpp's memory, valid until the next call.
        """
        end = 0
        for run in runs:
            start, end = end, end + len(run.tokens)
            if not start < end <= len(self._tokens):
                raise EngineError(f"a batch takes 1 to {len(self._tokens)} tokens")
            self._tokens[start:end] = run.tokens
            self._positions[start:end] = self._steps[: end - start] + run.position
            self._id_pointers[start:end] = self._ids_address + self._checked(run.sequence) * self._ids.itemsize
            self._outputs[start:end] = 0
            self._outputs[end - 1 - run.drafted : end] = run.wants_logits
            if self._target:
                self._hidden[start:end] = 0 if run.hidden is None else run.hidden
        n_rows = sum(1 + run.drafted for run in runs if run.wants_logits)
        if n_rows > self.shape.outputs:
            raise EngineError(f"a batch has more than {self.shape.outputs} outputs")
        self._batch.n_tokens = end
        patch = runs[0].patch
        if status := self._decode_patch(patch) if patch else llama_cpp.llama_decode(self._handle, self._batch):
            raise EngineError(f"llama_decode returned {status}: {library.take_errors()}")
        if not n_rows:
            llama_cpp.llama_synchronize(self._handle)  # a GPU may still be at work, and a step's time should say so
            remote.wait_for(self._weights.devices)
            return [None] * len(runs)
        address = ctypes.addressof(llama_cpp.llama_get_logits(self._handle).contents)
        rows, results, end = _rows_at(address, n_rows, self._weights.vocabulary.size), list[Logits | None](), 0
        for run in runs:
            start, end = end, end + run.wants_logits * (1 + run.drafted)
            results.append(None if start == end else rows[start:end] if run.drafted else rows[start])
        return results

    def _decode_patch(self, patch: Patch) -> int:
        if len(patch.embeddings) != self._batch.n_tokens:
            raise EngineError("an image's cells must be alone in their batch")
        if not patch.causal and len(patch.embeddings) > self.shape.micro_batch_tokens:
            raise EngineError(f"an image of {len(patch.embeddings)} tokens does not fit --ubatch-size")
        batch = llama_cpp.llama_batch.from_buffer_copy(self._batch)
        batch.token, batch.embd = None, pointer_to(patch.embeddings, ctypes.c_float)
        batch.pos = pointer_to(patch.positions, ctypes.c_int32)
        llama_cpp.llama_set_causal_attn(self._handle, patch.causal)
        try:
            return int(llama_cpp.llama_decode(self._handle, batch))
        finally:
            llama_cpp.llama_set_causal_attn(self._handle, True)

    def remove(self, sequence: int, start: int = -1, end: int = -1) -> bool:
        """Drops those positions, or all. Returns False, and changes nothing, if a recurrent state cannot go back."""
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, self._checked(sequence), start, end))

    def shift(self, sequence: int, start: int, distance: int) -> None:
        """Moves the positions from `start` on. Until the next batch, the sequence's state must not be read."""
        if not self.can_shift:
            raise EngineError("this model's positions cannot be shifted")
        llama_cpp.llama_memory_seq_add(self._memory, self._checked(sequence), start, -1, distance)

    def share(self, source: int, target: int, start: int, end: int) -> None:
        """Makes the cells at those positions part of `target` too. No bytes move."""
        llama_cpp.llama_memory_seq_cp(self._memory, self._checked(source), self._checked(target), start, end)

    def positions(self, sequence: int) -> range:
        first = llama_cpp.llama_memory_seq_pos_min(self._memory, self._checked(sequence))
        last = llama_cpp.llama_memory_seq_pos_max(self._memory, sequence)
        return range(first, last + 1) if 0 <= first <= last else range(0)

    def state_bytes(self, sequence: int, *, partial: bool = False) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._handle, self._checked(sequence), _flags(partial)))

    def runs(self, sequence: int) -> int:
        """The number of stretches of neighbouring cells that the sequence lies in."""
        return count_runs(self._handle, self._checked(sequence))

    def read(self, sequence: int, *, partial: bool = False, out: Blob | None = None) -> Blob:
        """The sequence's state, at the start of `out` or in a new array."""
        blob = space_for(self.state_bytes(sequence, partial=partial), out)
        data = pointer_to(blob, ctypes.c_uint8)
        written = llama_cpp.llama_state_seq_get_data_ext(self._handle, data, len(blob), sequence, _flags(partial))
        if not written or written != len(blob):
            raise EngineError(f"llama.cpp wrote {written} of {len(blob)} bytes of state: {library.take_errors()}")
        return blob

    def write(self, sequence: int, blob: Blob, *, partial: bool = False) -> None:
        """Loads state, and raises unless llama.cpp consumed exactly the blob. The sequence may then hold anything."""
        data, sequence = pointer_to(blob, ctypes.c_uint8), self._checked(sequence)
        consumed = llama_cpp.llama_state_seq_set_data_ext(self._handle, data, len(blob), sequence, _flags(partial))
        if not consumed or consumed != len(blob):
            raise EngineError(f"llama.cpp read {consumed} of {len(blob)} bytes of state: {library.take_errors()}")


def _flags(partial: bool) -> int:
    return int(llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0)
