"""The Decode call: leases a slot, has it filled, and streams the answer's tokens."""

from collections.abc import AsyncIterator, Awaitable, Callable

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.process import cancel
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.observe.metrics import Metrics
from kvrelay_worker.restore.receiver import Inbox
from kvrelay_worker.restore.resume import start_prefill
from kvrelay_worker.rpc.call import Call
from kvrelay_worker.rpc.sampling import open_sampler
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler import rotation
from kvrelay_worker.scheduler.jobs import Advanced, Answer, Recomputed, Sampled, Window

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


class DecodeCall(Call):
    """One attempt at an answer. The prompt's state comes from a handoff, or is computed here."""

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
        sampler = await open_sampler(
            self._runtime.engine.vocabulary, self._runtime.prompter.grammars, opening, exact=self._runtime.engine.exact
        )
        logprobs = opening.logprobs if opening.HasField("logprobs") else None
        window = Window(opening.window.size, opening.window.keep) if opening.window.size else None
        if window and (refusal := rotation.reach(self._runtime.engine)[1]):
            raise InvalidRequestError(f"the model takes no window: {refusal}", field="window")
        self.job.goal = Answer(sampler, opening.max_tokens - len(opening.accepted), logprobs, window)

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
                grant = inbox.grant
            self._spawn(self._obey(commands))
            await reply(wpb.DecodeResponse(grant=grant))
            if job.units is not runtime.scheduler.packer:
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
