"""Starts a job's prefill from the best state to be had: a peer's, its own cache's, or none.

The images beyond that state are encoded meanwhile.
"""

import logging

from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_worker.restore.loader import Loader
from kvrelay_worker.restore.pull import pull
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import Ending, Job, Recomputed, State
from kvrelay_worker.state.matching import MISS

log = logging.getLogger(__name__)


def _note(job: Job, reason: Reason, detail: str) -> None:
    log.warning("request %s: %s: %s", job.work.request_id, reason, detail)
    job.deliver(Recomputed(Fault(reason, detail)))


async def start_prefill(runtime: Runtime, job: Job) -> None:
    """Restores what can be had of the job's tokens. The engine thread then evaluates the rest."""
    await _restore_best(runtime, job)
    if job.state is State.PREFILLING and job.chain.cuts.next_tile(job.n_tokens):
        if runtime.vision is None:
            raise Fault(Reason.ENGINE_FAILED, "the prompt has an image, and this worker has no projector")
        async for start, patch in runtime.vision.encode(job.chain, job.work.images, job.n_tokens):
            await runtime.thread.call(runtime.scheduler.stepper.add_patch, job, start, patch)


async def _restore_best(runtime: Runtime, job: Job) -> None:
    cache, exact = runtime.cache, runtime.engine.exact
    limit = job.n_prompt if exact else len(job.tokens)
    hit = MISS if job.work.cold else cache.match(job.chain, limit, runtime.reuse)
    if job.work.source_address and not job.work.cold and hit.n_tokens < limit:
        try:
            if await pull(runtime, job, limit, hit.n_tokens):
                return
        except Fault as fault:
            if job.state is State.FREE:
                return  # whatever ended the job has told its call
            _note(job, Reason.PULL_FAILED, f"from {job.work.source_address}: {fault}")
        hit = cache.match(job.chain, limit, runtime.reuse)

    if job.chain.cuts.floor(hit.shared_tokens) - hit.n_tokens >= PAGE_TOKENS:
        job.branch_tokens = hit.shared_tokens  # the next prompt that parts here will find a checkpoint
        if not hit.n_tokens:
            _note(
                job, Reason.NO_CHECKPOINT, f"{hit.shared_tokens} tokens are cached, but no usable checkpoint among them"
            )
    for attempt in (hit, MISS):
        try:
            loader = Loader(runtime, job, attempt.n_tokens)
            await loader.feed_cached(cache.read(attempt.headers))
            await loader.finish(Ending.RESUME)
            return
        except Fault as fault:
            if job.state is State.FREE:
                return
            if fault.reason is not Reason.CACHE_DAMAGED:  # no one section is known to be at fault
                cache.evict(header.key for header in attempt.headers)
            _note(job, Reason.CACHE_DAMAGED, fault.detail)
