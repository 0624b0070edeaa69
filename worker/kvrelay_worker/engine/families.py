"""How each family of models splits its state into pages and a checkpoint. Blobs are moved, never parsed.

The context's last sequence is scratch space, and is empty between calls.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import numpy as np

from kvrelay_worker.engine.context import Blob, Context, space_for
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import EngineError

_BLOB_HEADER_BYTES = 8
_NO_BYTES: Blob = np.empty(0, np.uint8)
# These keep indexer or compressed caches beside attention. The first have a cell for each position there too, so
# they can be cut into pages. With the others, llama.cpp aborts on a ranged copy or is not known to get it right.
_OWN_MEMORY_PAGED = frozenset(["deepseek32", "glm-dsa", "hy_v4", "minimax-m3", "mistral-large4"])
_OWN_MEMORY_WHOLE = frozenset(["deepseek4", "deepseek41", "dots3note", "glm5-next", "kimi-k31", "moshi", "qwen4exp"])


class Dense:
    """Every layer keeps every position: pages are the whole state, and any prefix of them is a state too."""

    name: ClassVar[str] = "dense"
    needs_checkpoint: ClassVar[bool] = False
    _partial: ClassVar[bool] = True

    def __init__(self, context: Context) -> None:
        self.context = context
        self._scratch = context.shape.sequences - 1
        self._empty_bytes = context.state_bytes(self._scratch)

    @contextmanager
    def _borrow_scratch(self) -> Iterator[int]:
        try:
            yield self._scratch
        finally:
            self.context.remove(self._scratch)

    def is_empty(self, sequence: int) -> bool:
        # By size, since a sequence can hold cells while its positions read as none.
        return self.context.state_bytes(sequence) == self._empty_bytes

    def attention_bytes(self, sequence: int) -> int:
        """The size that all the sequence's pages would have as one."""
        return self.context.state_bytes(sequence)

    def export_page(self, sequence: int, start: int, end: int, out: Blob | None = None) -> Blob:
        with self._borrow_scratch() as scratch:
            self.context.share(sequence, scratch, start, end)
            return self._read_attention(scratch, out)

    def count_page_s(self, sequence: int, start: int, end: int) -> float:
        """The CPU time that llama.cpp takes to count a page's bytes, which it does piece by piece as it would copy."""
        with self._borrow_scratch() as scratch:
            self.context.share(sequence, scratch, start, end)
            started_s = time.thread_time()
            self.context.state_bytes(scratch)
            return time.thread_time() - started_s

    def page_runs(self, sequence: int, start: int, end: int) -> int:
        with self._borrow_scratch() as scratch:
            self.context.share(sequence, scratch, start, end)
            return self.context.runs(scratch)

    def _read_attention(self, scratch: int, out: Blob | None) -> Blob:
        return self.context.read(scratch, out=out)

    def import_page(self, sequence: int, blob: Blob, start: int, end: int, keep: int) -> None:
        """Appends the positions from `start` to `keep` of a page that must hold none outside `start` to `end`."""
        with self._borrow_scratch() as scratch:
            self.context.write(scratch, blob)
            self.context.share(scratch, sequence, start, keep)
            self.context.remove(scratch, start, end)
            if not self.is_empty(scratch):
                raise EngineError(f"the page holds positions outside {start} to {end - 1}")

    def checkpoint_bytes(self, sequence: int) -> int:
        return self.context.state_bytes(sequence, partial=self._partial)

    def export_checkpoint(self, sequence: int, out: Blob | None = None) -> Blob:
        return self.context.read(sequence, partial=self._partial, out=out)

    def import_checkpoint(self, sequence: int, blob: Blob) -> None:
        """Loads the checkpoint. It must come after all pages, since appending one drops the recurrent state."""
        self.context.write(sequence, blob, partial=self._partial)


class Mixed(Dense):
    """Full attention beside sliding-window or recurrent layers, whose state is the checkpoint."""

    name = "mixed"
    needs_checkpoint = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._no_checkpoint = context.read(self._scratch, partial=True)
        # For a page with its window cells. It is kept, since fresh memory costs more than the copy.
        self._spare = _NO_BYTES

    def attention_bytes(self, sequence: int) -> int:
        rider_bytes = self.context.state_bytes(sequence, partial=True)
        return self.context.state_bytes(sequence) - rider_bytes + len(self._no_checkpoint)

    def _read_attention(self, scratch: int, out: Blob | None) -> Blob:
        # llama.cpp appends the checkpoint state to every range. Loading an empty checkpoint drops a recurrent state
        # without reading it, which matters at tens of MiB. It leaves window cells, and those are cut off afterwards.
        self.context.write(scratch, self._no_checkpoint, partial=True)
        rider_bytes = self.context.state_bytes(scratch, partial=True)
        if rider_bytes == len(self._no_checkpoint):
            return self.context.read(scratch, out=out)
        if len(self._spare) < (n_bytes := self.context.state_bytes(scratch)):
            self._spare = np.empty(n_bytes, np.uint8)
        attention = self.context.read(scratch, out=self._spare)[: n_bytes - rider_bytes + _BLOB_HEADER_BYTES]
        ending = self._no_checkpoint[_BLOB_HEADER_BYTES:]
        return np.concatenate([attention, ending], out=space_for(len(attention) + len(ending), out))


class Whole(Dense):
    """Nothing can be cut by position: the checkpoint is the whole state, and pages have no bytes."""

    name = "whole"
    needs_checkpoint = True
    _partial = False

    def attention_bytes(self, sequence: int) -> int:
        return 0

    def count_page_s(self, sequence: int, start: int, end: int) -> float:
        return 0.0

    def page_runs(self, sequence: int, start: int, end: int) -> int:
        return 0

    def export_page(self, sequence: int, start: int, end: int, out: Blob | None = None) -> Blob:
        return _NO_BYTES

    def import_page(self, sequence: int, blob: Blob, start: int, end: int, keep: int) -> None:
        if len(blob):
            raise EngineError("this model's pages have no bytes")


def has_own_memory(weights: Weights) -> bool:
    """Whether the model has a cache of its own design, which is not known to shift or to undo drafts."""
    return weights.architecture in _OWN_MEMORY_PAGED | _OWN_MEMORY_WHOLE


def family_of(weights: Weights, *, head: bool = False) -> type[Dense]:
    """The class that splits this model's state. An MTP `head` has attention alone, also in a hybrid model."""
    if weights.is_recurrent or weights.architecture in _OWN_MEMORY_WHOLE:
        return Whole
    return Mixed if (weights.is_hybrid and not head) or weights.window_tokens else Dense
