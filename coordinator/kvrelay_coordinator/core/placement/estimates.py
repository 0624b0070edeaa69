"""Predicts one job's first token on given workers, from their measured pace, queues, caches and links."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_coordinator.core.cluster.directory import Directory, Group
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.lifecycle.history import History
from kvrelay_coordinator.core.placement.load import Budget, Load

# In a fleet up to this size, placement looks at every worker.
SMALL_FLEET = 8
# In a larger one, it looks at this many of those that hold the prompt's longest cached prefix.
_HOLDERS = 3


def uses_cache(demand: Demand, history: History) -> bool:
    """False for a job whose whole prompt has to be evaluated, whatever a cache holds."""
    return not (history.cold or demand.pools or wpb.FEATURE_PROMPT_LOGPROBS in demand.features)


class Reuse(NamedTuple):
    """The part of a prompt that a worker need not evaluate, and the peer that it should ask for it."""

    cached_tokens: int
    source: WorkerView | None = None
    pull_s: float = 0.0


class Estimates:
    """The estimates for one prompt at one moment. Each is made when it is first asked for."""

    def __init__(self, demand: Demand, history: History, warm: Mapping[str, int], budget: Budget, now_s: float) -> None:
        """`warm` has, by address, the tokens that a worker has just computed and may not have reported yet."""
        self._prompt, self._priority, self._cold = demand.prompt, demand.priority, not uses_cache(demand, history)
        self._warm, self._budget, self._now_s = warm, budget, now_s
        self._loads: dict[WorkerView, Load] = {}
        # The workers that are known to have some of the prompt, and the one with the most first.
        self.holders: list[WorkerView] = []
        self._cached: dict[WorkerView, int] = {}
        self._costs: dict[WorkerView, tuple[float, float]] = {}
        self._reuses: dict[WorkerView, Reuse] = {}

    def find_holders(self, directory: Directory, groups: Sequence[Group]) -> None:
        """Fills `holders` from these groups."""
        if len(directory.views) <= SMALL_FLEET:
            workers = [worker for group in groups for worker in group]
        else:
            addresses = list(self._warm)
            for fingerprint in {group[0].fingerprint for group in groups}:
                addresses += itertools.islice(directory.holders(self._prompt.under(fingerprint))[1], _HOLDERS)
            workers = directory.find(dict.fromkeys(addresses))
        self.holders = [worker for worker in workers if worker.ready and self._cached_tokens(worker)]
        # On a tie first those that may also hold an answer, which the index cannot see.
        self.holders.sort(key=lambda w: (-self._cached[w], w.address not in self._warm, w.role == "prefill"))

    @property
    def least_uncached_tokens(self) -> int:
        """What is left to evaluate for the best of the holders."""
        return self._prompt.n_tokens - (self._cached[self.holders[0]] if self.holders else 0)

    def uncached_tokens(self, worker: WorkerView) -> int:
        return self._prompt.n_tokens - self.reuse(worker).cached_tokens

    def reuse(self, worker: WorkerView) -> Reuse:
        if worker not in self._reuses:
            self._reuses[worker] = self._find_reuse(worker)
        return self._reuses[worker]

    def load(self, worker: WorkerView) -> Load:
        if worker not in self._loads:
            self._loads[worker] = Load.of(worker, self._budget, self._priority)
        return self._loads[worker]

    def prefill_cost_s(self, worker: WorkerView) -> tuple[float, float]:
        """The time until the worker has evaluated the prompt, and what that costs the streams that run there."""
        if worker not in self._costs:
            reuse = self.reuse(worker)
            wait_s, stall_s = self.load(worker).prefill_cost_s(reuse.cached_tokens, self._prompt.n_tokens)
            self._costs[worker] = reuse.pull_s + wait_s, stall_s
        return self._costs[worker]

    def first_token_s(self, prefill: WorkerView, decode: WorkerView) -> float:
        """The prefill, and the part of a handoff that it does not hide: the last page, unless the link is slower."""
        prefill_s, _ = self.prefill_cost_s(prefill)
        if prefill is decode:
            return prefill_s
        n_prompt, pace, speed = self._prompt.n_tokens, prefill.pace, prefill.link_bytes_per_s(decode)
        if prefill.fingerprint == decode.fingerprint:
            missing = n_prompt - self._cached_tokens(decode)
        else:  # it holds another's state under that one's keys
            missing = n_prompt - self._indexed_tokens(decode, prefill.fingerprint)
        last_page_s = pace.state_bytes(min(missing, PAGE_TOKENS)) / speed
        queued_s = max(prefill_s - pace.prefill_s(self.reuse(prefill).cached_tokens, n_prompt), 0)
        return max(prefill_s + last_page_s, queued_s + pace.state_bytes(missing) / speed)

    def _indexed_tokens(self, worker: WorkerView, fingerprint: bytes) -> int:
        return 0 if self._cold else worker.index.cached_tokens(self._prompt.under(fingerprint))

    def _cached_tokens(self, worker: WorkerView) -> int:
        if worker not in self._cached:
            warm_tokens = 0 if self._cold else self._warm.get(worker.address, 0)
            self._cached[worker] = max(self._indexed_tokens(worker, worker.fingerprint), warm_tokens)
        return self._cached[worker]

    def _find_reuse(self, worker: WorkerView) -> Reuse:
        own = self._cached_tokens(worker)
        equals = (w for w in self.holders if w is not worker and w.fingerprint == worker.fingerprint)
        source = next((w for w in equals if w.can_send_to(worker, self._now_s)), None)
        if source is None or (offered := self._cached[source]) < own or own == self._prompt.n_tokens:
            return Reuse(own)
        pull_s = worker.pace.state_bytes(offered - own) / source.link_bytes_per_s(worker)
        if offered > own and pull_s < worker.pace.prefill_s(own, offered):
            return Reuse(offered, source, pull_s)
        # It is worth asking all the same: the peer may have a checkpoint, or part of a page, that the worker lacks.
        return Reuse(own, source)
