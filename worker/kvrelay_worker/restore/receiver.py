"""The receiving end of a transfer. It either completes the lease's restore or poisons its slot."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_worker.restore.loader import Loader
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import Ending, Job
from kvrelay_worker.state.cache import Staging
from kvrelay_worker.state.matching import MISS
from kvrelay_worker.transfer.frames import Decoder

Reply = Callable[[wpb.TransferResponse], Awaitable[None]]


class Inbox:
    """A lease that expects a transfer. Meanwhile it loads the pages that the sender may leave out."""

    def __init__(self, runtime: Runtime, job: Job) -> None:
        self._runtime, self._job, self.fingerprint = runtime, job, job.work.fingerprint
        job.staging = Staging()
        held = MISS if job.work.cold else runtime.cache.whole_pages(job.chain, job.n_prompt)
        self.held_pages = len(held.headers)
        self._loader = Loader(runtime, job, job.n_prompt, job.staging)
        self.priming = asyncio.create_task(self._loader.feed_cached(runtime.cache.read(held.headers)))

    async def receive(self, first: wpb.TransferRequest, rest: AsyncIterator[wpb.TransferRequest], reply: Reply) -> None:
        runtime, job = self._runtime, self._job
        decoder = Decoder(job.lease, self.fingerprint, self._loader.admit)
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
            await self._loader.finish(Ending.APPLY if decoder.op == wpb.OP_DECODE_APPLY else Ending.PUT)
        except BaseException as error:
            fault = error if isinstance(error, Fault) else Fault(Reason.LINK_FAILED, "the transfer broke off")
            # The sender tells the coordinator: only the sender's end can tell a short stream from its own death.
            runtime.thread.call(runtime.scheduler.poison, job, fault)
            raise
