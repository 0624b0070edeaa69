"""The Decode call: leases a slot, has it filled, and streams the answer's tokens."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from kvrelay.errors import InvalidRequestError, UnavailableError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.process import cancel, first_of
from kvrelay_worker.engine.scorer import Scorer
from kvrelay_worker.observe.metrics import Metrics
from kvrelay_worker.restore.receiver import Inbox
from kvrelay_worker.restore.resume import start_prefill
from kvrelay_worker.rpc.call import Call
from kvrelay_worker.rpc.moving import Move, check_movable
from kvrelay_worker.rpc.outlets import CallOutlet, Feed, Outlet
from kvrelay_worker.rpc.sampling import open_sampler
from kvrelay_worker.rpc.tokens import sampled_token
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler import rotation
from kvrelay_worker.scheduler.jobs import (
    Advanced,
    Answer,
    Event,
    Leave,
    Paused,
    Recomputed,
    Sampled,
    State,
    StoreState,
    Window,
)
from kvrelay_worker.transfer.frames import Encoder


def _response(event: Event) -> wpb.DecodeResponse:
    match event:
        case Advanced():
            return wpb.DecodeResponse(progress=event.progress)
        case wpb.PromptLogprobs():
            return wpb.DecodeResponse(prompt_logprobs=event)
        case wpb.Receipt():
            return wpb.DecodeResponse(receipt=event)
        case wpb.Committed():
            return wpb.DecodeResponse(committed=event)
        case wpb.Sent():
            return wpb.DecodeResponse(pulled=event)
        case Recomputed():
            return wpb.DecodeResponse(fallback=event.fault.to_proto())
        case Leave():
            return wpb.DecodeResponse(leave=event.why.to_proto())
        case Fault():
            return wpb.DecodeResponse(fault=event.to_proto())
    raise AssertionError(f"a Decode call has no response for {type(event).__name__}")


class DecodeCall(Call):
    """One attempt at an answer. Its state comes from a handoff or a move, or is computed here."""

    def __init__(
        self,
        runtime: Runtime,
        metrics: Metrics,
        opening: wpb.DecodeOpen,
        *,
        inboxes: dict[bytes, Inbox],
        feed: Feed | None,
        new_encoder: Callable[[bytes, bytes], Encoder],
    ) -> None:
        accepted = opening.accepted[opening.covered_tokens :]
        super().__init__(runtime, metrics, opening.work, accepted, receiving=not opening.local)
        self.job.moves_in = opening.moving
        self._opening, self._inboxes, self._new_encoder = opening, inboxes, new_encoder
        self._feed, self._own_outlet, self._stream = feed, CallOutlet(), opening.stream
        self._outlet: Outlet = feed or self._own_outlet
        self._move: Move | None = None
        self._move_task: asyncio.Task[None] | None = None

    async def prepare(self) -> None:
        """Gives the job its goal. Raises InvalidRequestError."""
        opening = self._opening
        if opening.moving and (opening.local or not opening.max_tokens):
            raise InvalidRequestError("only a running stream can move", field="moving")
        if opening.HasField("prompt_logprobs"):
            if not opening.local:
                raise InvalidRequestError("only a local prefill gives them", field="prompt_logprobs")
            self.job.scorer = Scorer(self._runtime.engine, opening.work.prompt, opening.prompt_logprobs)
            self.job.work.cold = True
        if opening.max_tokens or opening.accepted:
            self.job.goal = await self._answer()
        else:
            self.job.goal = StoreState()

    async def _answer(self) -> Answer:
        runtime, opening = self._runtime, self._opening
        if opening.max_tokens <= len(opening.accepted):
            raise InvalidRequestError("the answer already has max_tokens", field="max_tokens")
        engine = runtime.engine
        sampler = await open_sampler(engine.vocabulary, runtime.grammars, opening, exact=engine.exact)
        logprobs = opening.logprobs if opening.HasField("logprobs") else None
        window = Window(opening.window.size, opening.window.keep) if opening.window.size else None
        if window and (refusal := rotation.reach(engine)[1]):
            raise InvalidRequestError(f"the model takes no window: {refusal}", field="window")
        return Answer(sampler, opening.max_tokens - len(opening.accepted), logprobs, window)

    async def run(
        self, commands: AsyncIterator[wpb.DecodeRequest], reply: Callable[[wpb.DecodeResponse], Awaitable[None]]
    ) -> None:
        """Serves the granted slot until the coordinator closes the call, which may be after the answer, to Commit."""
        try:
            await self._begin()
            self._spawn(self._obey(commands))
            if self._feed is None:
                async for response in self._own_outlet.messages():
                    await reply(response)
            elif self._feed.closed in await first_of(self._own_outlet.closed, self._feed.closed):
                raise UnavailableError("the feed of this call has ended")
            await self._free_slot()
        finally:
            self._inboxes.pop(self.job.lease, None)
            if self.job.staging:
                self._runtime.cache.settle(self.job.staging, publish=False)
            await self._close("decode")

    async def _begin(self) -> None:
        runtime, job = self._runtime, self.job
        grant = wpb.Grant(lease=job.lease)
        if self._opening.local:
            self._spawn(start_prefill(runtime, job))
        else:
            inbox = self._inboxes[job.lease] = Inbox(runtime, job, self._arrived if self._opening.moving else None)
            self._tasks.append(inbox.priming)
            grant = inbox.grant
            if self._opening.moving:  # the sender may pause at once, and must not then wait for these pages
                await asyncio.wait([inbox.priming])
                await asyncio.wait([runtime.thread.call(lambda _job: None, job)])
        self._send(wpb.DecodeResponse(grant=grant))
        if job.packer is not runtime.scheduler.packer:
            detail = "the prefill worker has no --speculate like this one's, so drafts come from n-grams"
            self._deliver(Recomputed(Fault(Reason.NO_DRAFT_STATE, detail)))

    async def _arrived(self) -> None:
        """Brings a moved stream's sampler up to the tokens that came with its state."""
        opening, job = self._opening, self.job
        opening.accepted.extend(job.tokens[job.n_prompt + len(opening.accepted) - opening.covered_tokens :])
        try:
            job.goal = await self._answer()
        except InvalidRequestError as error:
            raise Fault(Reason.BAD_FRAME, f"the stream's tokens are not the request's: {error.message}") from None

    def _send(self, response: wpb.DecodeResponse) -> None:
        self._outlet.add_event(self._stream, response)

    def _deliver(self, event: Event) -> None:
        if isinstance(event, Leave) and not self._may_move:
            event = event.why
        self._account.note(event)
        if isinstance(event, Sampled):
            now_s = time.monotonic()
            if self._outlet.add_token(self._stream, sampled_token(self._runtime.engine.vocabulary, event, now_s)):
                self._account.sending_tokens(now_s)
        elif isinstance(event, Paused):
            if self._move:
                self._move.on_paused(event)
        else:
            self._send(_response(event))
            is_whole = isinstance(event, Advanced) and event.n_tokens == self.job.n_prompt
            if is_whole and self._opening.local and isinstance(self.job.goal, StoreState):
                self._report_cached()

    @property
    def _may_move(self) -> bool:
        return self._opening.movable and (self.job.state is State.DECODING or self.job.pause is not None)

    def _report_cached(self) -> None:
        kept = self._runtime.cache.match(self.job.chain, self.job.n_prompt, self._runtime.reuse)
        self._deliver(wpb.Committed(cached_tokens=kept.n_tokens))

    async def _obey(self, commands: AsyncIterator[wpb.DecodeRequest]) -> None:
        async for command in commands:
            match command.WhichOneof("command"):
                case "commit" if self.job.staging and not self._opening.local:
                    self._runtime.cache.settle(self.job.staging, publish=True)
                    self._report_cached()
                case "prefill_here":
                    await self._prefill_here()
                case "move":
                    self._start_move(command.move)
                case "stay":
                    await self._stay(Fault(Reason.UNMOVABLE, "the coordinator called the move off"))
        self._own_outlet.close()

    async def _prefill_here(self) -> None:
        if not self.job.cacheable:
            raise Fault(Reason.FINGERPRINT_MISMATCH, "the slot was leased for another worker's state")
        if not (inbox := self._inboxes.pop(self.job.lease, None)):
            raise Fault(Reason.STALE_LEASE, "the slot is already being filled")
        await cancel(inbox.priming)
        self._opening.local, self.job.staging = True, None
        self._spawn(start_prefill(self._runtime, self.job))

    def _start_move(self, order: wpb.Move) -> None:
        if self._move_task and not self._move_task.done():
            raise Fault(Reason.STALE_LEASE, "the stream is already moving")
        encoder = self._new_encoder(order.grant.lease, self.job.work.fingerprint)
        self._move = Move(self._runtime, self.job, order, encoder, self._report_sent)
        self._tasks = [task for task in self._tasks if not task.done()]
        self._move_task = self._spawn(self._run_move(self._move))

    async def _run_move(self, move: Move) -> None:
        try:
            check_movable(self._runtime, self._opening)
            manifest = await move.run()
        except Fault as fault:
            self._move_task = None
            await self._stay(fault)
        else:
            self._move = None
            self._send(wpb.DecodeResponse(moved=manifest))

    async def _stay(self, why: Fault) -> None:
        """Lets the stream go on here. A move that is not yet answered fails with `why`."""
        move, self._move = self._move, None
        if self._move_task:
            await cancel(self._move_task)
        await self._runtime.thread.call(self._runtime.scheduler.departures.stay, self.job)
        if move:
            self._send(wpb.DecodeResponse(move_failed=why.to_proto()))

    def _report_sent(self, sent: wpb.Sent) -> None:
        self._account.sent(sent)
        self._send(wpb.DecodeResponse(sent=sent))
