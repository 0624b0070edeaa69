"""Chooses the workers for one attempt."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from kvrelay_common.faults import Fault, Reason
from kvrelay_common.limits import cells_to_admit
from kvrelay_coordinator.config import Route
from kvrelay_coordinator.core.catalog import Pin
from kvrelay_coordinator.core.prompt import PromptKeys
from kvrelay_coordinator.core.workers import WorkerView

# Below this, a handoff's round trips cost more than the pause that it spares other streams.
_MIN_HANDOFF_TOKENS = 128
# One more stream on a worker weighs as much as this many prompt tokens that it lacks.
_STREAM_TOKENS = 256


@dataclass
class Need:
    """One choice's demand, and what its earlier attempts have taught."""

    pin: Pin
    prompt: PromptKeys
    max_tokens: int
    accepted_tokens: int = 0
    cold: bool = False
    local_only: bool = False
    fingerprint: bytes | None = None
    resend_from: str | None = None
    # Addresses, avoided while there is another worker.
    avoid_decode: set[str] = field(default_factory=set)
    avoid_prefill: set[str] = field(default_factory=set)
    # Tokens that a worker has just computed for another request, and may not have reported yet.
    warm: dict[str, int] = field(default_factory=dict)

    @property
    def n_tokens(self) -> int:
        return self.prompt.n_tokens + self.accepted_tokens

    def decode_cells(self, worker: WorkerView) -> int:
        return cells_to_admit(self.n_tokens, self.max_tokens - self.accepted_tokens, worker.report.context_tokens)

    def uncached_tokens(self, worker: WorkerView) -> int:
        if self.cold:
            return self.prompt.n_tokens
        indexed = worker.index.cached_tokens(self.prompt.under(worker.fingerprint))
        return max(self.prompt.n_tokens - max(indexed, self.warm.get(worker.address, 0)), 0)


@dataclass(frozen=True)
class Plan:
    decode: WorkerView
    prefill: WorkerView | None
    reason: str
    # Why this is not the plan that a healthy cluster would have made.
    fallback: Fault | None = None
    # A worker from whose cache the one that evaluates the prompt may pull.
    source: WorkerView | None = None


class Wait(Enum):
    FOR_ROOM = auto()
    FOR_WORKER = auto()


def plan(need: Need, workers: Sequence[WorkerView], route: Route, now_s: float) -> Plan | Wait:
    chosen = _choose(need, workers, route, now_s)
    if isinstance(chosen, Wait):
        return chosen
    reader = chosen.prefill or chosen.decode
    peers = [worker for worker in workers if worker is not reader and worker.can_send_to(reader, now_s)]
    source = min(peers, key=need.uncached_tokens, default=None)
    better = (
        source is not None and 0 < need.uncached_tokens(reader) >= need.uncached_tokens(source) < need.prompt.n_tokens
    )
    return replace(chosen, source=source) if better else chosen


def _choose(need: Need, workers: Sequence[WorkerView], route: Route, now_s: float) -> Plan | Wait:
    able = [w for w in workers if w.ready and need.pin.covers(w) and need.n_tokens <= w.report.context_tokens]
    able = [worker for worker in able if need.fingerprint in (None, worker.fingerprint)]
    if not able:
        return Wait.FOR_WORKER
    decoders = [worker for worker in able if worker.role != "prefill"]
    sound = [worker for worker in decoders if now_s >= worker.backoff.until_s]
    free = [worker for worker in sound or decoders or able if worker.has_room(need.decode_cells(worker), now_s)]
    if not free:
        return Wait.FOR_ROOM
    senders = {worker.fingerprint for worker in workers if worker.ready and worker.role != "decode"}

    def cost(worker: WorkerView) -> tuple[bool, bool, bool, int]:
        too_small = need.prompt.n_tokens + need.max_tokens > worker.report.context_tokens
        no_sender = route == "remote" and worker.fingerprint not in senders
        load = worker.slots_taken * _STREAM_TOKENS + worker.tokens_to_prefill + need.uncached_tokens(worker)
        return worker.address in need.avoid_decode, too_small, no_sender, load

    decode = min(free, key=cost)
    if not decoders:
        fault = Fault(Reason.DECODE_UNAVAILABLE, "no decode worker is ready, so a prefill worker answers")
        return Plan(decode, None, "no_decode_worker", fault)
    if need.local_only:
        return Plan(decode, None, "handoffs_failed")
    if route == "local":
        return Plan(decode, None, "route_local")
    if route == "auto" and need.uncached_tokens(decode) < _MIN_HANDOFF_TOKENS:
        return Plan(decode, None, "short_prompt" if need.prompt.n_tokens < _MIN_HANDOFF_TOKENS else "cached")
    return _with_prefill(need, decode, workers, route, now_s)


def _with_prefill(need: Need, decode: WorkerView, workers: Sequence[WorkerView], route: Route, now_s: float) -> Plan:
    roles = ("prefill", "both") if route == "remote" else ("prefill",)
    senders = [worker for worker in workers if worker.role in roles and worker is not decode]
    partners = [worker for worker in senders if worker.fingerprint == decode.fingerprint]
    if not partners:
        if any(worker.ready and (worker.model == decode.model or route == "remote") for worker in senders):
            fault = Fault(Reason.FINGERPRINT_MISMATCH, "no prefill worker has this decode worker's fingerprint")
            return Plan(decode, None, "no_prefill_worker", fault)
        unmet = Fault(Reason.PREFILL_UNAVAILABLE, "the model has no prefill worker") if route == "remote" else None
        return Plan(decode, None, "no_prefill_worker", unmet)

    def usable(worker: WorkerView) -> bool:
        link = worker.link_backoffs.get(decode.address)
        backed_off = now_s < max(worker.backoff.until_s, link.until_s if link else 0)
        fits = need.prompt.n_tokens <= worker.report.context_tokens
        return worker.ready and fits and not backed_off and worker.address not in need.avoid_prefill

    if not (usable_partners := [worker for worker in partners if usable(worker)]):
        fault = Fault(Reason.PREFILL_UNAVAILABLE, "every prefill worker is down, failing or too small")
        return Plan(decode, None, "no_prefill_worker", fault)
    if not (free := [worker for worker in usable_partners if worker.has_room(need.prompt.n_tokens, now_s)]):
        return Plan(decode, None, "no_prefill_worker", Fault(Reason.PREFILL_BUSY, "every prefill worker is full"))
    prefill = min(
        free,
        key=lambda w: (w.address != need.resend_from, w.tokens_to_prefill + need.uncached_tokens(w), w.slots_taken),
    )
    return Plan(decode, prefill, "route_remote" if route == "remote" else "long_prompt")
