"""Feeds sections to the engine thread's restore, from a peer or from the cache, a bounded few at a time."""

import asyncio
import logging
import time
from collections import deque

from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import Job, Recomputed, State
from kvrelay_worker.state.matching import MISS, Hit
from kvrelay_worker.state.sections import Section

log = logging.getLogger(__name__)

# The engine restores only between steps, so a fast link needs several pages to be waiting for it.
_WAITING_SECTIONS = 4


class Loader:
    """One restore into one slot."""

    def __init__(self, runtime: Runtime, job: Job, n_tokens: int) -> None:
        self._runtime, self._job = runtime, job
        self._waiting: deque[asyncio.Future[None]] = deque()
        runtime.thread.call(runtime.scheduler.begin_load, job, n_tokens)

    async def feed(self, section: Section, *, received: bool) -> float:
        """Returns how long it had to wait for the engine."""
        runtime, waiting, started_s = self._runtime, self._waiting, time.monotonic()
        waiting.append(runtime.thread.call(runtime.scheduler.restore, self._job, section, received=received))
        while waiting and waiting[0].done():
            waiting.popleft().result()
        if len(waiting) <= _WAITING_SECTIONS:
            return 0.0
        await waiting.popleft()
        return time.monotonic() - started_s

    async def feed_cached(self, hit: Hit) -> None:
        runtime = self._runtime
        sections = [runtime.cache.get(header.kind, header.key) for header in hit.headers]
        for header, section in zip(hit.headers, sections, strict=True):
            if section is None:
                raise Fault(Reason.CACHE_DAMAGED, f"{header} was evicted before it could be read")
            # These are in memory anyway. A failure among them shows at the next section, or at the end.
            runtime.thread.call(runtime.scheduler.restore, self._job, section, received=False)

    async def finish(self, *, received: bool, proceed: bool = True) -> None:
        runtime = self._runtime
        await runtime.thread.call(runtime.scheduler.finish_load, self._job, received=received, proceed=proceed)


async def start_prefill(runtime: Runtime, job: Job) -> None:
    """Starts the job from the best cached state, or else cold."""
    limit = job.n_prompt if runtime.engine.exact else len(job.tokens)
    hit = MISS if job.work.cold else runtime.cache.match(job.chain, limit, runtime.reuse)
    if not hit.n_tokens and hit.shared_tokens >= PAGE_TOKENS and not runtime.engine.exact:
        detail = f"{hit.shared_tokens} tokens are cached, but no checkpoint lies among them"
        job.deliver(Recomputed(Fault(Reason.NO_CHECKPOINT, detail)))
    for attempt in (hit, MISS):
        try:
            loader = Loader(runtime, job, attempt.n_tokens)
            await loader.feed_cached(attempt)
            await loader.finish(received=False)
            return
        except Fault as fault:
            if job.state is State.FREE:
                return  # whatever ended the job has told its call
            log.warning("request %s: starting cold: %s", job.work.request_id, fault)
            runtime.cache.evict(header.key for header in attempt.headers)
            job.deliver(Recomputed(Fault(Reason.CACHE_DAMAGED, str(fault))))
