"""A model as ListModels shows it, from what its workers and its hosts report."""

from collections.abc import Sequence

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_coordinator.core.cluster.hosts import HostView
from kvrelay_coordinator.core.cluster.workers import WorkerView, decoders_first


def names_of(model: str) -> list[str]:
    """The names that a model answers to: each one in a list of aliases, and the whole list."""
    names = [*(name.strip() for name in model.split(",")), model]
    return list(dict.fromkeys(filter(None, names)))


def describe(
    name: str, workers: Sequence[WorkerView], hosts: Sequence[HostView], last_report: wpb.WatchResponse | None
) -> pb.Model:
    """`last_report` is from a worker that once had the model. It stands in while the model has none."""
    serving = [worker for worker in workers if worker.model == name]
    ready = [worker for worker in serving if worker.ready]
    reports = [worker.report for worker in decoders_first(serving)] or [last_report or wpb.WatchResponse()]
    offers = {host: offer for host in hosts if (offer := host.offer(name))}
    aliases = [*names_of(name), *(alias for offer in offers.values() for alias in offer.aliases)]
    live = [offer for host, offer in offers.items() if host.answers]
    failed = next((offer for offer in live if offer.failure), None)
    is_loading = any(worker.state == "loading" for worker in serving)
    is_loading |= any(offer.status == "loading" or offer.queued for offer in live)
    # A host has loaded it, and this coordinator has yet to hear from the worker.
    is_connecting = any(offer.status == "loaded" for offer in live) and any(not worker.tried for worker in workers)
    shares = [offer.progress for offer in live if offer.status == "loading"]
    return pb.Model(
        name=name,
        aliases=[alias for alias in dict.fromkeys(aliases) if alias != name],
        context_tokens=max(report.context_tokens for report in reports),
        n_vocab=reports[0].n_vocab,
        architecture=reports[0].architecture,
        workers=len(ready),
        pooling=reports[0].pooling,
        dimensions=reports[0].dimensions,
        takes_images=any(worker.report.projector for worker in serving) or any(each.images for each in live),
        status="loaded" if ready else "loading" if is_loading or is_connecting else "unloaded",
        load_progress=0 if ready else max(shares, default=float(is_connecting)),
        failure=failed.failure if failed else "",
        exit_code=failed.exit_code if failed else 0,
        hosts=[host.id for host in offers],
        size_bytes=max((offer.size_bytes for offer in offers.values()), default=0),
        cells=sum(worker.report.status.cells for worker in ready),
        cells_used=sum(worker.report.status.cells_used for worker in ready),
    )
