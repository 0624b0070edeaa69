"""The receiving end of a transfer. It either completes the lease's restore or poisons its slot."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_worker.loader import Loader
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import Job
from kvrelay_worker.scheduler.restore import check_length
from kvrelay_worker.state.cache import Staging
from kvrelay_worker.state.matching import MISS
from kvrelay_worker.state.sections import Header
from kvrelay_worker.transfer.frames import Decoder

Reply = Callable[[wpb.TransferResponse], Awaitable[None]]


class Inbox:
    """A lease that expects a transfer. Meanwhile it loads the pages that the sender may leave out."""

    def __init__(self, runtime: Runtime, job: Job) -> None:
        self._runtime, self._job = runtime, job
        job.staging = Staging()
        self._held = MISS if job.work.cold else runtime.cache.whole_pages(job.chain, job.n_prompt)
        self.held_pages = self._held.n_tokens // PAGE_TOKENS
        self._loader = Loader(runtime, job, job.n_prompt)
        self.priming = asyncio.create_task(self._loader.feed_cached(self._held))

    def _admit(self, wire: wpb.SectionHeader) -> Header:
        if not 0 < wire.n_tokens <= self._job.n_prompt:
            raise Fault(Reason.BAD_FRAME, f"a section ends at token {wire.n_tokens} of {self._job.n_prompt}")
        header = Header.from_proto(wire, self._job.chain)
        check_length(self._runtime.engine, header)
        return header

    async def receive(self, first: wpb.TransferRequest, rest: AsyncIterator[wpb.TransferRequest], reply: Reply) -> None:
        runtime, job = self._runtime, self._job
        decoder = Decoder(job.lease, runtime.engine.fingerprint_digest, self._admit)
        try:
            await asyncio.shield(self.priming)
            frame: wpb.TransferRequest | None = first
            stalled_s = 0.0
            while frame is not None:
                if section := decoder.feed(frame):
                    ack = wpb.TransferResponse(ack=wpb.SectionAck(stalled_s=stalled_s))
                    stalled_s = await self._loader.feed(section, received=True)
                    await reply(ack)
                frame = await anext(rest, None)
            decoder.finish()
            await self._loader.finish(received=True, proceed=decoder.op == wpb.OP_DECODE_APPLY)
        except BaseException as error:
            fault = error if isinstance(error, Fault) else Fault(Reason.LINK_FAILED, "the transfer broke off")
            # The sender tells the coordinator: only the sender's end can tell a short stream from its own death.
            runtime.thread.call(runtime.scheduler.poison, job, fault)
            if len(job.sources) < self.held_pages and job.fault:
                runtime.cache.evict(header.key for header in self._held.headers[len(job.sources) :])
            raise
