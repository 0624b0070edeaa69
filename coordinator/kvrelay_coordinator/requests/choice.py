"""The record of one choice: the tokens accepted so far and the text made of them. It outlives every attempt."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import as_tokens
from kvrelay_common.sampling import lookback_tokens, merged
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.lifecycle.window import Window
from kvrelay_coordinator.core.placement.tickets import Placement
from kvrelay_coordinator.observe.metrics import Meters
from kvrelay_coordinator.output import Transcript
from kvrelay_coordinator.requests.job import Job, Request
from kvrelay_coordinator.requests.outbox import Outbox
from kvrelay_coordinator.requests.pacer import Pacer
from kvrelay_coordinator.requests.preparer import Prepared

_SCORING = frozenset([wpb.FEATURE_PROMPT_LOGPROBS])


@dataclass(frozen=True)
class Admitted:
    """What the choices of one request share."""

    request: pb.GenerateRequest
    started: pb.Started
    outbox: Outbox
    meters: Meters
    window: Window | None
    # Choices for each prompt.
    n: int


class Choice(Job):
    """One answer of a request. Each attempt goes on from the tokens that it has accepted."""

    def __init__(self, owner: Request, index: int, demand: Demand, admitted: Admitted, prepared: Prepared) -> None:
        super().__init__(owner, index, demand)
        self.admitted = admitted
        self._prepared, self._images, self._prompt = prepared.response, prepared.images, demand.prompt
        request = admitted.request
        tools = request.prompts[index // admitted.n].chat.tools
        seed = f"{self.request_id}-{index}"
        self._transcript = Transcript(self._prepared.output, request.stop, tools, seed, request.n_indent)
        self._mirostat_mu = request.resume.mirostat_mu.get(index)
        self.tracer.trace.loosened.extend(self._prepared.loosened)
        self._accepted: list[int] = []
        if admitted.window:
            self.tracer.trace.dropped_tokens = self._prompt.n_tokens - len(admitted.window.fit(self._prompt.tokens))
        self.pacer = Pacer(admitted.outbox, index, self.services.config.max_hold_ms / 1000, admitted.meters.delivered)
        self._produced, self._max_predict_s = admitted.meters.produced, request.t_max_predict_ms / 1000
        self._has_logprobs = request.HasField("logprobs")
        self._first_token_s = self._tokens_s = 0.0
        # How many of the prompt's logprobs the client has been sent.
        self._n_scored = request.resume.prompt_logprobs.get(index, 0)

    @property
    def accepted_tokens(self) -> int:
        return len(self._accepted)

    @property
    def has_spoken(self) -> bool:
        """Whether anything that came of its weights may have reached the client."""
        return bool(self._accepted or self._n_scored or self.tracer.is_finished)

    @property
    def must_score_prompt(self) -> bool:
        """Whether the client still waits for some of the prompt's logprobs."""
        is_asked = self.admitted.request.HasField("prompt_logprobs")
        return is_asked and not self._accepted and self._n_scored < self._prompt.n_tokens

    @property
    def has_rotated(self) -> bool:
        """Whether its window has dropped tokens during this attempt."""
        demand = self.demand
        return 0 < demand.window_tokens < demand.prompt.n_tokens + self.accepted_tokens - demand.covered_tokens

    def slot_tokens(self) -> PromptKeys:
        """The attempt's prompt and the answer so far: what its slot holds, unless its window has rotated."""
        prompt, answer = self.demand.prompt, as_tokens(self._accepted[self.demand.covered_tokens :])
        return PromptKeys(np.concatenate([prompt.tokens, answer]), prompt.salt)

    def renew_demand(self) -> None:
        """Brings the demand up to the accepted tokens. If they outgrow the window, what fits is the new prompt."""
        demand, window, n_accepted = self.demand, self.admitted.window, self.accepted_tokens
        features = demand.features - _SCORING | (_SCORING if self.must_score_prompt else frozenset())
        self.demand = replace(
            demand, accepted_tokens=n_accepted, features=features, may_hand_off=not self.must_score_prompt
        )
        if not window or not self.has_rotated:
            return
        tokens = np.concatenate([self._prompt.tokens, as_tokens(self._accepted)])
        prompt = PromptKeys(window.fit(tokens), demand.prompt.salt)
        self.demand = replace(self.demand, prompt=prompt, covered_tokens=n_accepted)
        if prompt.tokens.min() >= 0:
            self.demand, self._images = replace(self.demand, projector=""), []
        self.fall_back(Fault(Reason.WINDOW_REBUILT, f"from {prompt.n_tokens} of {len(tokens)} tokens"), "")

    def work(self, placement: Placement) -> wpb.Work:
        work = super().work(placement)
        work.images.extend(self._images)
        if self.demand.prompt is self._prompt:
            work.last_turn_tokens = self._prepared.last_turn_tokens
        return work

    def opening(self, work: wpb.Work, *, local: bool) -> wpb.DecodeOpen:
        """The first message of an attempt's Decode call."""
        request, window = self.admitted.request, self.admitted.window
        sampling = merged(self._prepared.sampling, request.sampling)
        sampling.seed = self.admitted.started.seed
        sampling.ClearField("text_bias")  # Prepare has turned it into `logit_bias`
        tail = self._prompt.tokens[-lookback_tokens(sampling) :]
        return wpb.DecodeOpen(
            work=work,
            accepted=self._accepted,
            sampling=sampling,
            mirostat_mu=self._mirostat_mu,
            # Within its prompt, so that a prompt gets the same answers alone as in a list.
            choice=self.index % self.admitted.n,
            max_tokens=self.demand.max_tokens,
            logprobs=request.logprobs if request.HasField("logprobs") else None,
            prompt_logprobs=request.prompt_logprobs if self.must_score_prompt else None,
            grammar=self._prepared.grammar,
            local=local,
            window=pb.Window(size=window.size, keep=window.keep) if window else None,
            covered_tokens=self.demand.covered_tokens,
            prompt_tail=tail[tail >= 0].tolist(),
            reasoning_limit=self._prepared.reasoning_limit if self._prepared.HasField("reasoning_limit") else None,
            # A window that may rotate can still move until it does. Mirostat's state never moves.
            movable=not (sampling.mirostat or request.decode_worker),
        )

    def replay(self, delivered: Sequence[wpb.Token]) -> None:
        """Catches up with what the client has had from another coordinator."""
        for token in delivered:
            token.end |= token.id in self.admitted.request.sampling.stop_token_ids  # Spell knows only the model's
            if self._add(token, pb.Delta()):
                raise InvalidRequestError(
                    f"the tokens delivered for choice {self.index} already end it", field="resume"
                )

    def accept(self, tokens: Sequence[wpb.Token], now_s: float) -> None:
        """Adds verified tokens to the answer and sends them on. Any that come after its end are dropped."""
        tracer, produced, pacer = self.tracer, self._produced, self.pacer
        if not tracer.n_generated:
            self._first_token_s = now_s
            self.admitted.meters.first_token[tracer.trace.route].observe(tracer.trace.first_token_ms / 1000)
        elif gap_s := now_s - self._tokens_s:
            produced.gap(gap_s)
            if gap_s > tracer.max_produced_gap_s:
                tracer.max_produced_gap_s = gap_s
            if 0 < self._max_predict_s < now_s - self._first_token_s:
                self._transcript.end_at_line_break()
        self._tokens_s = now_s
        for token in tokens:
            delta = pacer.delta_for_token(token.hold_s if tracer.n_generated else 0.0, now_s)
            produced.tokens += 1
            tracer.n_generated += 1
            if token.drafted or token.accepted:
                tracer.speculated(token)
            if self._has_logprobs:
                delta.logprobs.append(token.logprobs)
            if token.HasField("mirostat_mu"):
                self._mirostat_mu = delta.mirostat_mu = token.mirostat_mu
            if reason := self._add(token, delta):
                self._finish(delta, reason)
                return

    def accept_prompt_logprobs(self, scored: wpb.PromptLogprobs) -> None:
        """Sends on those that the client lacks. Every attempt gives them from the start of the prompt."""
        assert scored.start <= self._n_scored, "the worker has left out some of the prompt's logprobs"
        for entry in scored.tokens[self._n_scored - scored.start :]:
            self.admitted.outbox.delta_for_prompt_token(self.index).prompt_logprobs.append(entry)
            self._n_scored += 1

    def finish_empty(self) -> None:
        """Ends a choice that asked for no tokens, once its prompt is evaluated."""
        self._finish(self.admitted.outbox.last_delta(self.index), pb.FINISH_REASON_LENGTH)

    def _finish(self, delta: pb.Delta, reason: pb.FinishReason.ValueType) -> None:
        self._transcript.finish(delta)
        called = self._transcript.called_tools and reason == pb.FINISH_REASON_STOP
        delta.finish_reason = pb.FINISH_REASON_TOOL_CALLS if called else reason
        self.pacer.flush()  # first, so that the trace's time covers the last delivery
        delta.trace.CopyFrom(self.tracer.finished(time.monotonic()))
        self.admitted.outbox.close_choice()

    def _add(self, token: wpb.Token, delta: pb.Delta) -> pb.FinishReason.ValueType:
        self._accepted.append(token.id)
        delta.tokens.append(token.id)
        if self._transcript.feed(token, delta):
            return pb.FINISH_REASON_LENGTH if self._transcript.reached_line_limit else pb.FINISH_REASON_STOP
        if token.end:
            return pb.FINISH_REASON_STOP
        at_limit = len(self._accepted) >= self.demand.max_tokens
        return pb.FINISH_REASON_LENGTH if at_limit else pb.FINISH_REASON_UNSPECIFIED

    def report(self, phase: str, done_tokens: int = 0, cached_tokens: int = 0) -> None:
        if self.admitted.request.progress:
            progress = pb.Progress(choice=self.index, phase=phase, total_tokens=self.demand.prompt.n_tokens)
            progress.done_tokens, progress.cached_tokens = done_tokens, cached_tokens
            if phase == "loading":
                progress.load_progress = self.services.fleet.supply.loader.loading[self.demand.binding.model]
            self.admitted.outbox.progress(progress)
