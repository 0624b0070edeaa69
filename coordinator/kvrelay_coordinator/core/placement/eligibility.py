"""Placement's first stage: which workers may serve a job.

These rules are never relaxed. A pinned role and a prefill cap each have one exception, for when no other worker could
do the work. That is judged on the whole fleet and never by its load: a job waits for a worker that is merely full.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from kvrelay.errors import ContextLengthError, InvalidRequestError
from kvrelay_coordinator.core.cluster.directory import Directory, Group
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.attempt import Side
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.lifecycle.history import History
from kvrelay_coordinator.core.placement.estimates import Estimates
from kvrelay_coordinator.core.placement.policy import SHORT_TOKENS, Policy


class _Objections(NamedTuple):
    """What speaks against decoding on a worker, gravest first. Only the workers with the slightest may decode."""

    avoided: bool = False
    pinned_to_prefill: bool = False
    out_of_role: bool = False
    backing_off: bool = False


def _is_pinned_to(role: str, worker: WorkerView) -> bool:
    return worker.role == role and worker.profile.pinned


class Eligibility:
    """The rules for one job at one moment. What a profile decides is asked once for each group of workers."""

    def __init__(
        self, demand: Demand, history: History, directory: Directory, estimates: Estimates, policy: Policy, now_s: float
    ) -> None:
        self.demand, self.history, self.estimates = demand, history, estimates
        self.policy, self.now_s = policy, now_s
        self.groups = [group for group in directory.groups() if self._has_weights(group[0])]
        self.decode_groups = [group for group in self.groups if self._suits_decode(group[0])]
        self.prefill_groups = [group for group in self.groups if demand.projector in ("", group[0].profile.projector)]
        self._decode_profiles = {group[0].profile for group in self.decode_groups}
        self._prefill_profiles = {group[0].profile for group in self.prefill_groups}
        hands_off = policy.hands_off and demand.may_hand_off and not history.handoffs_failed
        self._sending_groups = [g for g in self.prefill_groups if hands_off and self._takes_role("prefill", g[0])]
        self._sending_profiles = {group[0].profile for group in self._sending_groups}

    def _has_weights(self, worker: WorkerView) -> bool:
        demand, is_of_use = self.demand, worker.profile.pools == self.demand.pools
        return is_of_use and demand.binding.reaches(worker) and demand.fingerprint in (None, worker.fingerprint)

    def _suits_decode(self, worker: WorkerView) -> bool:
        return self.demand.binding.covers(worker) and self.demand.features <= worker.profile.features

    def _takes_role(self, role: str, worker: WorkerView) -> bool:
        return worker.role in (role, "both") or (self.policy.crosses_roles and not worker.profile.pinned)

    # What a worker is able to do.

    def can_decode(self, worker: WorkerView) -> bool:
        fits = self.demand.pools or self.demand.least_context_tokens <= worker.context_tokens
        return fits and worker.ready and worker.profile in self._decode_profiles

    def can_prefill(self, worker: WorkerView) -> bool:
        fits = self.demand.pools or self.demand.prompt.n_tokens <= worker.context_tokens
        return fits and worker.ready and worker.profile in self._prefill_profiles

    # What it is allowed to do.

    def may_decode(self, worker: WorkerView) -> bool:
        return self._objections(worker) == self._slightest_objections and self._can_answer(worker)

    def may_send(self, worker: WorkerView) -> bool:
        """Whether it may evaluate the prompt for another worker."""
        return self._can_send(worker) and not self.is_capped(worker)

    def may_prefill_locally(self, worker: WorkerView) -> bool:
        """Whether, as the decode worker, it may evaluate the prompt itself."""
        if not self.can_prefill(worker) or self.is_capped(worker):
            return False
        return not _is_pinned_to("decode", worker) or self.is_short(worker) or not self.has_sender(worker)

    def is_short(self, worker: WorkerView) -> bool:
        """Whether the worker has so little of the prompt left to evaluate that it does not count as prefill work."""
        return self.estimates.uncached_tokens(worker) < SHORT_TOKENS

    def is_capped(self, worker: WorkerView) -> bool:
        return self._is_over_cap(worker) and self._caps_hold

    # What the fleet has.

    @property
    def is_servable(self) -> bool:
        return self._slightest_objections is not None

    @cached_property
    def has_decode_role(self) -> bool:
        """Whether a worker that is meant to decode is up, fits the job, and has not kept failing it."""
        workers = (worker for group in self.decode_groups if group[0].role != "prefill" for worker in group)
        return any(self.can_decode(worker) and not self.history.avoids(Side.DECODE, worker) for worker in workers)

    def answering_groups(self) -> list[Group]:
        """The groups that may have a worker that `may_decode`."""
        slightest = self._slightest_objections
        return [g for g in self.decode_groups if slightest and self._role_objections(g[0]) <= slightest]

    @cached_property
    def sending_groups(self) -> list[Group]:
        """The groups that may have a worker that `may_send`."""
        return [group for group in self._sending_groups if not (self._is_all_over_cap(group) and self._caps_hold)]

    def has_sender(self, decode: WorkerView) -> bool:
        """Whether any worker may hand the prompt to this one, be it full or not."""
        workers = (worker for group in self.sending_groups if decode.takes_state_of(group[0]) for worker in group)
        return any(w is not decode and self.may_send(w) and w.can_send_to(decode, self.now_s) for w in workers)

    def _can_answer(self, worker: WorkerView) -> bool:
        """Whether it can decode, and has a way to come by the prompt's state."""
        if not self.can_decode(worker):
            return False
        if self.can_prefill(worker) and not self.is_capped(worker):
            return True
        return worker.role != "prefill" and self.has_sender(worker)

    def _can_send(self, worker: WorkerView) -> bool:
        is_trusted = self.now_s >= worker.backoff.until_s and not self.history.avoids(Side.PREFILL, worker)
        return is_trusted and worker.profile in self._sending_profiles and self.can_prefill(worker)

    def _role_objections(self, worker: WorkerView) -> _Objections:
        return _Objections(
            pinned_to_prefill=_is_pinned_to("prefill", worker), out_of_role=not self._takes_role("decode", worker)
        )

    def _objections(self, worker: WorkerView) -> _Objections:
        avoided, backing_off = self.history.avoids(Side.DECODE, worker), self.now_s < worker.backoff.until_s
        return self._role_objections(worker)._replace(avoided=avoided, backing_off=backing_off)

    @cached_property
    def _slightest_objections(self) -> _Objections | None:
        """None if no worker can answer."""
        found = []
        for group in self.decode_groups:
            for worker in filter(self._can_answer, group):
                found.append(self._objections(worker))
                if found[-1] == self._role_objections(worker):
                    break  # no other worker of the group can have slighter ones
        return min(found, default=None)

    def _is_over_cap(self, worker: WorkerView) -> bool:
        cap = worker.profile.max_prefill_tokens
        return bool(cap) and self.estimates.uncached_tokens(worker) > cap

    def _is_all_over_cap(self, group: Group) -> bool:
        return 0 < group[0].profile.max_prefill_tokens < self.estimates.least_uncached_tokens

    @cached_property
    def _caps_hold(self) -> bool:
        """Whether the job can be served with every worker within its cap."""
        workers = (worker for group in self.prefill_groups if not self._is_all_over_cap(group) for worker in group)
        return any(self.can_prefill(w) and not self._is_over_cap(w) and any(self._takers(w)) for w in workers)

    def _takers(self, prefill: WorkerView) -> Iterator[WorkerView]:
        """The workers that could decode from this one's prefill, itself included."""
        stands_in = not (_is_pinned_to("prefill", prefill) and self.has_decode_role)
        if stands_in and self.can_decode(prefill) and not self.history.avoids(Side.DECODE, prefill):
            yield prefill
        if self._can_send(prefill):
            groups = (g for g in self.decode_groups if g[0].role != "prefill" and g[0].takes_state_of(prefill))
            for worker in (worker for group in groups for worker in group if worker is not prefill):
                is_usable = self.can_decode(worker) and not self.history.avoids(Side.DECODE, worker)
                if is_usable and prefill.can_send_to(worker, self.now_s):
                    yield worker


def check_servable(demand: Demand, workers: Sequence[WorkerView]) -> None:
    """Where only some workers may serve a job, refuses it if it would wait for them in vain."""
    prefill_id, n_prompt = demand.prefill_worker or demand.decode_worker, demand.prompt.n_tokens
    for worker in (w for w in workers if w.id in (prefill_id, demand.decode_worker)) if prefill_id else ():
        field = "decode_worker" if worker.id == demand.decode_worker else "prefill_worker"
        if worker.id == prefill_id and demand.projector not in ("", worker.profile.projector):
            raise InvalidRequestError(f"{prefill_id} lacks the projector for this request's images", field=field)
        wanted = demand.least_context_tokens if field == "decode_worker" else n_prompt
        if wanted > (most := worker.context_tokens):
            message = f"the request needs {wanted} tokens, but {worker.id} holds {most}"
            raise ContextLengthError(message, field=field, prompt_tokens=wanted, context_tokens=most)
    if demand.projector:
        seeing = [w for w in workers if demand.binding.reaches(w) and w.profile.projector == demand.projector]
        if seeing and n_prompt > (most := max(worker.context_tokens for worker in seeing)):
            raise ContextLengthError(
                f"the prompt has {n_prompt} tokens, but the workers that read images hold at most {most}",
                field="messages",
                prompt_tokens=n_prompt,
                context_tokens=most,
            )
    if demand.features:
        serving = [w for w in workers if demand.binding.covers(w) and demand.decode_worker in ("", w.id)]
        if serving and not any(demand.features <= worker.profile.features for worker in serving):
            model = demand.binding.model
            raise InvalidRequestError(f"the workers of {model} are too old for some of this request's settings")
