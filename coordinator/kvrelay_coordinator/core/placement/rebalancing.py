"""Decides when running work moves: a prefill to a worker that has run out of prompts, a stream to where it costs less.

One rule for streams evens out load, clears a worker for a long prompt, and splits unequal machines by phase. A move
must lower the two workers' joint cost by more than its own, so no move is undone while the load stays as it is.
"""

import functools
import itertools
import random
from collections.abc import Callable, Iterable, Reversible
from dataclasses import replace

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.plan import Plan
from kvrelay_coordinator.core.placement.candidates import Room
from kvrelay_coordinator.core.placement.estimates import SMALL_FLEET
from kvrelay_coordinator.core.placement.load import ANSWER_TOKENS, Load
from kvrelay_coordinator.core.placement.planner import Planner
from kvrelay_coordinator.core.placement.policy import Policy
from kvrelay_coordinator.core.placement.tickets import Placement

# A prefill's move loses the chunk that is under way, so it has to gain this much, and this share of the time left.
_MIN_PREFILL_GAIN_S, _MIN_PREFILL_SHARE = 0.7, 0.3
_PREFILLS_TRIED = 4
# A stream's move has to gain this much beyond what its transfer costs the two workers.
_MIN_STREAM_GAIN_S = 0.3
# A stream stays this long where a move has left it.
_SETTLE_S = 2.0
# One with fewer tokens to come would end before it had gained anything.
_MIN_TOKENS_TO_COME = 12
# At each look, so many workers are weighed as senders, each against so many receivers.
_SENDERS, _RECEIVERS = 4, 4

Loads = Callable[[WorkerView], Load]


def _can_move(worker: WorkerView) -> bool:
    return wpb.FEATURE_MOVES in worker.profile.features


def _may_move_prefill(placement: Placement) -> bool:
    ticket = placement.ticket
    return placement.is_interruptible and not ticket.history.moved_from and not ticket.demand.accepted_tokens


def _transfer_s(placement: Placement, target: WorkerView) -> float:
    source, prompt = placement.plan.decode, placement.ticket.demand.prompt
    missing = placement.decode_claim.cells - target.index.cached_tokens(prompt.under(target.fingerprint))
    return source.pace.state_bytes(missing) / source.link_bytes_per_s(target)


class Rebalancer:
    """Knows the streams that can move, by their worker. A look costs the same however large the fleet is."""

    def __init__(self, directory: Directory, policy: Policy, planner: Planner) -> None:
        self._directory, self._policy, self._planner = directory, policy, planner
        self._random = random.Random(0)
        # The worker that was weighed longest ago comes first.
        self._streams: dict[WorkerView, dict[Placement, None]] = {}
        # The streams whose workers have asked them to leave, and those that are on their way.
        self._leaving: dict[Placement, None] = {}
        self._moving: dict[Placement, tuple[WorkerView, WorkerView]] = {}

    @property
    def has_streams(self) -> bool:
        return bool(self._streams) and len(self._directory.views) > 1

    def add(self, placement: Placement) -> None:
        """Notes a stream that has begun to run on its decode worker."""
        if placement.stream_movable and _can_move(placement.plan.decode) and not placement.ticket.demand.decode_worker:
            self._streams.setdefault(placement.plan.decode, {})[placement] = None

    def remove(self, placement: Placement) -> None:
        self._leaving.pop(placement, None)
        self._moving.pop(placement, None)
        streams = self._streams.get(placement.plan.decode, {})
        streams.pop(placement, None)
        if not streams:
            self._streams.pop(placement.plan.decode, None)

    def must_leave(self, placement: Placement) -> None:
        """From now on the stream goes to any worker that has room, whether or not that pays."""
        if placement in self._streams.get(placement.plan.decode, ()):
            self._leaving[placement] = None

    def move_ended(self, placement: Placement, now_s: float, *, moved: bool) -> None:
        if (target := placement.target) is None:
            return
        link, is_leaving = placement.plan.decode.link_to(target), placement in self._leaving
        self.remove(placement)
        placement.end_move(moved=moved)
        placement.settled_s = now_s
        self.add(placement)
        if moved:
            link.succeeded()
        elif placement.stream_movable:
            link.failed(now_s)
            if is_leaving:
                self.must_leave(placement)

    def prefill_to_move(self, prefilling: Reversible[Placement], now_s: float) -> Placement | None:
        """A prefill that would end much sooner on a worker that has run out of prompts since it was planned."""
        if self._policy.rebalances:
            for placement in itertools.islice(filter(_may_move_prefill, reversed(prefilling)), _PREFILLS_TRIED):
                if self._prefill_gains(placement, now_s):
                    placement.is_interruptible = False
                    return placement
        return None

    def evacuate(self, now_s: float) -> list[Placement]:
        """Begins to move the streams that have to leave, as far as there is room, and returns them."""
        begun = []
        for placement in self._leaving:
            if placement.target is None and placement.is_interruptible:
                receivers = self._receivers(placement, self._directory.views, now_s)
                costs_s = {w: Load.of(w, self._policy.budget).stream_cost_s() for w in itertools.islice(receivers, 16)}
                if not costs_s:
                    break  # the others will hardly fare better
                begun.append(self._begin(placement, min(costs_s, key=costs_s.__getitem__)))
        return begun

    def move_streams(self, now_s: float) -> list[Placement]:
        """Begins the moves that pay, and returns their streams. No worker takes part in two of these at a time."""
        if not (self._policy.rebalances and self.has_streams):
            return []
        load_of: Loads = functools.cache(lambda worker: Load.of(worker, self._policy.budget))
        busy, begun = {worker for pair in self._moving.values() for worker in pair}, []
        for source in list(itertools.islice(self._streams, _SENDERS)):
            self._streams[source] = self._streams.pop(source)
            if source not in busy and (found := self._best_move(source, busy, load_of, now_s)):
                begun.append(self._begin(*found))
                busy |= {source, found[1]}
        return begun

    def _begin(self, placement: Placement, target: WorkerView) -> Placement:
        self._moving[placement] = placement.plan.decode, target
        placement.begin_move(target)
        return placement

    def _best_move(
        self, source: WorkerView, busy: set[WorkerView], load_of: Loads, now_s: float
    ) -> tuple[Placement, WorkerView] | None:
        def is_free_to_go(placement: Placement) -> bool:
            is_settled = now_s - placement.settled_s >= _SETTLE_S
            return is_settled and placement.is_interruptible and placement.tokens_to_come >= _MIN_TOKENS_TO_COME

        def gain_s(target: WorkerView) -> float:
            there = load_of(target)
            # The streams that are on their way there will have come before this one has gained much.
            streams = there.streams + (0 if there.prompts_s else there.coming)
            return saved_s - (there.cost_s(streams + 1) - there.cost_s(streams)) - _MIN_STREAM_GAIN_S

        here = load_of(source)
        saved_s = here.cost_s(here.streams) - here.cost_s(here.streams - 1) if here.streams else 0.0
        if saved_s <= _MIN_STREAM_GAIN_S:
            return None
        views = self._directory.views
        sample = views if len(views) <= SMALL_FLEET else self._random.sample(views, _RECEIVERS)
        equals = [w for w in sample if w is not source and w not in busy and w.fingerprint == source.fingerprint]
        if not (gains_s := {target: each_s for target in equals if (each_s := gain_s(target)) > 0}):
            return None
        # A stream that is sure to end soon is worth less, and one with much state costs more.
        placement = min(
            filter(is_free_to_go, self._streams[source]),
            key=lambda each: each.decode_claim.cells / min(each.tokens_to_come, ANSWER_TOKENS),
            default=None,
        )
        if placement is None:
            return None
        for target in self._receivers(placement, sorted(gains_s, key=gains_s.__getitem__, reverse=True), now_s):
            if gains_s[target] > _transfer_s(placement, target):
                return placement, target
        return None

    def _receivers(self, placement: Placement, workers: Iterable[WorkerView], now_s: float) -> Iterable[WorkerView]:
        """Those of the workers that may take the stream with its state, and have room for it."""
        source, ticket = placement.plan.decode, placement.ticket
        demand = replace(ticket.demand, accepted_tokens=placement.accepted_tokens)
        room = Room(self._planner.rules(demand, ticket.history, {}, now_s))
        for worker in workers:
            is_equal = worker is not source and worker.fingerprint == source.fingerprint and _can_move(worker)
            fits = worker.context_tokens >= min(demand.most_tokens, source.context_tokens)
            is_linked = not source.is_backing_off(worker, now_s)
            if is_equal and fits and is_linked and room.to_decode(worker) and room.rules.may_decode(worker):
                yield worker

    def _prefill_gains(self, placement: Placement, now_s: float) -> bool:
        ticket, prefill = placement.ticket, placement.plan.prefill
        if placement.done_tokens == placement.n_prompt:
            return False
        placement.unclaim()
        load = Load.of(prefill, self._policy.budget, placement.priority)
        staying_s = sum(load.prefill_cost_s(placement.done_tokens, placement.n_prompt))
        is_long = staying_s > _MIN_PREFILL_GAIN_S
        other = self._planner.plan(ticket.demand, ticket.history, ticket.warm, now_s) if is_long else None
        placement.claim()
        if not isinstance(other, Plan) or other.prefill is prefill or any(c.unread for c in other.prefill.claims):
            return False
        gain_s = staying_s - other.first_token_s - other.stall_s
        return gain_s > max(_MIN_PREFILL_GAIN_S, _MIN_PREFILL_SHARE * staying_s)
