"""The record of one choice: the tokens accepted so far and the text made of them. It outlives every attempt."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_coordinator.core.need import Need
from kvrelay_coordinator.core.tracing import Tracer
from kvrelay_coordinator.outbox import Outbox
from kvrelay_coordinator.output import Transcript

log = logging.getLogger(__name__)


@dataclass
class Counters:
    requests: int = 0
    handoffs: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Admitted:
    """What the choices of one request share."""

    request: pb.GenerateRequest
    started: pb.Started
    started_s: float
    outbox: Outbox
    counters: Counters


class Choice:
    def __init__(self, admitted: Admitted, index: int, need: Need, prepared: wpb.PrepareResponse, n: int) -> None:
        self.admitted, self.index, self.need, self._prepared, self._n = admitted, index, need, prepared, n
        request = admitted.request
        tools = request.prompts[index // n].chat.tools
        self._transcript = Transcript(prepared.output, request.stop, tools, f"{admitted.started.request_id}-{index}")
        self._accepted: list[int] = []
        self.tracer = Tracer(need.prompt.n_tokens, admitted.started_s, time.monotonic())
        self.finished = False

    def work(self, coordinator_id: str, fingerprint: bytes) -> wpb.Work:
        return wpb.Work(
            request_id=self.admitted.started.request_id,
            coordinator_id=coordinator_id,
            fingerprint=fingerprint,
            cache_salt=self.need.prompt.salt,
            prompt=self._prepared.tokens,
            cold=self.need.cold,
            last_turn_tokens=self._prepared.last_turn_tokens,
        )

    def opening(self, work: wpb.Work, *, local: bool) -> wpb.DecodeOpen:
        request = self.admitted.request
        opening = wpb.DecodeOpen(
            work=work,
            accepted=self._accepted,
            sampling=self._prepared.sampling,
            # Within its prompt, so that a prompt gets the same answers alone as in a list.
            choice=self.index % self._n,
            max_tokens=self.need.max_tokens,
            logprobs=request.logprobs if request.HasField("logprobs") else None,
            grammar=self._prepared.grammar,
            local=local,
            reasoning_limit=self._prepared.reasoning_limit if self._prepared.HasField("reasoning_limit") else None,
        )
        opening.sampling.MergeFrom(request.sampling)
        opening.sampling.seed = self.admitted.started.seed
        return opening

    def replay(self, delivered: Sequence[wpb.Token]) -> None:
        """Catches up with what the client has had from another coordinator."""
        for token in delivered:
            if self._add(token, pb.Delta()):
                raise InvalidRequestError(
                    f"the tokens delivered for choice {self.index} already end it", field="resume"
                )

    def accept(self, tokens: Sequence[wpb.Token]) -> None:
        """Tokens after the end of the answer are dropped."""
        outbox = self.admitted.outbox
        for token in tokens:
            delta = outbox.delta_for_token(self.index)
            if token.HasField("logprobs"):
                delta.logprobs.append(token.logprobs)
            if reason := self._add(token, delta):
                self._transcript.finish(delta)
                called = self._transcript.called_tools and reason == pb.FINISH_REASON_STOP
                delta.finish_reason = pb.FINISH_REASON_TOOL_CALLS if called else reason
                delta.trace.CopyFrom(self.tracer.finished(time.monotonic()))
                self.finished = True
                outbox.close_choice()
                return

    def _add(self, token: wpb.Token, delta: pb.Delta) -> pb.FinishReason.ValueType:
        self._accepted.append(token.id)
        self.need.accepted_tokens += 1
        delta.tokens.append(token.id)
        if self._transcript.feed(token, delta) or token.end:
            return pb.FINISH_REASON_STOP
        at_limit = self.need.accepted_tokens >= self.need.max_tokens
        return pb.FINISH_REASON_LENGTH if at_limit else pb.FINISH_REASON_UNSPECIFIED

    def report(self, phase: str, done_tokens: int = 0) -> None:
        if self.admitted.request.progress:
            total = self.need.prompt.n_tokens
            progress = pb.Progress(choice=self.index, phase=phase, done_tokens=done_tokens, total_tokens=total)
            self.admitted.outbox.progress(progress)

    def fall_back(self, fault: Fault, worker: str) -> None:
        """No fallback is silent: each goes to the trace, the log and a counter."""
        self.tracer.fallback(fault, worker)
        self.admitted.counters.fallbacks[fault.reason] += 1
        level = logging.INFO if fault.reason is Reason.REBALANCED else logging.WARNING
        log.log(
            level, "request %s, choice %d, worker %s: %s", self.admitted.started.request_id, self.index, worker, fault
        )
