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
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.images.vision import image_ends
from kvrelay_worker.observe.account import Account
from kvrelay_worker.observe.metrics import Metrics
from kvrelay_worker.restore.receiver import Inbox
from kvrelay_worker.restore.resume import start_prefill
from kvrelay_worker.rpc.sampling import open_sampler
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler import rotation
from kvrelay_worker.scheduler.jobs import Advanced, Answer, Event, Job, Recomputed, Sampled, Window
from kvrelay_worker.state.sections import CHECKPOINT, PAGE, Section
from kvrelay_worker.transfer.frames import Encoder
from kvrelay_worker.transfer.sender import WINDOW_SECTIONS, Outgoing, Sender

_MAX_TOKENS_PER_MESSAGE = 256


def add_token(tokens: "wpb.Tokens | wpb.SpellResponse", vocabulary: Vocabulary, sampled: Sampled) -> None:
    token = sampled.token
    added = tokens.tokens.add(
        id=token, piece=vocabulary.piece(token), control=token in vocabulary.control, end=token in vocabulary.ends
    )
    if sampled.drafted or sampled.accepted:
        added.drafted, added.accepted = sampled.drafted, sampled.accepted
    if sampled.logprobs:
        chosen, *top = (
            pb.Logprob(token=id_, piece=vocabulary.piece(id_), logprob=value, control=id_ in vocabulary.control)
            for id_, value in sampled.logprobs
        )
        added.logprobs.CopyFrom(pb.TokenLogprobs(chosen=chosen, top=top))


class _Call:
    def __init__(
        self,
        runtime: Runtime,
        metrics: Metrics,
        work: wpb.Work,
        accepted: Sequence[int] = (),
        *,
        receiving: bool = False,
    ) -> None:
        """Raises a Fault or an InvalidRequestError for work that this worker must not start."""
        units = runtime.kinship.units_for(work, receiving=receiving)
        if not work.prompt:
            raise InvalidRequestError("the prompt is empty", field="prompt")
        tokens = [*work.prompt, *accepted]
        # Only the prompt can have an image's cells, and not at its end.
        runtime.engine.vocabulary.check([max(max(work.prompt), 0), *tokens[len(work.prompt) - 1 :]], "prompt")
        self._runtime = runtime
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._tasks: list[asyncio.Task[None]] = []
        chain = Chain(work.fingerprint, work.cache_salt, tokens)
        self.job = Job(work, tokens, chain, len(work.prompt), self._deliver)
        self.job.units, self.job.cacheable = units, work.fingerprint == runtime.engine.fingerprint_digest
        self.job.image_ends = image_ends(chain, work.images)
        self._account = Account(metrics, self.job)

    def _deliver(self, event: Event) -> None:
        self._account.note(event)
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

    async def _close(self, what: str) -> None:
        self._account.close(what)
        self._free_slot()
        await cancel(*self._tasks)


class DecodeCall(_Call):
    def __init__(
        self, runtime: Runtime, metrics: Metrics, opening: wpb.DecodeOpen, inboxes: dict[bytes, Inbox]
    ) -> None:
        accepted = opening.accepted[opening.covered_tokens :]
        super().__init__(runtime, metrics, opening.work, accepted, receiving=not opening.local)
        self._opening, self._inboxes = opening, inboxes

    async def prepare(self) -> None:
        opening = self._opening
        if opening.max_tokens <= len(opening.accepted):
            raise InvalidRequestError("the answer already has max_tokens", field="max_tokens")
        sampler = await open_sampler(self._runtime.engine.vocabulary, self._runtime.prompter.grammars, opening)
        logprobs = opening.logprobs if opening.HasField("logprobs") else None
        window = Window(opening.window.size, opening.window.keep) if opening.window.size else None
        if window and (refusal := rotation.reach(self._runtime.engine)[1]):
            raise InvalidRequestError(f"the model takes no window: {refusal}", field="window")
        self.job.answer = Answer(sampler, opening.max_tokens - len(opening.accepted), logprobs, window)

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
            if job.units is not runtime.scheduler.units:
                detail = "the prefill worker has no --speculate like this one's, so drafts come from n-grams"
                self._deliver(Recomputed(Fault(Reason.NO_DRAFT_STATE, detail)))
            async for response in self._responses():
                await reply(response)
            await self._free_slot()
        finally:
            self._inboxes.pop(job.lease, None)
            if job.staging:
                runtime.cache.settle(job.staging, publish=False)
            await self._close("decode")

    async def _obey(self, commands: AsyncIterator[wpb.DecodeRequest]) -> None:
        async for command in commands:
            if command.HasField("commit") and self.job.staging and not self._opening.local:
                cache = self._runtime.cache
                cache.settle(self.job.staging, publish=True)
                kept = cache.match(self.job.chain, self.job.n_prompt, self._runtime.reuse)
                self._deliver(wpb.Committed(cached_tokens=kept.n_tokens))
            elif command.HasField("prefill_here") and not self.job.cacheable:
                raise Fault(Reason.FINGERPRINT_MISMATCH, "the slot was leased for another worker's state")
            elif command.HasField("prefill_here") and (inbox := self._inboxes.pop(self.job.lease, None)):
                await cancel(inbox.priming)
                self._opening.local, self.job.staging = True, None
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
                self._account.sending_tokens()
                yield batch
                batch = wpb.DecodeResponse()
            if isinstance(event, Advanced):
                yield wpb.DecodeResponse(progress=event.progress)
            elif isinstance(event, wpb.Receipt):
                yield wpb.DecodeResponse(receipt=event)
            elif isinstance(event, wpb.Committed):
                yield wpb.DecodeResponse(committed=event)
            elif isinstance(event, wpb.Sent):
                yield wpb.DecodeResponse(pulled=event)
            elif isinstance(event, Recomputed):
                yield wpb.DecodeResponse(fallback=event.fault.to_proto())
            elif isinstance(event, Fault):
                yield wpb.DecodeResponse(fault=event.to_proto())


class PrefillCall(_Call):
    def __init__(self, runtime: Runtime, metrics: Metrics, request: wpb.PrefillRequest, encoder: Encoder) -> None:
        super().__init__(runtime, metrics, request.work)
        self._request, self._encoder = request, encoder
        self._advances: asyncio.Queue[Advanced] = asyncio.Queue()
        self._manifest = wpb.StateSummary(fingerprint=request.work.fingerprint)

    def _deliver(self, event: Event) -> None:
        if isinstance(event, Advanced):
            self._advances.put_nowait(event)
        super()._deliver(event)

    async def run(self, write: Callable[[wpb.PrefillResponse], Awaitable[None]]) -> None:
        """Starts with the slot granted."""
        turn = asyncio.Lock()

        async def reply(response: wpb.PrefillResponse) -> None:
            async with turn:
                await write(response)

        try:
            self._spawn(start_prefill(self._runtime, self.job))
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

    async def _send(self) -> None:
        links = self._runtime.links
        async with links.use(self._request.decode_address) as link:
            await Sender(link, self._encoder, links.compression, self._sent).send(self._outgoing())
        self._deliver(wpb.Manifest(state=self._manifest))

    def _sent(self, sent: wpb.Sent) -> None:
        self._account.sent(sent)
        self._deliver(sent)

    async def _send_back(self, reply: Callable[[wpb.PrefillResponse], Awaitable[None]]) -> None:
        compress = self._runtime.links.compression != "off"
        async for section, _ in self._outgoing():
            for frame in self._encoder.frames(section, wpb.OP_STATE_PUT, compress=compress):
                await reply(wpb.PrefillResponse(frame=frame))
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
                stops = [
                    stop for stop in runtime.scheduler.archive.stops(job) if held_tokens < stop < advanced.n_tokens
                ]
                for earlier in filter(None, (runtime.cache.get(CHECKPOINT, job.chain.key(stop)) for stop in stops)):
                    yield earlier
            for section in advanced.sections:
                # A resumed prefill brings up the state it started from. Logits there would not be the trailing ones.
                if section.header.n_tokens > held_tokens and (
                    section.header.kind == CHECKPOINT or sent_tokens == job.n_prompt
                ):
                    yield section

    def _page(self, end: int) -> Awaitable[Section]:
        runtime, job = self._runtime, self.job
        if not (section := runtime.cache.get(PAGE, job.chain.key(end))):
            return runtime.thread.call(runtime.scheduler.export_page, job, end)
        found: asyncio.Future[Section] = asyncio.get_running_loop().create_future()
        found.set_result(section)
        return found
