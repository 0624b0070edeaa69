"""A coordinator's Prometheus metrics. Labels come from fixed lists, workers and the keys file, never from a client."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import Counter, Histogram
from prometheus_client.core import HistogramMetricFamily, Metric

from kvrelay import errors
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.faults import Reason
from kvrelay_common.metrics import WAIT_BUCKETS_S, Flow, counter, gauge, new_registry
from kvrelay_common.security import Security
from kvrelay_coordinator.core.lifecycle.timeline import PHASES
from kvrelay_coordinator.observe.key_metrics import KeyMetrics
from kvrelay_coordinator.observe.models import model_metrics
from kvrelay_coordinator.observe.record import OK, Record

_ERRORS = (
    errors.CancelledError,
    errors.DeadlineExceededError,
    errors.InvalidRequestError,
    errors.ContextLengthError,
    errors.RequestTooLargeError,
    errors.ModelNotFoundError,
    errors.OverloadedError,
    errors.RateLimitError,
    errors.UnavailableError,
    errors.ModelLoadError,
    errors.AttemptsExhaustedError,
    errors.KvrelayError,
)
_STATES = ("ready", "loading", "draining", "stuck", "unreachable")
# By the trace's field.
_TOTALS = {
    "prompt_tokens": ("kvrelay_prompt_tokens", "Prompt tokens of the choices that were placed."),
    "cached_tokens": ("kvrelay_cached_tokens", "Those that were found in a cache."),
    "state_bytes": ("kvrelay_state_bytes", "State handed over or pulled from a peer."),
    "wire_bytes": ("kvrelay_wire_bytes", "The same, as it crossed the network."),
    "drafted": ("kvrelay_drafted_tokens", "Drafted tokens that a model checked."),
    "accepted": ("kvrelay_accepted_tokens", "Drafted tokens that it accepted."),
}
_WORKER_GAUGES = {
    "healthy": ("kvrelay_fleet_ready", "1 if the worker takes work."),
    "slots": ("kvrelay_fleet_slots", "A worker's slots."),
    "slots_busy": ("kvrelay_fleet_slots_busy", "Those that are taken, by any coordinator."),
    "cells": ("kvrelay_fleet_cells", "A worker's pool, in tokens."),
    "cells_used": ("kvrelay_fleet_cells_used", "How much of it is reserved."),
}


@dataclass(frozen=True)
class Meters:
    """One model's series that a stream feeds as it runs."""

    # The tokens as the workers sent them, and as they were passed on after any hold.
    produced: Flow
    delivered: Flow
    # By route.
    first_token: dict[str, Histogram]


class Metrics:
    """The registry behind /metrics. Requests feed it as they end, and the fleet is read at each scrape."""

    def __init__(self, status: Callable[[], pb.GetStatusResponse], security: Security) -> None:
        self._status, self.keys = status, KeyMetrics(security)
        self.registry = registry = new_registry(self._read)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(name, meaning, ["model", *labels], buckets=WAIT_BUCKETS_S, registry=registry)

        self._first_token = histogram("kvrelay_first_token_seconds", "Until a choice's first token.", "route")
        self._phases = histogram("kvrelay_phase_seconds", "What a finished choice spent on each phase.", "phase")
        self._duration = histogram("kvrelay_request_seconds", "The whole of a request that succeeded.")
        self._requests = Counter("kvrelay_requests", "Requests that ended.", ["model", "outcome"], registry=registry)
        self._totals = {field: Counter(*named, ["model"], registry=registry) for field, named in _TOTALS.items()}
        self._meters: dict[str, Meters] = {}
        self._start_outcomes("")
        # For the live page.
        self.totals: Tally[str] = Tally()

    def _start_outcomes(self, model: str) -> None:
        for outcome in (OK, *(error.code for error in _ERRORS)):
            self._requests.labels(model, outcome)

    def meters(self, model: str) -> Meters:
        if model not in self._meters:
            # Prometheus misses the first event of a series that did not start at zero.
            self._start_outcomes(model)
            for metric in (self._duration, *self._totals.values()):
                metric.labels(model)
            for phase in PHASES:
                self._phases.labels(model, phase)
            routes = {route: self._first_token.labels(model, route) for route in ("local", "remote")}
            self._meters[model] = Meters(Flow(), Flow(), routes)
        return self._meters[model]

    @property
    def generated_tokens(self) -> int:
        return sum(meters.produced.tokens for meters in self._meters.values())

    def ended(self, record: Record, total_s: float) -> None:
        model = record.model
        self._requests.labels(model, record.outcome).inc()
        self.keys.ended(record)
        self.totals[record.ending] += 1
        if record.outcome == OK:
            self._duration.labels(model).observe(total_s)
        for tracer in record.tracers.values():
            trace = tracer.trace
            for field, metric in self._totals.items():
                if trace.attempts and (amount := getattr(trace, field)):
                    metric.labels(model).inc(amount)
                    self.totals[field] += amount
            for phase in PHASES if tracer.is_finished else ():
                if phase != "transfer" or trace.transfer_ms:
                    self._phases.labels(model, phase).observe(getattr(trace, f"{phase}_ms") / 1000)

    def _read(self) -> Iterator[Metric]:
        status = self._status()
        for listed in status.models:
            self.meters(listed.name)
        delivered = HistogramMetricFamily(
            "kvrelay_token_gap_seconds", "Between one stream's tokens, as delivered.", labels=["model"]
        )
        produced = HistogramMetricFamily(
            "kvrelay_produced_gap_seconds", "The same, as its workers sent them.", labels=["model"]
        )
        for model, meters in self._meters.items():
            meters.delivered.add_to(delivered, [model])
            meters.produced.add_to(produced, [model])
        yield from (delivered, produced)
        generated = {model: meters.produced.tokens for model, meters in self._meters.items()}
        yield counter("kvrelay_generated_tokens", "Tokens accepted into answers.", generated, "model")
        yield gauge("kvrelay_queued_choices", "Choices that wait for a slot.", status.queued)
        yield gauge("kvrelay_running_choices", "Choices that hold one.", status.running)
        yield counter("kvrelay_handoffs", "Restores whose receipt was verified.", status.handoffs)
        yield counter("kvrelay_moves", "Running streams that changed workers with their state.", status.moves)
        fallbacks = dict.fromkeys(map(str, Reason), 0) | dict(status.fallbacks)
        yield counter("kvrelay_fallbacks", "Work that was done again, or elsewhere.", fallbacks, "reason")
        yield from self.keys.read(list(self._meters))
        yield from _fleet(status)
        yield from model_metrics(status)


def _fleet(status: pb.GetStatusResponse) -> Iterator[Metric]:
    states = dict.fromkeys(_STATES, 0) | Tally(worker.state for worker in status.workers)
    yield gauge("kvrelay_workers", "Workers, by their state.", states, "state")
    for field, named in _WORKER_GAUGES.items():
        values = {(worker.id, worker.address, worker.role): getattr(worker, field) for worker in status.workers}
        yield gauge(*named, values, "worker", "address", "role")
    if lenders := {
        (w.id, each.address): w.state != "unreachable" and each.state == "ready"
        for w in status.workers
        for each in w.lenders
    }:
        yield gauge("kvrelay_lender_ready", "1 if the lender answers and is in use.", lenders, "worker", "lender")
    yield gauge("kvrelay_mismatches", "Pairs of workers whose fingerprints keep them apart.", len(status.mismatches))
    links = {(link.sender, link.receiver): link for link in status.links}
    tried = {ends: link.state == "reachable" for ends, link in links.items() if link.state != "unknown"}
    yield gauge("kvrelay_link_reachable", "1 if the sender reaches the receiver.", tried, "sender", "receiver")
    speeds = {ends: link.bytes_per_s for ends, link in links.items() if link.bytes_per_s}
    yield gauge("kvrelay_link_bytes_per_second", "As measured in the last minute.", speeds, "sender", "receiver")
