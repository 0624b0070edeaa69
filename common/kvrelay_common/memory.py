"""What a server does with memory that it no longer needs: how much it keeps for reuse, and when it returns the rest.

The settings are glibc's. With another C library, only Python's garbage is collected.
"""

import asyncio
import ctypes
import gc
import time
from typing import NoReturn

# A block of this size goes back to the system as soon as it is freed. A frame of state is smaller.
LARGE_BLOCK_BYTES = 2 << 20
# By default each thread may get a heap, and malloc_trim leaves the free end of all but the first.
_HEAPS = 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_TIDY_EVERY_S = 30.0
# Collecting stops every thread, for a time that follows the count of objects.
_MOST_COLLECTING_SHARE = 0.001

_libc = ctypes.CDLL(None)


def keep_freed_memory(n_bytes: int) -> None:
    """Has each of malloc's heaps keep that much for reuse, but no large block. Call it before threads start.

    By itself malloc returns a frame's memory after each frame, until a large block is freed; then it keeps both.
    """
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_ARENA_MAX, _HEAPS)
        mallopt(_M_MMAP_THRESHOLD, LARGE_BLOCK_BYTES)
        mallopt(_M_TRIM_THRESHOLD, n_bytes)


def collect_rarely() -> None:
    """Spares the collector all that exists now, and the short-lived objects that each token makes."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


async def keep_tidy(every_s: float = _TIDY_EVERY_S) -> NoReturn:
    """Now and then frees the reference cycles that gRPC's calls leave, and returns the holes in malloc's heaps."""
    collecting_s = 0.0
    while True:
        await asyncio.sleep(max(every_s, collecting_s / _MOST_COLLECTING_SHARE))
        started_s = time.thread_time()
        gc.collect()
        collecting_s = time.thread_time() - started_s
        if malloc_trim := getattr(_libc, "malloc_trim", None):
            await asyncio.to_thread(malloc_trim, 0)
