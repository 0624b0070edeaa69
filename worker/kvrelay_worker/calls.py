"""The two calls that hold a slot, Decode and Prefill. However a call ends, its slot is freed."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import PAGE_TOKENS, Chain, page_start
from kvrelay_common.process import cancel
from kvrelay_worker.engine.sampler import Sampler
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.loader import start_prefill
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import Advanced, Answer, Event, Job, Recomputed, Sampled
from kvrelay_worker.state.sections import PAGE, Section
from kvrelay_worker.transfer.frames import Encoder
from kvrelay_worker.transfer.links import Compression, Links
from kvrelay_worker.transfer.receiver import Inbox
from kvrelay_worker.transfer.sender import WINDOW_SECTIONS, Outgoing, Sender

_MAX_TOKENS_PER_MESSAGE = 256


def add_token(tokens: "wpb.Tokens | wpb.SpellResponse", vocabulary: Vocabulary, sampled: Sampled) -> None:
    token = sampled.token
    added = tokens.tokens.add(
        id=token, piece=vocabulary.piece(token), control=token in vocabulary.control, end=token in vocabulary.ends
    )
    if sampled.logprobs:
        chosen, *top = (
            pb.Logprob(token=id_, piece=vocabulary.piece(id_), logprob=value, control=id_ in vocabulary.control)
            for id_, value in sampled.logprobs
        )
        added.logprobs.CopyFrom(pb.TokenLogprobs(chosen=chosen, top=top))


class _Call:
    def __init__(self, runtime: Runtime, work: wpb.Work, accepted: Sequence[int] = ()) -> None:
        """Raises a Fault or an InvalidRequestError for work that this worker must not start."""
        if work.fingerprint != runtime.engine.fingerprint_digest:
            raise Fault(Reason.FINGERPRINT_MISMATCH, "the worker now has another model or other settings")
        if not work.prompt:
            raise InvalidRequestError("the prompt is empty", field="prompt")
        tokens = [*work.prompt, *accepted]
        runtime.engine.vocabulary.check(tokens, "prompt")
        self._runtime = runtime
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._tasks: list[asyncio.Task[None]] = []
        chain = Chain(work.fingerprint, work.cache_salt, tokens)
        self.job = Job(work, tokens, chain, len(work.prompt), self._deliver)

    def _deliver(self, event: Event) -> None:
        self._events.put_nowait(event)

    def _spawn(self, work: Awaitable[None]) -> None:
        async def report_failure() -> None:
            try:
                await work
            except Fault as fault:
                self._deliver(fault)
            except Exception as error:
                self._deliver(Fault(Reason.ENGINE_FAILED, repr(error)))
                raise

        self._tasks.append(asyncio.create_task(report_failure()))

    def _free_slot(self) -> Awaitable[None]:
        """Awaited before a stream ends in order, so that its end tells the coordinator that the slot is free."""
        return self._runtime.thread.call(self._runtime.scheduler.end, self.job)

    async def _close(self) -> None:
        self._free_slot()
        await cancel(*self._tasks)


class DecodeCall(_Call):
    def __init__(self, runtime: Runtime, opening: wpb.DecodeOpen, inboxes: dict[bytes, Inbox]) -> None:
        super().__init__(runtime, opening.work, opening.accepted)
        self._opening, self._inboxes = opening, inboxes

    async def prepare(self) -> None:
        opening, runtime, matcher = self._opening, self._runtime, None
        if opening.max_tokens <= len(opening.accepted):
            raise InvalidRequestError("the answer already has max_tokens", field="max_tokens")
        if opening.grammar:
            matcher = await asyncio.to_thread(runtime.prompter.grammars.matcher, opening.grammar, opening.accepted)
        vocabulary, prompt = runtime.engine.vocabulary, opening.work.prompt
        sampler = Sampler(vocabulary, opening.sampling, opening.choice, prompt, opening.accepted, matcher)
        self.job.answer = Answer(
            sampler, opening.max_tokens, opening.logprobs if opening.HasField("logprobs") else None
        )

    async def run(
        self, commands: AsyncIterator[wpb.DecodeRequest], reply: Callable[[wpb.DecodeResponse], Awaitable[None]]
    ) -> None:
        """Starts with the slot granted. After the answer it stays open for a Commit, until the coordinator closes."""
        runtime, job = self._runtime, self.job
        grant = wpb.Grant(lease=job.lease)
        try:
            if self._opening.local:
                self._spawn(start_prefill(runtime, job))
            else:
                inbox = self._inboxes[job.lease] = Inbox(runtime, job)
                self._tasks.append(inbox.priming)
                grant.held_pages = inbox.held_pages
            self._spawn(self._obey(commands))
            await reply(wpb.DecodeResponse(grant=grant))
            async for response in self._responses():
                await reply(response)
            await self._free_slot()
        finally:
            self._inboxes.pop(job.lease, None)
            if job.staging:
                runtime.cache.settle(job.staging, publish=False)
            await self._close()

    async def _obey(self, commands: AsyncIterator[wpb.DecodeRequest]) -> None:
        async for command in commands:
            if command.HasField("commit") and self.job.staging:
                self._runtime.cache.settle(self.job.staging, publish=True)
            elif command.HasField("prefill_here") and (inbox := self._inboxes.pop(self.job.lease, None)):
                await cancel(inbox.priming)
                self.job.staging = None
                self._spawn(start_prefill(self._runtime, self.job))
            elif command.HasField("prefill_here"):
                raise Fault(Reason.STALE_LEASE, "the slot is already being filled")
        self._events.put_nowait(None)

    async def _responses(self) -> AsyncIterator[wpb.DecodeResponse]:
        """Tokens that piled up behind a slow link share a message."""
        vocabulary, batch = self._runtime.engine.vocabulary, wpb.DecodeResponse()
        while event := await self._events.get():
            if isinstance(event, Sampled):
                add_token(batch.tokens, vocabulary, event)
                if not self._events.empty() and len(batch.tokens.tokens) < _MAX_TOKENS_PER_MESSAGE:
                    continue
            if batch.tokens.tokens:
                yield batch
                batch = wpb.DecodeResponse()
            if isinstance(event, Advanced):
                yield wpb.DecodeResponse(progress=event.progress)
            elif isinstance(event, wpb.Receipt):
                yield wpb.DecodeResponse(receipt=event)
            elif isinstance(event, Recomputed):
                yield wpb.DecodeResponse(fallback=event.fault.to_proto())
            elif isinstance(event, Fault):
                yield wpb.DecodeResponse(fault=event.to_proto())


class PrefillCall(_Call):
    def __init__(
        self, runtime: Runtime, request: wpb.PrefillRequest, links: Links, mode: Compression, encoder: Encoder
    ) -> None:
        super().__init__(runtime, request.work)
        self._request, self._links, self._mode, self._encoder = request, links, mode, encoder
        self._advances: asyncio.Queue[Advanced] = asyncio.Queue()
        self._manifest = wpb.StateSummary(fingerprint=request.work.fingerprint)

    def _deliver(self, event: Event) -> None:
        if isinstance(event, Advanced):
            self._advances.put_nowait(event)
        super()._deliver(event)

    async def run(self, reply: Callable[[wpb.PrefillResponse], Awaitable[None]]) -> None:
        """Starts with the slot granted."""
        try:
            self._spawn(start_prefill(self._runtime, self.job))
            self._spawn(self._send())
            while not isinstance(event := await self._events.get(), wpb.Manifest):
                if isinstance(event, Fault):
                    raise event
                if isinstance(event, Advanced):
                    await reply(wpb.PrefillResponse(progress=event.progress))
                elif isinstance(event, Recomputed):
                    await reply(wpb.PrefillResponse(fallback=event.fault.to_proto()))
                elif isinstance(event, wpb.Sent):
                    await reply(wpb.PrefillResponse(sent=event))
            await reply(wpb.PrefillResponse(manifest=event))
            await self._free_slot()
        finally:
            await self._close()

    async def _send(self) -> None:
        async with self._links.use(self._request.decode_address) as link:
            await Sender(link, self._encoder, self._mode, self._deliver).send(self._outgoing())
        self._deliver(wpb.Manifest(state=self._manifest))

    async def _outgoing(self) -> AsyncIterator[Outgoing]:
        manifest, last_page = self._manifest, page_start(self.job.n_prompt)
        op = wpb.OP_STATE_PUT
        async for section in self._sections():
            header = section.header
            if header.kind == PAGE:
                manifest.n_tokens, manifest.last_page_key = header.n_tokens, header.key
                op = wpb.OP_DECODE_APPLY if header.n_tokens > last_page else op
            manifest.digests.append(header.digest)
            manifest.state_bytes += header.length
            yield Outgoing(section, op)
        manifest.next_pos = self.job.next_pos

    async def _sections(self) -> AsyncIterator[Section]:
        """Each page that the peer lacks, as soon as it is whole; then the checkpoint and logits taken there."""
        n_prompt = self.job.n_prompt
        sent_tokens = min(self._request.grant.held_pages * PAGE_TOKENS, page_start(n_prompt))
        while sent_tokens < n_prompt:
            advanced = await self._advances.get()
            ends = list(range(sent_tokens + PAGE_TOKENS, min(advanced.n_tokens + 1, n_prompt), PAGE_TOKENS))
            if advanced.n_tokens == n_prompt:
                ends.append(n_prompt)
            fetching: deque[Awaitable[Section]] = deque()
            for end in ends:
                fetching.append(self._page(end))
                if len(fetching) > WINDOW_SECTIONS:
                    yield await fetching.popleft()
                sent_tokens = end
            while fetching:
                yield await fetching.popleft()
            for section in advanced.sections:
                yield section

    def _page(self, end: int) -> Awaitable[Section]:
        runtime, job = self._runtime, self.job
        if not (section := runtime.cache.get(PAGE, job.chain.key(end))):
            return runtime.thread.call(runtime.scheduler.export_page, job, end)
        found: asyncio.Future[Section] = asyncio.get_running_loop().create_future()
        found.set_result(section)
        return found
