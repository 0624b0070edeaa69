"""Builds a job's trace, and the timeline of its phases, from what its workers report."""

from blake3 import blake3

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault
from kvrelay_coordinator.core.lifecycle.attempt import Side
from kvrelay_coordinator.core.lifecycle.plan import Plan
from kvrelay_coordinator.core.lifecycle.timeline import Timeline

MAX_FALLBACKS = 64


class Tracer:
    """One job's counts and times, over all its attempts. The trace has its times once the job is finished."""

    def __init__(self, n_prompt: int, timeline: Timeline) -> None:
        """`timeline` is the request's, which the job shares until it joins the queue."""
        self.trace, self.timeline = pb.Trace(prompt_tokens=n_prompt), timeline
        self.finished_s: float | None = None
        self.n_generated = 0
        self.max_produced_gap_s = 0.0
        # When each of the trace's fallbacks came.
        self.fallbacks_s: list[float] = []
        # The ids of all that an attempt was granted on, in order.
        self.workers: dict[str, None] = {}
        self._n_prompt = n_prompt
        self._cached_known = False
        self._progress: dict[Side, wpb.PrefillProgress] = {}

    @property
    def is_finished(self) -> bool:
        return self.finished_s is not None

    def admitted(self, now_s: float) -> None:
        self.timeline = self.timeline.fork()
        self.queued(now_s)

    def queued(self, now_s: float) -> None:
        self.timeline.enter("queue", "", now_s)

    def granted(self, plan: Plan, n_prompt: int, now_s: float) -> None:
        """Starts an attempt. `n_prompt` is the length of its prompt, which a window may have cut."""
        trace, self._n_prompt = self.trace, n_prompt
        trace.attempts += 1
        trace.planned_ms = plan.first_token_s * 1000
        trace.mixed_weights |= plan.prefill.weights != plan.decode.weights
        trace.ClearField("receipt")
        self._progress = {side: wpb.PrefillProgress() for side in Side}
        self.routed(plan, now_s)

    def routed(self, plan: Plan, now_s: float) -> None:
        """Starts the prefill, on the plan's worker."""
        trace = self.trace
        trace.route, trace.route_reason = "remote" if plan.hands_off else "local", plan.reason
        trace.prefill_worker, trace.decode_worker = plan.prefill.id, plan.decode.id
        self.workers.update(dict.fromkeys((plan.prefill.id, plan.decode.id)))
        self.timeline.enter("prefill", plan.prefill.id, now_s)

    def fallback(self, fault: Fault, worker: str, now_s: float) -> None:
        trace = self.trace
        trace.fallback_reason = trace.fallback_reason or fault.reason
        if len(trace.fallbacks) < MAX_FALLBACKS:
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
        if done_tokens == self._n_prompt and side is Side.PREFILL and self.timeline.phase == "prefill":
            self.timeline.enter("transfer", trace.decode_worker, now_s)
        return done_tokens

    def sent(self, sent: wpb.Sent) -> None:
        self.trace.state_bytes += sent.state_bytes
        self.trace.wire_bytes += sent.wire_bytes

    def verified(self, receipt: wpb.Receipt, now_s: float) -> None:
        """Starts the decode, from state that came from another worker."""
        state = receipt.state
        self.timeline.enter("decode", self.trace.decode_worker, now_s)
        self.trace.receipt.CopyFrom(
            pb.VerifiedReceipt(
                n_tokens=state.n_tokens,
                next_pos=state.next_pos,
                sections=len(state.digests),
                last_page_key=state.last_page_key.hex(),
                digest=blake3(b"".join(state.digests)).hexdigest(16),
            )
        )

    def moved(self, worker: str, receipt: wpb.Receipt, now_s: float) -> None:
        """Goes on with the decode, on the worker that the stream has moved to."""
        self.trace.moves += 1
        self.trace.decode_worker, self.workers[worker] = worker, None
        self._progress[Side.DECODE] = wpb.PrefillProgress()
        self.verified(receipt, now_s)

    def speculated(self, token: wpb.Token) -> None:
        self.trace.drafted += token.drafted
        self.trace.accepted += token.accepted

    def first_token(self, now_s: float) -> None:
        """Notes an attempt's first token. The trace keeps the time of the earliest."""
        self.timeline.enter("decode", self.trace.decode_worker, now_s)
        self.trace.first_token_ms = self.trace.first_token_ms or (now_s - self.timeline.started_s) * 1000

    def finished(self, now_s: float) -> pb.Trace:
        self.finished_s = now_s
        for name, spent_ms in self.timeline.spent_ms(now_s).items():
            setattr(self.trace, name, spent_ms)
        self.trace.total_ms = (now_s - self.timeline.started_s) * 1000
        self.trace.max_produced_gap_ms = self.max_produced_gap_s * 1000
        return self.trace
