"""All the workers, and a way to plan among a few of them when there are very many."""

import itertools
import random
from collections.abc import Sequence

from kvrelay_coordinator.core.index import Holders
from kvrelay_coordinator.core.need import Need
from kvrelay_coordinator.core.planner import Plan, Policy, Wait, plan
from kvrelay_coordinator.core.workers import WorkerView

# The best of a few random workers is nearly as good as the best of all.
_SAMPLE_WORKERS = 16
_HOLDERS = 4


class Directory:
    def __init__(self, addresses: Sequence[str]) -> None:
        self._holders: Holders = {}
        self.views = [WorkerView(address, self._holders) for address in addresses]
        self._by_address = {view.address: view for view in self.views}
        self._random = random.Random(0)

    def plan(self, need: Need, policy: Policy, now_s: float) -> Plan | Wait:
        if len(self.views) > _SAMPLE_WORKERS + _HOLDERS:
            chosen = plan(need, self._shortlist(need), policy, now_s)
            if isinstance(chosen, Plan) and not chosen.fallback:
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
        return list(dict.fromkeys([*(self._by_address[address] for address in addresses), *sample]))
