"""The sending end of a move: a running stream's state goes to another worker's lease, as a handoff's does."""

import asyncio
from collections.abc import AsyncIterator, Callable

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import PAGE_TOKENS, page_start
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import Job, Paused
from kvrelay_worker.state.sections import PAGE, Section
from kvrelay_worker.transfer.frames import Encoder
from kvrelay_worker.transfer.sender import Outgoing, Sender, add_to_manifest


def check_movable(runtime: Runtime, opening: wpb.DecodeOpen) -> None:
    """Raises a Fault for a stream that would not go on elsewhere as it does here."""
    if runtime.engine.exact and runtime.engine.weights.window_tokens:
        raise Fault(Reason.UNMOVABLE, "with --exact, a restored sliding window would round differently")
    if opening.sampling.mirostat:
        raise Fault(Reason.UNMOVABLE, "Mirostat's state does not follow from the tokens")


class Move:
    """One try at handing a stream over. However it ends, the caller must end the job or let it stay."""

    def __init__(
        self, runtime: Runtime, job: Job, order: wpb.Move, encoder: Encoder, report: Callable[[wpb.Sent], None]
    ) -> None:
        self._runtime, self._job, self._order, self._encoder, self._report = runtime, job, order, encoder, report
        self._manifest = wpb.StateSummary(fingerprint=job.work.fingerprint)
        self._n_acknowledged = 0
        self._acknowledged = asyncio.Event()
        self._paused: asyncio.Queue[Paused] = asyncio.Queue()

    def on_paused(self, paused: Paused) -> None:
        self._paused.put_nowait(paused)

    async def run(self) -> wpb.Manifest:
        """Returns once the receiver has restored the state, with the stream paused. Raises a Fault."""
        links, address = self._runtime.links, self._order.address
        segments = links.segments_for(self._order.grant, address)
        async with links.use(address) as link:
            await Sender(link, self._encoder, links.compression, self._on_sent, segments).send(self._outgoing())
        return wpb.Manifest(state=self._manifest)

    def _on_sent(self, sent: wpb.Sent) -> None:
        self._n_acknowledged += 1
        self._acknowledged.set()
        self._report(sent)

    def _listed(self, section: Section, op: wpb.Op.ValueType) -> Outgoing:
        add_to_manifest(self._manifest, section.header)
        return Outgoing(section, op, with_tokens=section.header.kind == PAGE)

    async def _outgoing(self) -> AsyncIterator[Outgoing]:
        """The stream pauses only when the receiver has all its whole pages, so that little is left to send."""
        job, call, departures = self._job, self._runtime.thread.call, self._runtime.scheduler.departures
        sent_tokens = min(self._order.grant.held_pages * PAGE_TOKENS, page_start(len(job.tokens)))
        while True:
            self._acknowledged.clear()
            if page := await call(departures.whole_page, job, sent_tokens):
                yield self._listed(page, wpb.OP_STATE_PUT)
                sent_tokens += PAGE_TOKENS
            elif self._n_acknowledged < len(self._manifest.digests):
                await self._acknowledged.wait()
            else:
                break
        await call(departures.pause, job, sent_tokens)
        rest = (await self._paused.get()).rest
        if isinstance(rest, Fault):
            raise rest
        for section in rest:
            yield self._listed(section, wpb.OP_DECODE_APPLY)
