"""The metrics of each model and each host, for autoscalers. A model has them whether or not it has a worker."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client.core import Metric

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.metrics import gauge

_GAUGES: list[tuple[str, str, Callable[[pb.Model], float]]] = [
    ("ready", "1 if a worker is ready with the model.", lambda model: model.workers > 0),
    ("workers", "How many are.", lambda model: model.workers),
    ("loading", "1 while it has none, and one is on its way.", lambda model: model.status == "loading"),
    ("load_failed", "1 if a host could not load it, and will not try again.", lambda model: bool(model.failure)),
    ("queued", "Choices that wait for the model, or for a slot.", lambda model: model.queued),
    ("running", "Choices that hold a slot.", lambda model: model.running),
    (
        "pool_usage_ratio",
        "The share of its workers' pools in use.",
        lambda model: model.cells_used / (model.cells or 1),
    ),
]
_HOST_STATES = ("ready", "draining", "unreachable")


def model_metrics(status: pb.GetStatusResponse) -> Iterator[Metric]:
    for name, meaning, value_of in _GAUGES:
        yield gauge(f"kvrelay_model_{name}", meaning, {model.name: value_of(model) for model in status.models}, "model")
    states = dict.fromkeys(_HOST_STATES, 0) | Counter(host.state for host in status.hosts)
    yield gauge("kvrelay_hosts", "Hosts, by their state.", states, "state")
