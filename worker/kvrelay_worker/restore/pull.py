"""STATE_GET, from both ends: a worker takes cached state from a peer when that is faster than computing it."""

import asyncio
import time
from collections.abc import AsyncIterator

import grpc

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import PAGE_TOKENS, Chain, page_count
from kvrelay_worker.restore.loader import Loader
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import Ending, Job
from kvrelay_worker.state.cache import Staging
from kvrelay_worker.state.sections import digest_of
from kvrelay_worker.transfer.frames import Decoder, Encoder, wire_size
from kvrelay_worker.transfer.links import LinkMeter

# Serving needs no engine, so a peer that is silent this long is not merely busy.
_SILENCE_S = 3.0
# Where the two are this close, a pull wins, since it leaves the engine to other work.
_NEGLIGIBLE_S = 0.02


async def offer(
    runtime: Runtime, request: wpb.StateGetRequest, encoder: Encoder
) -> AsyncIterator[wpb.StateGetResponse]:
    """Offers the best cached state for a peer's prompt, and then its frames. Raises a Fault if it is damaged."""
    work = request.work
    if work.fingerprint != runtime.engine.fingerprint_digest or not work.prompt:
        return
    chain = Chain(work.fingerprint, work.cache_salt, work.prompt)
    hit = runtime.cache.match(chain, len(work.prompt), runtime.reuse)
    if hit.n_tokens <= request.held_tokens:
        return
    n_pages = page_count(hit.n_tokens)
    headers = hit.headers[min(request.held_pages, n_pages - 1) :]
    sections = runtime.cache.read(headers)
    summary = wpb.StateSummary(
        fingerprint=work.fingerprint,
        n_tokens=hit.n_tokens,
        next_pos=chain.cuts.position(hit.n_tokens),
        last_page_key=hit.headers[n_pages - 1].key,
        digests=[header.digest for header in headers],
        state_bytes=sum(header.length for header in headers),
    )
    yield wpb.StateGetResponse(offer=wpb.Manifest(state=summary))
    async for section in sections:
        # Checked here too, since only the holder can get rid of a damaged section.
        if await asyncio.to_thread(digest_of, section.data) != section.header.digest:
            runtime.cache.evict([section.header.key])
            raise Fault(Reason.CACHE_DAMAGED, f"{section.header} does not match its digest")
        for frame in encoder.frames(section, wpb.OP_STATE_PUT, compress=request.compress):
            if section.header.n_tokens > hit.n_tokens:
                frame.section.tokens = section.header.tail
            yield wpb.StateGetResponse(frame=frame)


async def _next(responses: AsyncIterator[wpb.StateGetResponse]) -> wpb.StateGetResponse | None:
    try:
        async with asyncio.timeout(_SILENCE_S):
            response = await anext(responses, None)
    except TimeoutError:
        raise Fault(Reason.LINK_FAILED, f"the peer was silent for {_SILENCE_S:g} s") from None
    except grpc.aio.AioRpcError as error:
        raise Fault(Reason.LINK_FAILED, f"{error.code().name}: {error.details()}") from None
    if response and response.HasField("fault"):
        raise Fault.from_proto(response.fault)
    return response


async def pull(runtime: Runtime, job: Job, limit: int, held_tokens: int) -> bool:
    """Restores up to `limit` tokens and starts the job. Returns False if the peer has nothing worth the transfer."""
    async with runtime.links.use(job.work.source_address) as link:
        request = wpb.StateGetRequest(
            work=job.work,
            held_pages=runtime.cache.whole_pages(job.chain, limit).n_tokens // PAGE_TOKENS,
            held_tokens=held_tokens,
            lease=job.lease,
            compress=link.meter.should_compress(runtime.links.compression),
        )
        del request.work.images[:]
        request.work.prompt.extend(job.tokens[job.n_prompt : limit])
        call = WorkerServiceStub(link.channel).StateGet(request)
        try:
            responses = aiter(call)
            if not (first := await _next(responses)) or not held_tokens < first.offer.state.n_tokens <= limit:
                return False
            manifest = first.offer.state
            computing_s = runtime.scheduler.meter.snapshot().prefill_s(held_tokens, manifest.n_tokens)
            if link.meter.seconds_for(manifest.state_bytes) > computing_s + _NEGLIGIBLE_S:
                return False
            await _restore(runtime, job, request, manifest, responses, link.meter)
            return True
        except Fault as fault:
            link.broken = fault.reason is Reason.LINK_FAILED
            raise
        finally:
            call.cancel()


async def _restore(
    runtime: Runtime,
    job: Job,
    request: wpb.StateGetRequest,
    manifest: wpb.StateSummary,
    responses: AsyncIterator[wpb.StateGetResponse],
    meter: LinkMeter,
) -> None:
    own_pages = runtime.cache.whole_pages(job.chain, manifest.n_tokens).headers[: request.held_pages]
    staging = Staging()
    try:
        loader = Loader(runtime, job, manifest.n_tokens, staging)
        await loader.feed_cached(runtime.cache.read(own_pages))
        decoder = Decoder(job.lease, runtime.engine.fingerprint_digest, loader.admit)
        started_s, stalled_s, wire_bytes = time.monotonic(), 0.0, 0
        while response := await _next(responses):
            wire_bytes += wire_size(response.frame)
            if section := decoder.feed(response.frame):
                stalled_s += await loader.feed(section, received=True)
        decoder.finish()
        if not stalled_s:
            meter.record(manifest.state_bytes, wire_bytes, time.monotonic() - started_s, compressed=request.compress)
        job.deliver(wpb.Sent(state_bytes=manifest.state_bytes, wire_bytes=wire_bytes))
        await loader.finish(Ending.RESUME, manifest)
    finally:
        runtime.cache.settle(staging, publish=False)  # unless the restore has published it
