"""Feeds sections to the engine thread's restore, from a peer or from the cache, a bounded few at a time."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import page_start
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import Ending, Job
from kvrelay_worker.scheduler.restore import check_length
from kvrelay_worker.state.cache import Staging
from kvrelay_worker.state.sections import Header, Section

# The engine restores only between steps, so a fast source needs several pages to be waiting for it.
_WAITING_SECTIONS = 4


class Loader:
    """One restore, of the job's first `n_tokens`, into its slot."""

    def __init__(self, runtime: Runtime, job: Job, n_tokens: int, staging: Staging | None = None) -> None:
        """Sections from a peer need a `staging`."""
        self._runtime, self._job, self._n_tokens = runtime, job, n_tokens
        self._waiting: deque[asyncio.Future[None]] = deque()
        runtime.thread.call(runtime.scheduler.begin_load, job, n_tokens, staging)

    def admit(self, wire: wpb.SectionHeader) -> Header:
        """Checks a peer's claim of a section before any memory is set aside for it."""
        start = page_start(wire.n_tokens)
        fits = len(wire.tokens) == 4 * (wire.n_tokens - start) if wire.tokens else wire.n_tokens <= self._n_tokens
        if not (0 <= start < self._n_tokens and fits):
            raise Fault(Reason.BAD_FRAME, f"a section ends at token {wire.n_tokens} of {self._n_tokens}")
        header = Header.from_proto(wire, self._job.chain)
        check_length(self._job, header)
        return header

    async def feed(self, section: Section, *, received: bool) -> float:
        """Returns how long it had to wait for the engine. A failure may show only at a later call."""
        runtime, waiting, started_s = self._runtime, self._waiting, time.monotonic()
        resident = runtime.cache.get(section.header.kind, section.header.key) is section
        restored = runtime.thread.call(runtime.scheduler.restore, self._job, section, received=received)
        if not resident:  # what the cache holds anyway takes no more memory by waiting
            waiting.append(restored)
        while waiting and waiting[0].done():
            waiting.popleft().result()
        if len(waiting) <= _WAITING_SECTIONS:
            return 0.0
        await waiting.popleft()
        return time.monotonic() - started_s

    async def feed_cached(self, sections: AsyncIterator[Section]) -> None:
        async for section in sections:
            await self.feed(section, received=False)

    async def finish(self, ending: Ending, manifest: wpb.StateSummary | None = None) -> None:
        await self._runtime.thread.call(self._runtime.scheduler.finish_load, self._job, ending, manifest)
