"""The cluster as GetStatus shows it."""

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.core.cluster import catalog
from kvrelay_coordinator.core.placement.queue import Queue
from kvrelay_coordinator.fleet.fleet import Fleet
from kvrelay_coordinator.requests.job import Counters
from kvrelay_coordinator.requests.offers import describe_host, describe_models


def describe_cluster(fleet: Fleet, queue: Queue, counters: Counters, n_preparing: int) -> pb.GetStatusResponse:
    """`n_preparing` counts the jobs that are admitted and not in the queue yet."""
    response = pb.GetStatusResponse(
        mismatches=catalog.mismatches(fleet.views),
        queued=len(queue.waiting) + n_preparing,
        running=len(queue.running),
        requests=counters.requests,
        handoffs=counters.handoffs,
        moves=counters.moves,
        fallbacks=counters.fallbacks,
        links=fleet.links.describe(),
        models=describe_models(fleet),
        hosts=map(describe_host, fleet.hosts),
    )
    for view in fleet.views:
        worker = response.workers.add()
        worker.CopyFrom(view.report.status)
        worker.id, worker.address, worker.role = view.id or view.address, view.address, view.role
        worker.state, worker.healthy = view.state, view.ready
        worker.ClearField("lenders")
        worker.lenders.extend(view.lenders)
        if view.state in ("unreachable", "loading"):
            worker.slots_busy = worker.cells_used = worker.open_calls = 0
        if view.state == "unreachable" and (detail := fleet.connections[view.address].failure):
            response.links.add(
                sender="coordinator", receiver=worker.id, address=view.address, state="unreachable", detail=detail
            )
    return response
