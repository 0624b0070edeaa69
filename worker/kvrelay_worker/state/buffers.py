"""Memory for sections' bytes, used again once a section is gone.

The kernel takes longer to hand out fresh memory than llama.cpp takes to fill it.
"""

import threading
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from kvrelay_common.memory import LARGE_BLOCK_BYTES
from kvrelay_worker.engine.context import Blob

_MAX_SPARE_BYTES = 256 << 20


class Buffers:
    """Hands out arrays, and takes each one's memory back when its last view is gone. Any thread may call it."""

    def __init__(self, max_spare_bytes: int = _MAX_SPARE_BYTES) -> None:
        self._max_spare_bytes = max_spare_bytes
        # Oldest first. Reentrant, because the garbage collector may give memory back during `take`.
        self._spare: deque[Blob] = deque()
        self._lock = threading.RLock()
        self._preparer = ThreadPoolExecutor(1, "buffers")

    def take(self, n_bytes: int) -> Blob:
        """An array of that length, which may still hold another section's bytes."""
        if n_bytes < LARGE_BLOCK_BYTES:  # malloc keeps those by itself
            return np.empty(n_bytes, np.uint8)
        with self._lock:
            fitting = next((memory for memory in list(self._spare) if len(memory) == n_bytes), None)
            self._spare = deque(memory for memory in list(self._spare) if memory is not fitting)
        memory = np.empty(n_bytes, np.uint8) if fitting is None else fitting
        # Through a memoryview, so that slices keep this array alive and not just `memory`.
        blob: Blob = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(blob, self._keep, memory).atexit = False
        return blob

    def prepare(self, n_bytes: int) -> Future[None]:
        """Has another thread fault in a spare array of that length, unless there is one."""
        return self._preparer.submit(self._prepare, n_bytes)

    def _prepare(self, n_bytes: int) -> None:
        with self._lock:
            is_missing = all(len(memory) != n_bytes for memory in list(self._spare))
        if is_missing and LARGE_BLOCK_BYTES <= n_bytes <= self._max_spare_bytes:
            self._keep(np.ones(n_bytes, np.uint8))  # zeros would be left untouched

    def _keep(self, memory: Blob) -> None:
        with self._lock:
            self._spare.append(memory)
            while sum(map(len, list(self._spare))) > self._max_spare_bytes:
                self._spare.popleft()


_buffers = Buffers()
take, prepare = _buffers.take, _buffers.prepare
