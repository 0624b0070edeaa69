"""Stands in for Helpers in a worker that has none."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from kvrelay_worker.helpers.pool import Helpers

_LOCK = threading.Lock()


class Inline(Helpers):
    def __init__(self, state: Any) -> None:
        self._state = state

    async def share(self, function: Callable[[Any], None]) -> None:
        return

    async def run(self, function: Callable[..., Any], *arguments: Any, expected_s: float = 0.0) -> Any:
        def call() -> Any:
            with _LOCK:
                return function(self._state, *arguments)

        return await asyncio.to_thread(call)
