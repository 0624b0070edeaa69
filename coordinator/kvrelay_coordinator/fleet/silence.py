"""Times the workers' silence by a clock that stands still while this process does.

After a pause (SIGSTOP, a migrated or swapped machine, a blocked event loop) timers fire before the reports that have
arrived meanwhile are read. By the wall clock, every worker would then seem to have been silent.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NoReturn

log = logging.getLogger(__name__)

_TICK_S = 0.1
_MOST_PER_TICK_S = 2 * _TICK_S
_PAUSE_S = 2.0


class SilenceClock:
    """Counts the time for which this process has been able to hear, and ends the waits that have used theirs up."""

    def __init__(self, limit_s: float) -> None:
        self.limit_s = limit_s
        self._awake_s = 0.0
        self._ticked_s = time.monotonic()
        # Both in the time of `_awake_s`.
        self._resumed_s = -math.inf
        self._heard_s: dict[asyncio.Timeout, float] = {}

    @property
    def just_resumed(self) -> bool:
        """Whether this process has only just come out of a pause."""
        return time.monotonic() - self._ticked_s > _PAUSE_S or self._awake_s - self._resumed_s < _PAUSE_S

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[Callable[[], None]]:
        """Raises TimeoutError in the block after `limit_s` without a call of the function that it gives."""
        async with asyncio.timeout(None) as timeout:

            def heard() -> None:
                self._heard_s[timeout] = self._awake_s

            heard()
            try:
                yield heard
            finally:
                del self._heard_s[timeout]

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_S)
            now_s = time.monotonic()
            elapsed_s, self._ticked_s = now_s - self._ticked_s, now_s
            self._awake_s += min(elapsed_s, _MOST_PER_TICK_S)
            if elapsed_s > _PAUSE_S:
                log.warning("this coordinator did not run for %.1f s, which is not held against its workers", elapsed_s)
                self._resumed_s = self._awake_s
            for timeout, heard_s in self._heard_s.items():
                if self._awake_s - heard_s > self.limit_s and not timeout.expired():
                    timeout.reschedule(0)
