"""Shows the machines that hold workers' layers."""

from collections.abc import Sequence

from kvrelay import LenderStatus, WorkerStatus
from kvrelay_cli import display


def _row(worker: WorkerStatus, lender: LenderStatus) -> list[object]:
    named = [lender.address, worker.id, lender.state]
    if lender.state != "ready":
        return [*named, *"----", lender.detail]
    weights = map(display.size, (lender.sent_weight_bytes, lender.cached_weight_bytes))
    note = "a plain llama.cpp server, unprotected" if lender.plain else ""
    return [*named, ",".join(lender.devices), f"{lender.round_trip_s * 1000:.1f} ms", *weights, note]


def lender_table(workers: Sequence[WorkerStatus]) -> str:
    """A row for each lender of each worker. Empty if there are none."""
    rows = [_row(worker, lender) for worker in workers for lender in worker.lenders]
    heading = ["LENDER", "WORKER", "STATE", "DEVICES", "ROUND TRIP", "WEIGHTS SENT", "FROM ITS CACHE", ""]
    return display.table([heading, *rows]) if rows else ""
