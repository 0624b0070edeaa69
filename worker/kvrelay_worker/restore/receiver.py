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

    def __init__(self, runtime: Runtime, job: Job, moving: Callable[[], Awaitable[None]] | None = None) -> None:
        """With `moving`, the state is a running stream's, and may bring new tokens. It is awaited after the last."""
        self._runtime, self._job, self._moving = runtime, job, moving
        self.fingerprint = job.work.fingerprint
        job.staging = Staging()
        n_tokens = len(job.tokens) if moving else job.n_prompt
        reusable_tokens = job.n_prompt if runtime.engine.exact else n_tokens
        held = MISS if job.work.cold else runtime.cache.whole_pages(job.chain, reusable_tokens)
        self.grant = wpb.Grant(lease=job.lease, held_pages=len(held.headers), sharing=runtime.links.offer)
        self._loader = Loader(runtime, job, n_tokens, job.staging)
        self.priming = asyncio.create_task(self._loader.feed_cached(runtime.cache.read(held.headers)))

    async def receive(self, first: wpb.TransferRequest, rest: AsyncIterator[wpb.TransferRequest], reply: Reply) -> None:
        """Restores the frames' sections, and acknowledges each. Raises a Fault if the state is not good."""
        runtime, job = self._runtime, self._job
        decoder = Decoder(job.lease, self.fingerprint, self._loader.admit)
        try:
            await asyncio.shield(self.priming)
            frame: wpb.TransferRequest | None = first
            stalled_s = 0.0
            while frame is not None:
                if self._moving:
                    await self._loader.extend(frame.section)
                is_shared = frame.HasField("shared")
                if section := await asyncio.to_thread(decoder.feed, frame) if is_shared else decoder.feed(frame):
                    await reply(wpb.TransferResponse(ack=wpb.SectionAck(stalled_s=stalled_s)))
                    stalled_s = await self._loader.feed(section, received=True)
                frame = await anext(rest, None)
            decoder.finish()
            if self._moving:
                await self._moving()
            await self._loader.finish(Ending.APPLY if decoder.op == wpb.OP_DECODE_APPLY else Ending.PUT)
        except BaseException as error:
            fault = error if isinstance(error, Fault) else Fault(Reason.LINK_FAILED, "the transfer broke off")
            # The sender tells the coordinator: only the sender's end can tell a short stream from its own death.
            runtime.thread.call(runtime.scheduler.health.poison, job, fault)
            raise
