"""Decides which host is asked for which model. The host itself decides what to unload for it, and when.

A choice follows from the hosts' reports, and ties are broken by a hash. So coordinators that know nothing of each other
ask the same host, and a model is loaded once.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import NamedTuple

from kvrelay.v1 import host_pb2 as hpb
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.hosts import HostView
from kvrelay_coordinator.core.cluster.workers import WorkerView

# How long a host may take to make room, before one that has room is asked in its place.
PATIENCE_S = 3.0
# A model gets a further replica once its jobs have queued for this long, and for as long as loading it takes.
BACKLOG_S = 2.0
# A queue that empties for less than this has not cleared.
_LULL_S = 0.5

# By host, and then by model.
Wants = dict[HostView, dict[str, hpb.Want]]


@dataclass
class Need:
    """What this coordinator's requests ask of one model."""

    # Jobs without a slot.
    n_waiting: int = 0
    # Those that requests are bound to.
    weights: set[str] = field(default_factory=set)


class Standing(IntEnum):
    """How near a host is to having a model. Lower is nearer."""

    LOADED = auto()
    LOADING = auto()
    MAKING_ROOM = auto()
    HAS_ROOM = auto()
    HAS_IDLE_MODEL = auto()
    STILL_MAKING_ROOM = auto()
    BUSY = auto()


class Rank(NamedTuple):
    """A host's claim to load a model. The least wins."""

    standing: Standing
    # What the host gives up, which each standing measures in its own way.
    cost: int
    # The model's disk cache may be there.
    is_new_here: bool
    lot: bytes


class _Backlog(NamedTuple):
    since_s: float
    last_s: float
    n_workers: int


class Loader:
    """Turns needs into wants. `loading` and `failures` hold what the last decision found."""

    def __init__(self, hosts: Sequence[HostView], directory: Directory) -> None:
        self._hosts, self._directory = hosts, directory
        # The models that jobs wait for and a host is getting, with how much of each is loaded.
        self.loading: dict[str, float] = {}
        # Those that jobs wait for and no host can load, with the reason.
        self.failures: dict[str, str] = {}
        self._queued_since_s: dict[tuple[HostView, str], float] = {}
        self._backlogs: dict[str, _Backlog] = {}
        # The room that this decision has spoken for, which no report shows yet.
        self._taken: Counter[HostView] = Counter()

    def decide(self, needs: Mapping[str, Need], now_s: float) -> Wants:
        """All that is wanted of each host. Models that come earlier in `needs` get the first pick."""
        self._start(now_s)
        self.note_pooled_loads()
        wants: Wants = {host: {} for host in self._hosts}
        workers = {model: [view for view in self._directory.views if view.model == model] for model in needs}
        serving = {model: [view for view in views if view.is_open] for model, views in workers.items()}
        lacking = [model for model, need in needs.items() if need.n_waiting and self._lacks(model, serving[model])]
        for model, need in needs.items():
            self._keep(model, need, workers[model], wants)
        for model in lacking:
            if host := self._choose(model, self._decoding(model), needs, now_s):
                self._want(wants, host, model).need = hpb.Want.NEED_WAITING
                offer = host.models[model]
                self.loading[model] = 1.0 if offer.status == "loaded" else offer.progress
            elif not any(view.ready for view in workers[model]) and (failure := self._failure(model)):
                self.failures[model] = failure
        self._note_backlogs({m: len(serving[m]) for m in needs if needs[m].n_waiting and m not in lacking}, now_s)
        for model in (model for model in needs if serving[model] and model not in lacking):
            if host := self._choose(
                model, self._for_spare(model, serving[model], wants, now_s), needs, now_s, spare=True
            ):
                self._want(wants, host, model).need = hpb.Want.NEED_SPARE
        return wants

    def note_pooled_loads(self) -> None:
        """Starts `loading` afresh, with the models whose only workers are loading them again on their lenders."""
        views = self._directory.views
        loads = {view.model: view.pooled_load for view in views if view.model and view.state == "loading"}
        served = {view.model for view in views if view.is_open} if loads else set()
        self.loading = {model: share for model, share in loads.items() if share is not None and model not in served}
        self.failures = {}

    def nearest(self, model: str, hosts: Sequence[HostView], now_s: float) -> HostView | None:
        """The host for an operator's load. One where the model has failed comes last."""
        self._start(now_s)
        offering = [host for host in hosts if host.ready and host.offer(model)]
        decoding = [host for host in self._decoding(model) if host in offering] or offering
        return self._choose(model, decoding, (), now_s) or min(decoding, key=lambda h: _lot(h, model), default=None)

    def _start(self, now_s: float) -> None:
        self._taken.clear()
        queued = [(host, offer.name) for host in self._hosts for offer in host.offers if offer.queued]
        self._queued_since_s = {each: self._queued_since_s.get(each, now_s) for each in queued}

    @staticmethod
    def _want(wants: Wants, host: HostView, model: str) -> hpb.Want:
        return wants[host].setdefault(model, hpb.Want(model=model))

    def _offering(self, model: str) -> list[HostView]:
        return [host for host in self._hosts if host.ready and host.offer(model)]

    def _decoding(self, model: str) -> list[HostView]:
        """The hosts whose worker for the model would decode, or all that offer it if none would."""
        offering = self._offering(model)
        return [host for host in offering if host.models[model].role != "prefill"] or offering

    def _lacks(self, model: str, serving: Sequence[WorkerView]) -> bool:
        """Whether the model has no worker, or only prefill workers while a host could give it another kind."""
        if any(view.role != "prefill" for view in serving):
            return False
        return not serving or any(host.models[model].role != "prefill" for host in self._offering(model))

    def _workers_on(self, host: HostView, model: str) -> list[WorkerView]:
        hosted = host.models.get(model)
        return self._directory.find(map(host.address_of, hosted.workers)) if hosted else []

    def _keep(self, model: str, need: Need, workers: Sequence[WorkerView], wants: Wants) -> None:
        """Marks the model as in use, and holds its weights, where its jobs run; or everywhere if none runs yet."""
        is_running = any(view.claims for view in workers if view.is_open)
        open_weights = {view.weights for view in workers if view.is_open}
        running_weights = {view.weights for view in workers if view.ready and view.claims}
        for host in self._hosts:
            for view in self._workers_on(host, model):
                is_held = view.weights in need.weights
                if view.retiring:
                    runs_elsewhere = view.weights in running_weights and not view.claims
                    is_kept = is_held and view.weights not in open_weights and not runs_elsewhere
                else:
                    is_kept = bool(view.claims) or not is_running
                if is_kept:
                    self._want(wants, host, model).held_weights.extend([view.weights] if is_held else [])

    def _failure(self, model: str) -> str:
        """Why the model cannot be loaded, if it has failed on every host that could have it."""
        offers = {host.id: host.models[model] for host in self._decoding(model)}
        if not all(offer.failure and offer.status == "unloaded" for offer in offers.values()):
            return ""
        return next((f"{model} could not be loaded on {host}: {offer.failure}" for host, offer in offers.items()), "")

    def _note_backlogs(self, n_workers: Mapping[str, int], now_s: float) -> None:
        """`n_workers` has the models whose jobs wait for a slot. A new worker starts the clock again."""
        self._backlogs = {model: each for model, each in self._backlogs.items() if now_s - each.last_s < _LULL_S}
        for model, count in n_workers.items():
            earlier = self._backlogs.get(model)
            since_s = earlier.since_s if earlier and earlier.n_workers == count else now_s
            self._backlogs[model] = _Backlog(since_s, now_s, count)

    def _for_spare(self, model: str, serving: Sequence[WorkerView], wants: Wants, now_s: float) -> list[HostView]:
        """The hosts that may add a worker: one that only prefills, if there is none, or any for a lasting backlog."""
        offering = self._offering(model)
        hosts = [
            host
            for host in offering
            if not any(view in serving for view in self._workers_on(host, model))
            and not any(offer.queued and offer.name != model for offer in host.offers)
            and not any(want.need == hpb.Want.NEED_WAITING for want in wants[host].values())
        ]
        wait_s = max([BACKLOG_S, *(host.models[model].load_s for host in offering)])
        if (backlog := self._backlogs.get(model)) and now_s - backlog.since_s >= wait_s:
            return hosts
        if any(view.role == "prefill" for view in serving):
            return []
        return [host for host in hosts if host.models[model].role == "prefill"]

    def _choose(
        self, model: str, hosts: Iterable[HostView], in_use: Iterable[str], now_s: float, *, spare: bool = False
    ) -> HostView | None:
        ranks = {host: rank for host in hosts if (rank := self._rank(host, model, set(in_use), now_s))}
        host = min(ranks, key=ranks.__getitem__, default=None)
        if host is None or (spare and ranks[host].standing > Standing.HAS_IDLE_MODEL):
            return None
        if ranks[host].standing in (Standing.HAS_ROOM, Standing.HAS_IDLE_MODEL):
            self._taken[host] += 1
        return host

    def _rank(self, host: HostView, model: str, in_use: set[str], now_s: float) -> Rank | None:
        """None if asking this host is no use."""
        offer, cost = host.models[model], 0
        loaded = [each for each in host.models.values() if each.status == "loaded"]
        idle_s = sorted((each.idle_s for each in loaded if each.idle_s and each.name not in in_use), reverse=True)
        n_short = self._taken[host] - host.report.free_room
        if offer.status == "loaded":
            # An operator may have drained its worker, or a firewall may hide it.
            if not any(view.is_open or not view.tried for view in self._workers_on(host, model)):
                return None
            standing = Standing.LOADED
        elif offer.status == "loading":
            standing = Standing.LOADING
        elif offer.failure:
            return None
        elif offer.queued and now_s - self._queued_since_s[host, model] < PATIENCE_S:
            standing = Standing.MAKING_ROOM
        elif n_short < 0:
            standing, cost = Standing.HAS_ROOM, host.report.models_max + n_short
        elif n_short < len(idle_s):
            # Coarse, because no two coordinators have a report at the same moment.
            standing, cost = Standing.HAS_IDLE_MODEL, -int(idle_s[n_short]).bit_length()
        elif offer.queued:
            standing = Standing.STILL_MAKING_ROOM
        else:
            has_replica = any(self._n_loaded(each.name) > 1 for each in loaded)
            standing, cost = Standing.BUSY, 2 * sum(each.queued for each in host.offers) + (not has_replica)
        is_new_here = standing > Standing.MAKING_ROOM and not offer.load_s
        return Rank(standing, cost, is_new_here, _lot(host, model))

    def _n_loaded(self, model: str) -> int:
        return sum(host.models[model].status == "loaded" for host in self._offering(model))


def _lot(host: HostView, model: str) -> bytes:
    """The same at every coordinator. Hosts with one id differ by their process."""
    return hashlib.sha256(f"{model} {host.id}".encode()).digest() + host.instance.encode()
