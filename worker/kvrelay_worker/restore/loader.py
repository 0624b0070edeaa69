"""Feeds sections to the engine thread's restore, from a peer or from the cache, a bounded few at a time."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator

import numpy as np

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import page_start
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import Ending, Job
from kvrelay_worker.scheduler.restore import check_length, inspect
from kvrelay_worker.state.cache import Staging
from kvrelay_worker.state.sections import SMALL_SECTION_BYTES, Header, Section

# The engine restores only between steps, so a fast source needs several pages to be waiting for it.
_WAITING_SECTIONS = 4


class Loader:
    """One restore, of the job's first `n_tokens`, into its slot."""

    def __init__(self, runtime: Runtime, job: Job, n_tokens: int, staging: Staging | None = None) -> None:
        """Sections from a peer need a `staging`."""
        self._runtime, self._job, self._n_tokens = runtime, job, n_tokens
        self._waiting: deque[asyncio.Future[None]] = deque()
        runtime.thread.call(runtime.scheduler.restorer.begin_load, job, n_tokens, staging)

    def admit(self, wire: wpb.SectionHeader) -> Header:
        """Checks a peer's claim of a section before any memory is set aside for it."""
        start = page_start(wire.n_tokens)
        fits = len(wire.tokens) == 4 * (wire.n_tokens - start) if wire.tokens else wire.n_tokens <= self._n_tokens
        if not (0 <= start < self._n_tokens and fits):
            raise Fault(Reason.BAD_FRAME, f"a section ends at token {wire.n_tokens} of {self._n_tokens}")
        header = Header.from_proto(wire, self._job.chain)
        check_length(self._job, header)
        return header

    async def extend(self, wire: wpb.SectionHeader) -> None:
        """For a moving stream: takes the tokens by which this page runs on past those that the job knows."""
        start, known_tokens = page_start(wire.n_tokens), self._n_tokens
        if start <= known_tokens < wire.n_tokens and len(wire.tokens) == 4 * (wire.n_tokens - start):
            tokens = np.frombuffer(wire.tokens, "<i4")[known_tokens - start :].tolist()
            await self._runtime.thread.call(self._runtime.scheduler.restorer.extend_load, self._job, tokens)
            self._n_tokens = wire.n_tokens

    async def feed(self, section: Section, *, received: bool) -> float:
        """Queues a section, and returns how long it had to wait for the engine. A failure may show at a later call."""
        runtime, job, waiting = self._runtime, self._job, self._waiting
        resident = runtime.cache.get(section.header.kind, section.header.key) is section
        if len(section.data) <= SMALL_SECTION_BYTES:
            inspected = inspect(job.packer, section)
        else:
            inspected = await asyncio.to_thread(inspect, job.packer, section)
        started_s = time.monotonic()
        restored = runtime.thread.call(runtime.scheduler.restorer.restore, job, inspected, received=received)
        if not resident:  # what the cache holds anyway takes no more memory by waiting
            waiting.append(restored)
        while waiting and waiting[0].done():
            waiting.popleft().result()
        if len(waiting) <= _WAITING_SECTIONS:
            return 0.0
        await waiting.popleft()
        return time.monotonic() - started_s

    async def feed_cached(self, sections: AsyncIterator[Section]) -> None:
        """Queues sections from this worker's own cache."""
        async for section in sections:
            await self.feed(section, received=False)

    async def finish(self, ending: Ending, manifest: wpb.StateSummary | None = None) -> None:
        """Waits for the restore, and raises its Fault if it had one."""
        await self._runtime.thread.call(self._runtime.scheduler.restorer.finish_load, self._job, ending, manifest)
