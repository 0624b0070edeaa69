"""What the Prometheus metrics of coordinators and workers have in common."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# From a cache hit on a GPU to a long prompt on a CPU.
WAIT_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 7.5, 10, 15, 30, 60, 120, 300, 600, 1800)
_GAP_BUCKETS_S = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 15, 60)

# One value, or a value for each label or tuple of labels.
Values = float | Mapping[Any, float]
# What gives metrics of the process as a whole, whichever server it runs.
PROCESS_READERS: list[Callable[[], Iterable[Metric]]] = []


@dataclass(frozen=True)
class _Collector:
    collect: Callable[[], Iterable[Metric]]


def new_registry(read: Callable[[], Iterable[Metric]]) -> prometheus_client.CollectorRegistry:
    """`read` gives, at each scrape, what is counted elsewhere anyway."""
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = prometheus_client.CollectorRegistry()
    prometheus_client.ProcessCollector(registry=registry)
    for reader in (read, *PROCESS_READERS):
        registry.register(_Collector(reader))
    return registry


async def exposition(registry: prometheus_client.CollectorRegistry) -> bytes:
    """Read on the event loop, which owns the values, and written off it, since a large fleet's take a while."""
    families = list(registry.collect())
    return await asyncio.to_thread(prometheus_client.generate_latest, _Collector(lambda: families))


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Values) -> Metric:
    for labels, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric([str(label) for label in (labels if isinstance(labels, tuple) else [labels])], value)
    return family


def counter(name: str, meaning: str, values: Values, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(name, meaning, labels=labels), values)


def gauge(name: str, meaning: str, values: Values, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(name, meaning, labels=labels), values)


class Flow:
    """Tokens, and the gaps between them. Every token pays for this, so it does without the library's locks."""

    __slots__ = ("_counts", "_sum_s", "tokens")

    def __init__(self) -> None:
        self._counts, self._sum_s, self.tokens = [0] * (len(_GAP_BUCKETS_S) + 1), 0.0, 0

    def gap(self, gap_s: float) -> None:
        self._counts[bisect_left(_GAP_BUCKETS_S, gap_s)] += 1
        self._sum_s += gap_s

    def add_to(self, family: HistogramMetricFamily, labels: Sequence[str] = ()) -> None:
        bounds = [*(str(float(bound)) for bound in _GAP_BUCKETS_S), "+Inf"]
        family.add_metric(labels, list(zip(bounds, accumulate(self._counts), strict=True)), self._sum_s)
