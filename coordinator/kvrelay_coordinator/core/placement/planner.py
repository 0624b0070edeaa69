"""Chooses the workers for one attempt: those that give the earliest first token, within the gap budget."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from kvrelay_common.faults import Fault, Reason
from kvrelay_coordinator.config import Route
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.placement.estimates import Estimates
from kvrelay_coordinator.core.placement.need import Need

# Below this, a handoff's round trips cost more than the pause that it spares other streams.
_MIN_HANDOFF_TOKENS = 128
_MAX_TRIES_PER_WORKER = 2
# A worker's streams count by the time that this much of the answer would take beside them.
_ANSWER_TOKENS = 64
# Roles are preferences. A prefill worker takes a stream once it would run there this many steps faster per token,
# and a decode worker takes a long prompt once that is sooner by this factor and this margin.
_ROLE_STEPS = 1.5
# A stream there also slows the prompts to come, which are taken to be like its own.
_ROLE_PROMPTS = 2.0
_ROLE_FACTOR, _ROLE_MARGIN_S = 1.1, 0.02


@dataclass(frozen=True)
class Policy:
    route: Route
    max_gap_s: float


@dataclass(frozen=True)
class Plan:
    decode: WorkerView
    prefill: WorkerView | None
    reason: str
    first_token_s: float
    stall_s: float
    # What the worker that evaluates the prompt is expected to find, here or at `source`.
    cached_tokens: int
    source: WorkerView | None
    # Why this is not the plan that a healthy cluster would have made.
    fallback: Fault | None = None
    # Should the prefill worker refuse, the decode worker can evaluate the prompt in the slot that it has leased.
    may_go_local: bool = True

    @property
    def reader(self) -> WorkerView:
        return self.prefill or self.decode


class Wait(Enum):
    FOR_ROOM = auto()
    FOR_WORKER = auto()
    # For room on the workers that a request names, which holds up no other request.
    FOR_NAMED = auto()


def plan(need: Need, workers: Sequence[WorkerView], policy: Policy, now_s: float) -> Plan | Wait:
    peers = [w for w in workers if w.ready and need.pin.reaches(w) and need.fingerprint in (None, w.fingerprint)]
    fitting = max(need.n_tokens, need.window_tokens)
    if not (able := [w for w in peers if need.pin.covers(w) and fitting <= w.report.context_tokens]):
        return Wait.FOR_WORKER
    if need.decode_worker:
        return _as_named(need, able, peers, Estimates(need, peers, policy.max_gap_s, now_s), now_s)
    # A worker that fails every attempt always has room, so it must not be preferred to waiting for another.
    able = [worker for worker in able if need.decode_failures[worker.address] < _MAX_TRIES_PER_WORKER] or able
    estimates = Estimates(need, peers, policy.max_gap_s, now_s)
    readers = [worker for worker in peers if need.can_read(worker)]
    readers = [worker for worker in readers if not _is_over_cap(need, worker, estimates)] or readers
    readers = [worker for worker in readers if not need.has_left(worker, now_s)] or readers
    if not readers:
        return Wait.FOR_WORKER
    willing = [w for w in able if w.role != "prefill" or (policy.route == "auto" and not w.report.pinned)]
    sound = [worker for worker in willing if now_s >= worker.backoff.until_s]
    if not (free := [w for w in sound or willing or able if w.has_room(need.decode_cells(w), now_s)]):
        return Wait.FOR_ROOM
    planner = _Planner(need, workers, readers, estimates, policy, now_s, any(w.role != "prefill" for w in able))
    if options := list(filter(None, map(planner.option, free))):
        best = min(options, key=lambda option: option[0])[1]
        return replace(best, reason="moved") if now_s < need.moving_until_s else best
    # No free decode worker can read the prompt or be handed it. So a worker that can read it answers too.
    capable = [w for w in able if need.can_read(w)]
    capable = [w for w in capable if not (w.role == "prefill" and w.report.pinned)] or capable  # a cap yields to a pin
    answering = [w for w in capable if w in readers] or capable
    if planner.handoff_may_come(free):
        return Wait.FOR_ROOM
    if roomy := [worker for worker in answering if worker.has_room(need.decode_cells(worker), now_s)]:
        return planner.local(min(roomy, key=lambda worker: estimates.reading(worker).seconds), "only_reader")
    return Wait.FOR_ROOM if answering else Wait.FOR_WORKER


def _as_named(
    need: Need, able: Sequence[WorkerView], peers: Sequence[WorkerView], estimates: Estimates, now_s: float
) -> Plan | Wait:
    name = need.decode_worker if need.local_only else need.prefill_worker or need.decode_worker
    decode = next((worker for worker in able if worker.id == need.decode_worker), None)
    reader = next((worker for worker in peers if worker.id == name and need.can_read(worker)), None)
    if decode is None or reader is None or not decode.takes_state_of(reader):
        return Wait.FOR_WORKER
    if not (decode.has_room(need.decode_cells(decode), now_s) and reader.has_room(need.prompt.n_tokens, now_s)):
        return Wait.FOR_NAMED
    reading, prefill = estimates.reading(reader), None if reader is decode else reader
    return Plan(decode, prefill, "named", reading.seconds, reading.stall_s, 0, None, may_go_local=prefill is None)


def _is_over_cap(need: Need, worker: WorkerView, estimates: Estimates) -> bool:
    cap = worker.report.max_prefill_tokens
    return bool(cap) and need.prompt.n_tokens - estimates.reading(worker).cached_tokens > cap


def _against_role(seconds: float) -> float:
    return seconds * _ROLE_FACTOR + _ROLE_MARGIN_S


class _Planner:
    def __init__(
        self,
        need: Need,
        workers: Sequence[WorkerView],
        readers: Sequence[WorkerView],
        estimates: Estimates,
        policy: Policy,
        now_s: float,
        has_decoders: bool,
    ) -> None:
        self._need, self._workers, self._estimates = need, workers, estimates
        self._policy, self._now_s, self._has_decoders = policy, now_s, has_decoders
        self._can_read = set(readers)
        self._sound_readers = [
            worker
            for worker in readers
            if (worker.role != "decode" or (policy.route == "auto" and not worker.report.pinned))
            and now_s >= worker.backoff.until_s
            and worker.address not in need.avoid_prefill
        ]
        self._readers = sorted(
            (worker for worker in self._sound_readers if worker.has_room(need.prompt.n_tokens, now_s)),
            key=lambda w: (
                w.address != need.resend_from,
                self._by_role(w, estimates.reading(w).seconds + estimates.reading(w).stall_s),
                w.slots_taken,
            ),
        )

    @staticmethod
    def _by_role(reader: WorkerView, seconds: float) -> float:
        return seconds if reader.role == "prefill" else _against_role(seconds)

    def handoff_may_come(self, decoders: Sequence[WorkerView]) -> bool:
        """A reader that is merely full could hand the prompt to one of them."""
        wanted = self._has_decoders and not self._need.local_only and self._policy.route != "local"
        return wanted and any(w.can_send_to(decode, self._now_s) for w in self._sound_readers for decode in decoders)

    def local(self, decode: WorkerView, reason: str, fallback: Fault | None = None) -> Plan:
        here = self._estimates.reading(decode)
        return Plan(decode, None, reason, here.seconds, here.stall_s, here.cached_tokens, here.source, fallback)

    def option(self, decode: WorkerView) -> tuple[tuple[float, ...], Plan] | None:
        """The best plan that decodes on this worker, after its rank."""
        need, pace = self._need, decode.pace
        chosen = self._plan_for(decode)
        if chosen.prefill is None and decode not in self._can_read:
            return None
        round_s = pace.round_s(decode.streams + 1)
        answer_s = _ANSWER_TOKENS * round_s
        if decode.role == "prefill":
            answer_s += _ANSWER_TOKENS * _ROLE_STEPS * pace.step_s + _ROLE_PROMPTS * pace.prefill_s(0, need.n_tokens)
        as_meant = chosen.reason in ("short_prompt", "cached") or (chosen.prefill and chosen.prefill.role == "prefill")
        prefill_s = chosen.first_token_s + chosen.stall_s
        rank = (
            need.decode_failures[decode.address],
            need.most_tokens > decode.report.context_tokens,
            self._policy.route == "remote" and chosen.prefill is None,
            round_s > self._policy.max_gap_s,
            decode.role == "prefill" and any(claim.unread for claim in decode.claims),  # its own work comes first
            (prefill_s if as_meant else _against_role(prefill_s)) + answer_s,
        )
        return rank, chosen

    def _plan_for(self, decode: WorkerView) -> Plan:
        need, estimates, route = self._need, self._estimates, self._policy.route
        here = estimates.reading(decode)
        local, reads = functools.partial(self.local, decode), decode in self._can_read
        if not self._has_decoders:
            detail = "no decode worker is ready, so a prefill worker answers"
            return local("no_decode_worker", Fault(Reason.DECODE_UNAVAILABLE, detail))
        if need.local_only or route == "local":
            return local("handoffs_failed" if need.local_only else "route_local")
        if decode.role == "prefill":
            return local("decode_workers_busier")
        if route == "auto" and reads and need.prompt.n_tokens - here.cached_tokens < _MIN_HANDOFF_TOKENS:
            return local("short_prompt" if need.prompt.n_tokens < _MIN_HANDOFF_TOKENS else "cached")
        reader = next((w for w in self._readers if w is not decode and w.can_send_to(decode, self._now_s)), None)
        if reader is None:
            return local("no_prefill_worker", self._why_no_reader(decode))
        handoff_s, there = estimates.handoff_s(reader, decode), estimates.reading(reader)
        bound = route == "remote" or (decode.role == "decode" and decode.report.pinned)
        local_cost_s = self._by_role(decode, here.seconds + here.stall_s)
        if reads and not bound and local_cost_s <= self._by_role(reader, handoff_s + there.stall_s):
            return local("local_is_sooner")
        reason = "route_remote" if route == "remote" else "pinned_roles" if bound else "handoff_is_sooner"
        if not reads:
            reason = "prefill_cap" if need.can_read(decode) else "needs_projector"
        elif reason == "handoff_is_sooner" and handoff_s >= here.seconds:
            reason = "spares_streams" if here.stall_s else "prefill_role"
        # Images are large, so they go to the one worker that is meant to read them.
        stand_in = reads and reader.fingerprint == decode.fingerprint and not need.projector
        return Plan(decode, reader, reason, handoff_s, there.stall_s, there.cached_tokens, there.source, None, stand_in)

    def _why_no_reader(self, decode: WorkerView) -> Fault | None:
        """None where the cluster is not meant to hand off, or is merely busy."""
        remote = self._policy.route == "remote"
        roles = ("prefill", "both") if remote else ("prefill",)
        senders = [worker for worker in self._workers if worker.role in roles and worker is not decode]
        if (
            not remote
            and senders
            and all(w.ready and w.report.max_prefill_tokens and w not in self._can_read for w in senders)
        ):
            return None  # as the operator asked
        partners = [worker for worker in senders if decode.takes_state_of(worker)]
        if any(self._need.has_left(worker, self._now_s) for worker in partners):
            return None
        if any(worker in self._sound_readers and worker.can_send_to(decode, self._now_s) for worker in partners):
            return Fault(Reason.PREFILL_BUSY, "every prefill worker is full") if remote else None
        if partners:
            return Fault(Reason.PREFILL_UNAVAILABLE, "every prefill worker is down, failing or too small")
        if any(worker.ready and (worker.model == decode.model or remote) for worker in senders):
            return Fault(Reason.FINGERPRINT_MISMATCH, "no prefill worker has this decode worker's fingerprint")
        return Fault(Reason.PREFILL_UNAVAILABLE, "the model has no prefill worker") if remote else None
