"""The record of one choice: the tokens accepted so far and the text made of them. It outlives every attempt."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.limits import REPEAT_WINDOW_TOKENS
from kvrelay_common.logs import fields
from kvrelay_common.pages import as_tokens
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.tracing import Tracer
from kvrelay_coordinator.core.lifecycle.window import Window
from kvrelay_coordinator.core.placement.need import Need
from kvrelay_coordinator.observe.metrics import Meters
from kvrelay_coordinator.output import Transcript
from kvrelay_coordinator.requests.outbox import Outbox
from kvrelay_coordinator.requests.preparer import Prepared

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
    meters: Meters
    window: Window | None


class Choice:
    def __init__(self, admitted: Admitted, index: int, need: Need, prepared: Prepared, n: int) -> None:
        self.admitted, self.index, self.need, self._n = admitted, index, need, n
        self._prepared, self._images, self._prompt = prepared.response, prepared.images, need.prompt
        request = admitted.request
        tools = request.prompts[index // n].chat.tools
        self._transcript = Transcript(
            self._prepared.output, request.stop, tools, f"{admitted.started.request_id}-{index}"
        )
        self._accepted: list[int] = []
        self.tracer = Tracer(need.prompt.n_tokens, admitted.started_s, time.monotonic())
        self.finished = False
        if admitted.window:
            self.tracer.trace.dropped_tokens = need.prompt.n_tokens - len(admitted.window.fit(need.prompt.tokens))
        self._flow, self._tokens_s = admitted.meters.flow, 0.0

    def fit_window(self) -> None:
        """Before an attempt: if the tokens so far have outgrown the window, what is left of them is the new prompt."""
        need, window = self.need, self.admitted.window
        if not window or need.prompt.n_tokens + need.accepted_tokens - need.covered_tokens <= window.size:
            return
        tokens = np.concatenate([self._prompt.tokens, as_tokens(self._accepted)])
        need.prompt, need.covered_tokens = PromptKeys(window.fit(tokens), need.prompt.salt), need.accepted_tokens
        need.warm.clear()
        if need.prompt.tokens.min() >= 0:
            need.projector, self._images = "", []
        self.fall_back(Fault(Reason.WINDOW_REBUILT, f"from {need.prompt.n_tokens} of {len(tokens)} tokens"), "")

    def work(self, coordinator_id: str, reader: WorkerView) -> wpb.Work:
        return wpb.Work(
            request_id=self.admitted.started.request_id,
            coordinator_id=coordinator_id,
            fingerprint=reader.fingerprint,
            kin=reader.report.kin,
            cache_salt=self.need.prompt.salt,
            prompt=self.need.prompt.tokens.tolist(),
            images=self._images,
            cold=self.need.cold,
            last_turn_tokens=self._prepared.last_turn_tokens if self.need.prompt is self._prompt else 0,
        )

    def opening(self, work: wpb.Work, *, local: bool) -> wpb.DecodeOpen:
        request, window, tail = self.admitted.request, self.admitted.window, self._prompt.tokens[-REPEAT_WINDOW_TOKENS:]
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
            window=pb.Window(size=window.size, keep=window.keep) if window else None,
            covered_tokens=self.need.covered_tokens,
            prompt_tail=tail[tail >= 0].tolist(),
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
        outbox, flow, tracer = self.admitted.outbox, self._flow, self.tracer
        if tokens:
            now_s = time.monotonic()
            if tracer.n_generated:
                flow.gap(now_s - self._tokens_s)
            else:
                self.admitted.meters.first_token[tracer.trace.route].observe(tracer.trace.first_token_ms / 1000)
            self._tokens_s = now_s
        for token in tokens:
            flow.tokens += 1
            tracer.n_generated += 1
            delta = outbox.delta_for_token(self.index)
            if token.drafted or token.accepted:
                tracer.speculated(token)
            if token.HasField("logprobs"):
                delta.logprobs.append(token.logprobs)
            if reason := self._add(token, delta):
                self._transcript.finish(delta)
                called = self._transcript.called_tools and reason == pb.FINISH_REASON_STOP
                delta.finish_reason = pb.FINISH_REASON_TOOL_CALLS if called else reason
                delta.trace.CopyFrom(tracer.finished(time.monotonic()))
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
        self.tracer.fallback(fault, worker, time.monotonic())
        self.admitted.counters.fallbacks[fault.reason] += 1
        # A grammar's error may quote the request.
        told = fault.reason if fault.reason is Reason.GRAMMAR_FAILED else fault
        level = logging.INFO if fault.reason in (Reason.REBALANCED, Reason.WINDOW_REBUILT) else logging.WARNING
        request_id, extra = self.admitted.started.request_id, fields(fallback=fault.reason)
        log.log(
            level, "request %s, choice %d, worker %s: %s", request_id, self.index, worker or "none", told, extra=extra
        )
