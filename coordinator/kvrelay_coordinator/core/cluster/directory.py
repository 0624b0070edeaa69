"""All the workers, and a way to plan among a few of them when there are very many."""

import itertools
import random
from collections.abc import Sequence

from kvrelay_coordinator.core.cluster.index import Holders
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.placement.need import Need
from kvrelay_coordinator.core.placement.planner import Plan, Policy, Wait, plan

# The best of a few random workers is nearly as good as the best of all.
_SAMPLE_WORKERS = 16
_HOLDERS = 4


class Directory:
    def __init__(self, addresses: Sequence[str]) -> None:
        self._holders: Holders = {}
        self.views: list[WorkerView] = []
        self._by_address: dict[str, WorkerView] = {}
        self._random = random.Random(0)
        for address in addresses:
            self.add(address)

    def add(self, address: str) -> WorkerView:
        self.show(view := WorkerView(address, self._holders))
        return view

    def show(self, view: WorkerView) -> None:
        self.views.append(view)
        self._by_address[view.address] = view

    def hide(self, view: WorkerView) -> None:
        """Leaves no trace of the worker. A request may still remember its address."""
        view.lost()
        if self._by_address.pop(view.address, None):
            self.views.remove(view)
        for other in self.views:
            other.link_backoffs.pop(view.address, None)

    def plan(self, need: Need, policy: Policy, now_s: float) -> Plan | Wait:
        if len(self.views) > _SAMPLE_WORKERS + _HOLDERS:
            chosen = plan(need, self._shortlist(need), policy, now_s)
            if isinstance(chosen, Plan) and not chosen.fallback and chosen.reason != "only_reader":
                return chosen
        return plan(need, self.views, policy, now_s)

    def _shortlist(self, need: Need) -> list[WorkerView]:
        sample = self._random.sample(self.views, _SAMPLE_WORKERS)
        addresses = [*need.warm, *filter(None, [need.resend_from])]
        for fingerprint in {view.fingerprint for view in sample if need.pin.covers(view)}:
            keys = need.prompt.under(fingerprint)
            deepest = next((key for key in reversed(keys.boundaries) if key in self._holders), None)
            if deepest is not None:
                addresses += itertools.islice(self._holders[deepest], _HOLDERS)
        return list(dict.fromkeys([*filter(None, map(self._by_address.get, addresses)), *sample]))
