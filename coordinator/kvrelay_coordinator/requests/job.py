"""What a kind of request has to supply: a Request that makes Jobs, and a Job that makes attempts."""

import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvrelay.errors import InvalidRequestError, KvrelayError, ModelNotFoundError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.keys import Key
from kvrelay_common.logs import fields
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.cluster.catalog import Binding, Task
from kvrelay_coordinator.core.lifecycle.attempt import Abort
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.lifecycle.tracing import Tracer
from kvrelay_coordinator.core.placement.tickets import Placement
from kvrelay_coordinator.fleet.fleet import Fleet
from kvrelay_coordinator.observe.key_metrics import Refusal
from kvrelay_coordinator.observe.metrics import Metrics
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.observe.rows import public_detail
from kvrelay_coordinator.requests.dispatcher import Dispatcher
from kvrelay_coordinator.requests.preparer import Preparer
from kvrelay_coordinator.requests.teams import sight
from kvrelay_coordinator.requests.teams.quotas import Quotas

log = logging.getLogger(__name__)

_ROUTINE = (Reason.REBALANCED, Reason.PREEMPTED, Reason.WINDOW_REBUILT)
_REFUSALS = {
    Task.GENERATE: "cannot generate text",
    Task.EMBED: "gives no embeddings: start a model's workers with --embedding",
    Task.RERANK: "cannot rerank: start a reranker's workers with --reranking",
}


@dataclass
class Counters:
    """The totals that GetStatus shows."""

    requests: int = 0
    handoffs: int = 0
    moves: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Services:
    """The parts of a coordinator that every request uses."""

    config: CoordinatorConfig
    fleet: Fleet
    dispatcher: Dispatcher
    preparer: Preparer
    metrics: Metrics
    quotas: Quotas
    counters: Counters = field(default_factory=Counters)

    def own_name(self, key: Key, model: str) -> str | None:
        """As `sight.own_name`, and counts a refusal."""
        if key.models is None:
            return model
        try:
            return sight.own_name(key, model, self.fleet.catalog)
        except ModelNotFoundError:
            self.metrics.keys.refused(key, Refusal.MODEL)
            raise

    async def bind(self, key: Key, model: str, weights: str = "", task: Task | None = None) -> Binding:
        """Waits for a worker of the model that a client's name means for its key. Every request is bound here."""
        catalog, name = self.fleet.catalog, await self.preparer.wait_for(lambda: self.own_name(key, model), key=key)

        def look() -> Binding | None:
            # If the key's model left during the wait, the catalog would guess another, or list the others.
            return None if self.own_name(key, name) is None else catalog.bind(name, weights, task)

        binding = await self.preparer.wait_for(look, name)
        if not sight.may_use(sight.following_aliases(key, catalog), binding.model):
            raise sight.no_such_model(key, model)
        return binding


class Request(ABC):
    """One call of a client. Its constructor raises whatever can be known to be wrong without a worker."""

    # How many jobs it will have, as far as it knows. They count against --max-queue while it is being prepared.
    n_jobs = 1
    task = Task.GENERATE
    # Lower goes sooner.
    priority = 0
    # It goes on with a stream that another coordinator began.
    is_resumed = False
    # The first error of any of its jobs.
    error: KvrelayError | None = None

    def __init__(self, services: Services, record: Record, model: str) -> None:
        """`model` is the client's name for the model."""
        self.services, self.record, self.model = services, record, model

    @abstractmethod
    async def make_jobs(self) -> Sequence["Job"]:
        """Binds the request to a model's weights, has its input tokenized, and makes its jobs.

        It is called again if the weights are replaced meanwhile, or later while `may_rebind` holds.
        """

    def one_for_each_prompt(self, jobs: Sequence["Job"]) -> Sequence["Job"]:
        """The jobs whose prompts add up to the request's."""
        return jobs

    async def prepare(self) -> Sequence["Job"]:
        """Makes the jobs, and charges their prompts to the key. The tokens of a resumed answer count as its prompt."""
        jobs = await self.make_jobs()
        counted = self.one_for_each_prompt(jobs)
        n_tokens = sum(job.tracer.trace.prompt_tokens for job in counted) + sum(job.accepted_tokens for job in jobs)
        if not self.record.tracers:  # else it is being bound again
            self.services.quotas.charge(self.record, n_tokens, is_resumed=self.is_resumed)
        self.record.prompt_jobs = [job.index for job in counted]
        return jobs

    @property
    def may_rebind(self) -> bool:
        """Whether it may start again on other weights, since nothing that came of its own has reached its client."""
        return False

    def rebound(self) -> None:  # noqa: B027
        """Tells its client, if that has heard of the earlier weights, that it has new jobs on others."""

    def fail(self, error: KvrelayError) -> None:
        self.error = self.error or error

    async def bind(self, model: str, weights: str = "") -> Binding:
        """Waits for a worker of the model. Raises InvalidRequestError if none of them does this kind of work."""
        binding = await self.services.bind(self.record.key, model, weights, self.task)
        self.model = self.record.model = binding.model
        if (task := Task.of(binding.pooling)) is not self.task:
            raise InvalidRequestError(f"{binding.model} {task}, and {_REFUSALS[self.task]}", field="model")
        return binding

    def name_model(self) -> None:
        """For a request that ends unbound: gives its record the model that it must have meant, if there is one."""
        if not self.record.model and sight.may_use(
            self.record.key, meant := self.services.fleet.catalog.label(self.model)
        ):
            self.record.model = meant


class Job(ABC):
    """The part of a request that takes one slot at a time. It outlives its attempts."""

    def __init__(self, owner: Request, index: int, demand: Demand) -> None:
        self.services, self.request_id = owner.services, owner.record.request_id
        self.index, self.demand, self._labels = index, demand, owner.record.labels
        self.tracer = Tracer(demand.prompt.n_tokens, owner.record.timeline)

    @property
    def accepted_tokens(self) -> int:
        """How far it has got. Failures count as "in a row" only while this stays the same."""
        return 0

    @abstractmethod
    async def attempt(self, placement: Placement) -> Abort | None:
        """Works in the placement's slots. Returns the fault that ended the attempt, or None once the job is done."""

    async def before_retry(self, abort: Abort) -> None:  # noqa: B027
        """Readies `demand` for another attempt. Raises the request's error if the job cannot be repeated."""

    def report(self, phase: str) -> None:  # noqa: B027
        """Tells a client that has asked for progress that the job is "loading", "queued" or "recovering"."""

    def work(self, placement: Placement) -> wpb.Work:
        """The prompt, as this attempt's workers are told it."""
        plan = placement.plan
        return wpb.Work(
            request_id=self.request_id,
            coordinator_id=self.services.fleet.coordinator_id,
            fingerprint=plan.prefill.fingerprint,
            kin=plan.prefill.report.kin,
            cache_salt=self.demand.prompt.salt,
            prompt=self.demand.prompt.tokens.tolist(),
            cold=placement.ticket.history.cold,
            source_address=plan.source.peer_address if plan.source else "",
            max_gap_s=self.services.dispatcher.policy.max_gap_s,
            max_hold_s=self.services.dispatcher.policy.max_hold_s,
            priority=placement.priority,
            waited_s=time.monotonic() - self.tracer.timeline.started_s,
        )

    def fall_back(self, fault: Fault, worker: str) -> None:
        """Records a fallback in the trace, the log and a counter, so that none is silent."""
        self.tracer.fallback(fault, worker, time.monotonic())
        self.services.counters.fallbacks[fault.reason] += 1
        told = Fault(fault.reason, public_detail(fault.reason, fault.detail))
        level = logging.INFO if fault.reason in _ROUTINE else logging.WARNING
        message, extra = "request %s, choice %d, worker %s: %s", fields(fallback=fault.reason, **self._labels)
        log.log(level, message, self.request_id, self.index, worker or "none", told, extra=extra)
