"""Builds a choice's trace, and the timeline of its phases, from what its workers report."""

from collections import deque
from typing import NamedTuple

from blake3 import blake3

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault
from kvrelay_coordinator.core.lifecycle.attempt import Side
from kvrelay_coordinator.core.placement.planner import Plan

_MAX_FALLBACKS = 64
_MAX_SPANS = 64


class Span(NamedTuple):
    phase: str
    worker: str
    start_s: float
    end_s: float


class Tracer:
    def __init__(self, n_prompt: int, started_s: float, now_s: float) -> None:
        self.trace = pb.Trace(prompt_tokens=n_prompt, tokenize_ms=(now_s - started_s) * 1000)
        self._started_s, self._lap_s, self._n_prompt = started_s, now_s, n_prompt
        self._first_token_s: float | None = None
        self._cached_known = self._prefilling = False
        self._progress: dict[Side, wpb.PrefillProgress] = {}
        self._spans = deque([Span("tokenize", "", started_s, now_s)], _MAX_SPANS)
        # The phase under way, and its worker. None once the choice is finished.
        self._phase: tuple[str, str] | None = ("queue", "")
        # When each of the trace's fallbacks came.
        self.fallbacks_s: list[float] = []
        self.n_generated = 0

    @property
    def is_finished(self) -> bool:
        return self._phase is None

    def spans(self, now_s: float) -> list[Span]:
        """The latest phases, each starting where the one before it ends."""
        return [*self._spans, *([Span(*self._phase, self._spans[-1].end_s, now_s)] if self._phase else [])]

    def _enter(self, phase: tuple[str, str] | None, now_s: float) -> None:
        if self._phase and phase != self._phase:
            self._spans.append(Span(*self._phase, self._spans[-1].end_s, now_s))
            self._phase = phase

    def _lap_ms(self, now_s: float) -> float:
        lap_s, self._lap_s = now_s - self._lap_s, now_s
        return lap_s * 1000

    def granted(self, plan: Plan, n_prompt: int, now_s: float) -> None:
        """`n_prompt` is the length of this attempt's prompt, which a window may have cut."""
        trace, self._n_prompt = self.trace, n_prompt
        trace.attempts += 1
        trace.queue_ms += self._lap_ms(now_s)
        trace.decode_worker, trace.route_reason = plan.decode.id, plan.reason
        trace.route, trace.prefill_worker = ("remote", plan.prefill.id) if plan.prefill else ("local", plan.decode.id)
        trace.planned_ms = plan.first_token_s * 1000
        trace.mixed_weights |= plan.reader.weights != plan.decode.weights
        trace.ClearField("receipt")
        self._progress = {side: wpb.PrefillProgress() for side in Side}
        self._prefilling = True
        self._enter(("prefill", trace.prefill_worker), now_s)

    def went_local(self, now_s: float) -> None:
        trace = self.trace
        trace.route, trace.route_reason, trace.prefill_worker = "local", "no_prefill_worker", trace.decode_worker
        self._enter(("prefill", trace.prefill_worker), now_s)

    def fallback(self, fault: Fault, worker: str, now_s: float) -> None:
        trace = self.trace
        trace.fallback_reason = trace.fallback_reason or fault.reason
        if len(trace.fallbacks) < _MAX_FALLBACKS:
            trace.fallbacks.add(reason=fault.reason, worker=worker, detail=fault.detail)
            self.fallbacks_s.append(now_s)

    def progress(self, side: Side, now: wpb.PrefillProgress, now_s: float) -> int | None:
        """Returns how much of the prompt is done, if this is the side that evaluates it."""
        trace, before = self.trace, self._progress[side]
        self._progress[side] = now
        trace.images_encoded += now.encoded_tiles - before.encoded_tiles
        if side is Side.PREFILL:
            trace.prefill_evaluated += now.evaluated_tokens - before.evaluated_tokens
        else:
            trace.decode_evaluated += now.evaluated_tokens - before.evaluated_tokens
            trace.replayed += now.replayed_tokens - before.replayed_tokens
            trace.restore_ms += (now.restore_s - before.restore_s) * 1000
            if trace.route == "remote":
                return None
        if not self._cached_known:
            trace.cached_tokens, self._cached_known = now.cached_tokens, True
        done_tokens = now.cached_tokens + now.evaluated_tokens
        if done_tokens == self._n_prompt:
            self._end_prefill(now_s)
            if side is Side.PREFILL and trace.route == "remote":
                self._enter(("transfer", trace.decode_worker), now_s)
        return done_tokens

    def _end_prefill(self, now_s: float) -> None:
        if self._prefilling:
            self.trace.prefill_ms += self._lap_ms(now_s)
            self._prefilling = False

    def sent(self, sent: wpb.Sent) -> None:
        self.trace.state_bytes += sent.state_bytes
        self.trace.wire_bytes += sent.wire_bytes

    def verified(self, receipt: wpb.Receipt, now_s: float) -> None:
        state = receipt.state
        self.trace.transfer_ms += self._lap_ms(now_s)
        self._enter(("decode", self.trace.decode_worker), now_s)
        self.trace.receipt.CopyFrom(
            pb.VerifiedReceipt(
                n_tokens=state.n_tokens,
                next_pos=state.next_pos,
                sections=len(state.digests),
                last_page_key=state.last_page_key.hex(),
                digest=blake3(b"".join(state.digests)).hexdigest(16),
            )
        )

    def speculated(self, token: wpb.Token) -> None:
        self.trace.drafted += token.drafted
        self.trace.accepted += token.accepted

    def first_token(self, now_s: float) -> None:
        """Of each attempt."""
        self._enter(("decode", self.trace.decode_worker), now_s)
        if self._first_token_s is None:
            self._first_token_s = now_s
            self.trace.first_token_ms = (now_s - self._started_s) * 1000

    def interrupted(self, now_s: float) -> None:
        self._end_prefill(now_s)
        self._lap_s = now_s
        self._enter(("queue", ""), now_s)

    def finished(self, now_s: float) -> pb.Trace:
        self._enter(None, now_s)
        self.trace.decode_ms = (now_s - (self._first_token_s or now_s)) * 1000
        self.trace.total_ms = (now_s - self._started_s) * 1000
        return self.trace
