"""Placement's second stage: the eligible workers that have room, in pairs. In a large fleet, a sample of them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from kvrelay_coordinator.core.cluster.directory import Directory, Group
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.placement.eligibility import Eligibility
from kvrelay_coordinator.core.placement.estimates import SMALL_FLEET
from kvrelay_coordinator.core.placement.policy import Candidate, against_role

# For each side. The best of a few random workers is nearly as good as the best of all.
_SAMPLE_WORKERS = 6
# Work that is less urgent than the default leaves one slot free on a worker that has at least so many.
_SLOTS_TO_SPARE_ONE = 4


class Room:
    """Where there is room for one job. There is none on a worker that a job ahead of it is waiting for."""

    def __init__(self, rules: Eligibility, ahead: Sequence["Room"] = (), *, is_overdue: bool = False) -> None:
        self.rules, self._ahead = rules, tuple(ahead)
        self._spares_a_slot = rules.demand.priority > 0 and not is_overdue
        # Less urgent jobs may be parked for this one.
        self.priority = rules.demand.priority
        # Set once the job has looked for candidates: whether any of its decode workers had room.
        self.has_decode_worker = False

    def to_decode(self, worker: WorkerView) -> bool:
        return len(worker.claims) < worker.open_slots and self._fits_stream(worker) and not self._is_awaited(worker)

    def to_prefill(self, worker: WorkerView) -> bool:
        return self._fits_prompt(worker) and not self._is_awaited(worker)

    def has_left(self, worker: WorkerView) -> bool:
        """Whether the job's prefill is just moving away from this worker."""
        history = self.rules.history
        return worker.address == history.moved_from and self.rules.now_s < history.moving_until_s

    def awaits(self, worker: WorkerView) -> bool:
        """Whether this job, which found no candidate, is waiting for room on the worker.

        Later jobs must leave such a worker alone, or a stream of small ones could keep a large one out for ever.
        """
        rules = self.rules
        would_decode = not self._fits_stream(worker) and rules.may_decode(worker)
        if not self.has_decode_worker:
            return would_decode
        would_send = not self._fits_prompt(worker) and rules.may_send(worker)
        return would_send or (would_decode and rules.may_prefill_locally(worker))

    def could_be_made_on(self, worker: WorkerView, priority: int) -> bool:
        """Whether the job lacks room on a worker that it waits for, and would have it once others had been parked.

        Those are the less urgent jobs, or with the job's own `priority` its equals as well.
        """
        if not self.awaits(worker) or self._is_awaited(worker):
            return False
        cells = self._stream_cells(worker) if self.rules.may_decode(worker) else self._prompt_cells()
        least_parked = min(priority, self.priority + 1)
        staying = [claim for claim in worker.claims if claim.priority < least_parked]
        spare_slots = self._spare_slots(worker)
        return not worker.fits(cells, worker.claims, spare_slots) and worker.fits(cells, staying, spare_slots)

    def _stream_cells(self, worker: WorkerView) -> int:
        return 0 if self.rules.demand.pools else self.rules.demand.decode_cells(worker)

    def _prompt_cells(self) -> int:
        return 0 if self.rules.demand.pools else self.rules.demand.prompt.n_tokens

    def _spare_slots(self, worker: WorkerView) -> int:
        return int(self._spares_a_slot and worker.open_slots >= _SLOTS_TO_SPARE_ONE)

    def _fits_stream(self, worker: WorkerView) -> bool:
        return worker.has_room(self._stream_cells(worker), self.rules.now_s, self._spare_slots(worker))

    def _fits_prompt(self, worker: WorkerView) -> bool:
        return worker.has_room(self._prompt_cells(), self.rules.now_s, self._spare_slots(worker))

    def _is_awaited(self, worker: WorkerView) -> bool:
        return any(other.awaits(worker) for other in self._ahead)


def find_candidates(rules: Eligibility, room: Room, directory: Directory, start: float) -> list[Candidate]:
    """For each decode worker, its own prefill and a handoff from the best sender, as far as they are allowed.

    `start` is a random share from 0 to 1: how far into each group the sample begins.
    """
    known = [*rules.estimates.holders, *directory.find([rules.history.resend_from])]

    def sample(groups: Sequence[Group], wanted: Callable[[WorkerView], bool]) -> list[WorkerView]:
        if len(directory.views) <= SMALL_FLEET:
            return list(filter(wanted, directory.views))
        found = list(filter(wanted, known))
        # Every group has its share, so that a few workers of a rare kind are not missed among many others.
        for group in groups:
            share = math.ceil(_SAMPLE_WORKERS / len(groups))
            found += itertools.islice(filter(wanted, _rotated(group, start)), share)
        return list(dict.fromkeys(found))

    decoders = sample(rules.answering_groups(), lambda w: room.to_decode(w) and rules.may_decode(w))
    if not decoders:
        return []
    room.has_decode_worker = True
    senders = sample(rules.sending_groups, lambda w: room.to_prefill(w) and rules.may_send(w) and not room.has_left(w))
    senders.sort(key=lambda worker: _sender_order(rules, worker))
    return [candidate for decode in decoders for candidate in _ways_to(decode, senders, rules, room)]


def _rotated(group: Group, start: float) -> Iterator[WorkerView]:
    first = int(start * len(group))
    return (group[index] for index in range(first - len(group), first))


def _sender_order(rules: Eligibility, worker: WorkerView) -> tuple[bool, float, int]:
    cost_s = sum(rules.estimates.prefill_cost_s(worker))
    has_state = worker.address == rules.history.resend_from
    return not has_state, cost_s if worker.role == "prefill" else against_role(cost_s), worker.slots_taken


def _ways_to(decode: WorkerView, senders: Sequence[WorkerView], rules: Eligibility, room: Room) -> Iterator[Candidate]:
    load = rules.estimates.load(decode)

    def candidate(prefill: WorkerView, is_short: bool) -> Candidate:
        _, stall_s = rules.estimates.prefill_cost_s(prefill)
        return Candidate(prefill, decode, rules.estimates.first_token_s(prefill, decode), stall_s, load, is_short)

    if rules.may_prefill_locally(decode) and not room.has_left(decode):
        is_short = rules.is_short(decode)
        yield candidate(decode, is_short)
        if is_short and not rules.policy.hands_off_short:
            return
    sender = next((w for w in senders if w is not decode and w.can_send_to(decode, rules.now_s)), None)
    if sender and decode.role != "prefill":
        yield candidate(sender, False)
