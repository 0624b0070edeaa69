"""The Prefill call: evaluates a prompt, and sends its state on as each page becomes whole."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault
from kvrelay_common.pages import PAGE_TOKENS, page_start
from kvrelay_worker.observe.metrics import Metrics
from kvrelay_worker.restore.resume import start_prefill
from kvrelay_worker.rpc.call import Call
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import Advanced, Event, Recomputed
from kvrelay_worker.state.matching import MISS
from kvrelay_worker.state.sections import CHECKPOINT, PAGE, Section
from kvrelay_worker.transfer.frames import Encoder
from kvrelay_worker.transfer.sender import WINDOW_SECTIONS, Outgoing, Sender, add_to_manifest


class PrefillCall(Call):
    """Sends a prompt's state to another worker's lease, or back to the caller for a file."""

    def __init__(self, runtime: Runtime, metrics: Metrics, request: wpb.PrefillRequest, encoder: Encoder) -> None:
        super().__init__(runtime, metrics, request.work)
        self._request, self._encoder = request, encoder
        self._advances: asyncio.Queue[Advanced] = asyncio.Queue()
        self._manifest = wpb.StateSummary(fingerprint=request.work.fingerprint)
        # By their ends: the prompt's pages, if all its state was cached. Held here, they are safe from eviction.
        self._cached_pages: dict[int, Section] = {}

    def _deliver(self, event: Event) -> None:
        if isinstance(event, Advanced):
            self._advances.put_nowait(event)
        super()._deliver(event)

    async def run(self, write: Callable[[wpb.PrefillResponse], Awaitable[None]]) -> None:
        """Fills the slot, which has been granted, and reports until the state is sent or a fault ends the call."""
        turn = asyncio.Lock()

        async def reply(response: wpb.PrefillResponse) -> None:
            async with turn:
                await write(response)

        try:
            self._spawn(self._start())
            self._spawn(self._send() if self._request.decode_address else self._send_back(reply))
            while not isinstance(event := await self._events.get(), wpb.Manifest | Fault):
                if isinstance(event, Advanced):
                    await reply(wpb.PrefillResponse(progress=event.progress))
                elif isinstance(event, Recomputed):
                    await reply(wpb.PrefillResponse(fallback=event.fault.to_proto()))
                elif isinstance(event, wpb.Sent):
                    await reply(wpb.PrefillResponse(sent=event))
            await reply(
                wpb.PrefillResponse(fault=event.to_proto())
                if isinstance(event, Fault)
                else wpb.PrefillResponse(manifest=event)
            )
            await self._free_slot()
        finally:
            await self._close("prefill")

    async def _start(self) -> None:
        """Starts the prefill, unless all its state is in RAM. That goes straight to the receiver, which checks it."""
        runtime, job = self._runtime, self.job
        hit = runtime.cache.match(job.chain, job.n_prompt, runtime.reuse) if self._request.decode_address else MISS
        found = [section for header in hit.headers if (section := runtime.cache.get(header.kind, header.key))]
        # A page that runs on past the prompt has to be cut, which takes the engine.
        is_whole = len(found) == len(hit.headers) and all(header.n_tokens <= job.n_prompt for header in hit.headers)
        if job.work.cold or hit.n_tokens < job.n_prompt or not is_whole:
            await start_prefill(runtime, job)
            return
        self._cached_pages = {section.header.n_tokens: section for section in found if section.header.kind == PAGE}
        trailing = [section for section in found if section.header.kind != PAGE]
        await runtime.thread.call(runtime.scheduler.restorer.skip_load, job, trailing)

    async def _send(self) -> None:
        links, address = self._runtime.links, self._request.decode_address
        segments = links.segments_for(self._request.grant, address)
        async with links.use(address) as link:
            await Sender(link, self._encoder, links.compression, self._sent, segments).send(self._outgoing())
        self._deliver(wpb.Manifest(state=self._manifest))

    def _sent(self, sent: wpb.Sent) -> None:
        self._account.sent(sent)
        self._deliver(sent)

    async def _send_back(self, reply: Callable[[wpb.PrefillResponse], Awaitable[None]]) -> None:
        compress = self._runtime.links.compression != "off"
        async for section, *_ in self._outgoing():
            for frame in self._encoder.frames(section, wpb.OP_STATE_PUT, compress=compress):
                await reply(wpb.PrefillResponse(frame=frame))
        self._deliver(wpb.Manifest(state=self._manifest))

    async def _outgoing(self) -> AsyncIterator[Outgoing]:
        last_page, op = page_start(self.job.n_prompt), wpb.OP_STATE_PUT
        async for section in self._sections():
            if section.header.kind == PAGE and section.header.n_tokens > last_page:
                op = wpb.OP_DECODE_APPLY
            add_to_manifest(self._manifest, section.header)
            yield Outgoing(section, op)

    async def _sections(self) -> AsyncIterator[Section]:
        """Each page that the peer lacks, as soon as it is whole, and the checkpoints among them; at last the logits."""
        runtime, job = self._runtime, self.job
        held_tokens = sent_tokens = min(self._request.grant.held_pages * PAGE_TOKENS, page_start(job.n_prompt))
        resumed = False
        while sent_tokens < job.n_prompt:
            advanced = await self._advances.get()
            ends = list(range(sent_tokens + PAGE_TOKENS, min(advanced.n_tokens + 1, job.n_prompt), PAGE_TOKENS))
            if advanced.n_tokens == job.n_prompt:
                ends.append(job.n_prompt)
            fetching: deque[Awaitable[Section]] = deque()
            for end in ends:
                fetching.append(self._page(end))
                if len(fetching) > WINDOW_SECTIONS:
                    yield await fetching.popleft()
                sent_tokens = end
            while fetching:
                yield await fetching.popleft()
            if not resumed:  # the first advance is what came from a cache, and the prefill passes none of its stops
                resumed = True
                for stop in self._checkpoint_stops():
                    earlier = runtime.cache.get(CHECKPOINT, job.chain.key(stop))
                    if earlier and held_tokens < stop < advanced.n_tokens:
                        yield earlier
            for section in advanced.sections:
                # A resumed prefill brings up the state it started from, whose logits are not the trailing ones.
                end = section.header.n_tokens
                is_wanted = section.header.kind == CHECKPOINT and end > held_tokens and end in self._checkpoint_stops()
                if is_wanted or end == job.n_prompt:
                    yield section

    def _checkpoint_stops(self) -> list[int]:
        """Where the checkpoints lie that are to be sent. A file gets them all, since it has no peer to pull from."""
        archive = self._runtime.scheduler.archive
        return archive.travelling_stops(self.job) if self._request.decode_address else archive.stops(self.job)

    def _page(self, end: int) -> Awaitable[Section]:
        runtime, job = self._runtime, self.job
        if not (section := self._cached_pages.get(end) or runtime.cache.get(PAGE, job.chain.key(end))):
            return runtime.thread.call(runtime.scheduler.export_page, job, end)
        found: asyncio.Future[Section] = asyncio.get_running_loop().create_future()
        found.set_result(section)
        return found
