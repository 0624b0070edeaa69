"""kvrelay status"""

import dataclasses
import json
from collections import Counter

import click

from kvrelay import Client, Link, WorkerStatus
from kvrelay_cli import display, options
from kvrelay_cli.lenders import lender_table
from kvrelay_cli.options import security

_TIMEOUT_S = 10.0


def _row(worker: WorkerStatus) -> list[object]:
    known = [worker.id, worker.address, worker.role or "-", worker.state]
    if not worker.model:
        return [*known, *"------"]
    slots, cells = f"{worker.slots_busy}/{worker.slots}", f"{worker.cells_used}/{worker.cells}"
    return [*known, worker.model, worker.backend, slots, cells, display.size(worker.cache_bytes), worker.resets]


def _link_lines(links: list[Link]) -> list[str]:
    counts = Counter(link.state for link in links)
    lines = ["links: " + ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))] if links else []
    return lines + [
        f"unreachable link: {link.sender} -> {link.receiver} at {link.address}: {link.detail}"
        for link in links
        if link.state == "unreachable"
    ]


@options.command("status")
@security.connected
@options.as_json
def command(client: Client, as_json: bool) -> None:
    """Show the workers of a running cluster."""
    status = client.status(timeout=_TIMEOUT_S)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(status)))
        return
    heading = ["WORKER", "ADDRESS", "ROLE", "STATE", "MODEL", "BACKEND", "SLOTS", "TOKENS", "CACHE", "RESETS"]
    lines = [display.table([heading, *map(_row, status.workers)]), ""]
    if lenders := lender_table(status.workers):
        lines += [lenders, ""]
    if status.hosts:
        lines += [display.hosts(status.hosts), ""]
    if status.hosts or len(status.models) > 1:
        lines += [display.models(status.models), ""]
    lines.append(
        f"{status.running} running, {status.queued} queued; {status.requests} requests, {status.handoffs} handoffs"
    )
    if status.fallbacks:
        lines.append("fallbacks: " + ", ".join(f"{reason} {n}" for reason, n in sorted(status.fallbacks.items())))
    for pair in status.mismatches:
        lines.append(f"{pair.prefill_worker} cannot hand off to {pair.decode_worker}: {'; '.join(pair.differences)}")
    lines += _link_lines(status.links)
    click.echo(display.printable("\n".join(lines)))
