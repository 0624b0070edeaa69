"""A worker's Prometheus metrics. Every label comes from a fixed list, or from the worker's own settings."""

from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version

from prometheus_client import Counter, Histogram
from prometheus_client.core import HistogramMetricFamily, Metric

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Reason
from kvrelay_common.metrics import WAIT_BUCKETS_S, Flow, counter, gauge, new_registry
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import State
from kvrelay_worker.scheduler.scheduler import Scheduler


class Metrics:
    def __init__(self, look: Callable[[], tuple[pb.WorkerStatus, Runtime | None]]) -> None:
        self._look = look
        self.registry = new_registry(self._read)
        self.flow = Flow()
        self.first_token = Histogram(
            "kvrelay_worker_first_token_seconds",
            "From a lease to its first token.",
            buckets=WAIT_BUCKETS_S,
            registry=self.registry,
        )
        self.refusals = self._by_reason("refusals", "Calls that were refused a slot.")
        self.faults = self._by_reason("faults", "Calls that had a slot and could not go on.")
        self.fallbacks = self._by_reason("fallbacks", "Recomputes that the worker handled by itself.")
        self.drafted = self._counter("drafted_tokens", "Drafted tokens that the model checked.")
        self.accepted = self._counter("accepted_tokens", "Drafted tokens that it accepted.")
        self._sent_state = self._counter("sent_state_bytes", "State sent to other workers.")
        self._sent_wire = self._counter("sent_wire_bytes", "The same, as it crossed the network.")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"kvrelay_worker_{name}", meaning, labels, registry=self.registry)

    def _by_reason(self, name: str, meaning: str) -> Counter:
        made = self._counter(name, meaning, "reason")
        for reason in Reason:  # Prometheus misses the first event of a series that did not start at zero
            made.labels(reason)
        return made

    def sent(self, sent: wpb.Sent) -> None:
        self._sent_state.inc(sent.state_bytes)
        self._sent_wire.inc(sent.wire_bytes)

    def _read(self) -> Iterator[Metric]:
        status, runtime = self._look()
        who = {(status.id, status.role, status.model, status.backend, version("kvrelay")): 1}
        yield gauge("kvrelay_worker_info", "Always 1.", who, "worker", "role", "model", "backend", "version")
        yield gauge("kvrelay_worker_ready", "1 if it takes work.", status.state == "ready")
        yield counter("kvrelay_worker_generated_tokens", "Tokens sampled.", self.flow.tokens)
        gaps = HistogramMetricFamily(
            "kvrelay_worker_token_gap_seconds", "Between one stream's sends of tokens.", labels=[]
        )
        self.flow.add_to(gaps)
        yield gaps
        if status.lenders:
            yield from _lenders(status.lenders, runtime)
        if runtime:
            yield from _holdings(status, runtime.scheduler)
            yield from _work(runtime.scheduler)


def _lenders(lenders: Sequence[pb.LenderStatus], runtime: Runtime | None) -> Iterator[Metric]:
    def each(field: str, *label: str) -> dict[tuple[str, ...], float]:
        return {(lender.address, *label): getattr(lender, field) for lender in lenders}

    ready = {lender.address: lender.state == "ready" for lender in lenders}
    traffic = each("sent_bytes", "sent") | each("received_bytes", "received")
    weights = each("sent_weight_bytes", "worker") | each("cached_weight_bytes", "cache")
    yield gauge("kvrelay_worker_lender_ready", "1 if the lender answers and is in use.", ready, "lender")
    yield gauge("kvrelay_worker_lender_round_trip_seconds", "A recent median.", each("round_trip_s"), "lender")
    yield counter("kvrelay_worker_lender_round_trips", "Waits for a lender's reply.", each("round_trips"), "lender")
    yield counter("kvrelay_worker_lender_bytes", "Traffic with a lender.", traffic, "lender", "direction")
    yield counter(
        "kvrelay_worker_lender_weight_bytes", "Weights, by where they came from.", weights, "lender", "source"
    )
    if runtime:
        scattered = runtime.scheduler.archive.scattered_answers
        yield counter("kvrelay_worker_scattered_answers", "Answers that were too slow to export and cache.", scattered)


def _holdings(status: pb.WorkerStatus, scheduler: Scheduler) -> Iterator[Metric]:
    held = [job.state for job in scheduler.slots.jobs]
    slots = {state.name.lower(): held.count(state) for state in State}
    slots["free"] += status.slots - len(held)
    yield gauge("kvrelay_worker_slots", "Slots, by what they are doing.", slots, "state")
    yield gauge("kvrelay_worker_cells", "The size of the pool, in tokens.", status.cells)
    yield gauge("kvrelay_worker_cells_used", "How much of it is reserved.", status.cells_used)
    cached = {"ram": status.cache_bytes, "disk": status.disk_cache_bytes}
    yield gauge("kvrelay_worker_cache_bytes", "Cached state.", cached, "tier")


def _work(scheduler: Scheduler) -> Iterator[Metric]:
    totals = scheduler.totals
    yield counter("kvrelay_worker_evaluated_tokens", "Prompt tokens run through the model.", totals.evaluated_tokens)
    yield counter(
        "kvrelay_worker_cached_tokens", "Prompt tokens found in a cache, its own or a peer's.", totals.cached_tokens
    )
    yield counter(
        "kvrelay_worker_received_state_bytes", "State taken in from other workers or a file.", totals.received_bytes
    )
    for name, meaning, values, label in (
        ("cache_lookups", "Prefills, by whether they started from cached state.", totals.lookups, "result"),
        ("restores", "Completed restores, by where the state came from.", totals.restores, "source"),
        ("resets", "Poisoned slots that were cleared.", totals.resets, "reason"),
        ("engine_seconds", "Time that the engine was at work.", totals.busy_s, "work"),
    ):
        yield counter(f"kvrelay_worker_{name}", meaning, values, label)
