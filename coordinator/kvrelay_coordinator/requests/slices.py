"""Goes through a long list without holding the event loop, and so every stream, for long."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

T = TypeVar("T")

SLICE_ITEMS = 1 << 13


async def in_slices(items: Sequence[T]) -> AsyncIterator[Sequence[T]]:
    """Lets other tasks run between one slice and the next."""
    for start in range(0, len(items), SLICE_ITEMS):
        if start:
            await asyncio.sleep(0)
        yield items[start : start + SLICE_ITEMS]
