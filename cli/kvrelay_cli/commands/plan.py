"""kvrelay plan"""

import json
import math
from dataclasses import replace
from typing import Any

import click

from kvrelay_cli import display, options
from kvrelay_cli.bench.flags import shape_flags
from kvrelay_cli.bench.samples import medians, summarize
from kvrelay_cli.bench.workloads import Shape
from kvrelay_cli.simulation import Cluster, Machine, closed_loop, run
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.placement.policies import POLICIES

_SEEDS = 5
# A split has to win by more than the simulation can be trusted for.
_MARGIN = 1.03


def _machine(text: str) -> Machine:
    values = [float(part) for part in text.split(",")]
    if len(values) not in (2, 3) or not all(0 < speed < math.inf for speed in values[:2]):
        raise ValueError(f"{text!r} is not two speeds above zero, and optionally a share")
    if not 0 <= (share := values[2] if values[2:] else 1.0) <= 1:
        raise ValueError("the share must be from 0 to 1")
    return Machine(values[0], values[1], share)


def _layouts(machines: list[Machine]) -> list[tuple[list[str], bool]]:
    """No split; then ever more prefill workers, taken from the machines that are relatively best at it."""
    order = sorted(range(len(machines)), key=lambda i: machines[i].step_tokens_per_s / machines[i].prefill_tokens_per_s)
    splits = [
        ["prefill" if i in order[:count] else "decode" for i in range(len(machines))] for count in range(1, len(order))
    ]
    return [(["both"] * len(machines), False), *((roles, pinned) for roles in splits for pinned in (False, True))]


def _simulate(machines: list[Machine], shape: Shape, gap_s: float, link_bytes_per_s: float) -> list[dict[str, Any]]:
    rows = []
    for roles, pinned in _layouts(machines):
        route = "local" if roles[0] == "both" else "auto"
        policy = POLICIES[route](gap_s, CoordinatorConfig.max_hold_ms / 1000)
        runs = [
            run(Cluster(machines, roles, policy, link_bytes_per_s, pinned), closed_loop(shape, seed))
            for seed in range(_SEEDS)
        ]
        rows.append({"roles": roles, "pinned": pinned, "route": route, **medians(list(map(summarize, runs)))})
    return rows


@options.command("plan")
@options.flag(
    "--machine",
    "One machine: its prefill tokens/s, its decode tokens/s for one stream, and what each further stream adds to a "
    "step (by default 1, as on a CPU; about 0.05 on a GPU). Repeat for each.",
    type=options.Parsed("prefill,decode[,share]", _machine),
    multiple=True,
    required=True,
)
@options.flag("--link-mbit", "The speed of the links.", type=click.FloatRange(0.001), default=1000)
@options.flag(
    "--state-kb",
    "State per token: a trace's state_bytes over its prompt_tokens.",
    type=click.FloatRange(0),
    default=128,
)
@options.flag("--max-gap-ms", "As for the coordinator.", type=click.IntRange(1), default=CoordinatorConfig.max_gap_ms)
@shape_flags
@options.as_json
def command(
    machine: tuple[Machine, ...], link_mbit: float, state_kb: float, max_gap_ms: int, as_json: bool, **shape: Any
) -> None:
    """Simulate a workload on your machines, to see whether splitting pays and which roles to give."""
    machines = [
        replace(each, state_token_bytes=int(state_kb * 1000), prompt_tokens=shape["prompt_tokens"]) for each in machine
    ]
    whole, *splits = rows = _simulate(machines, Shape(**shape), max_gap_ms / 1000, link_mbit * 1e6 / 8)
    split = max(splits, key=lambda row: row["tokens_per_s"], default=whole)
    pays = split["tokens_per_s"] > _MARGIN * whole["tokens_per_s"]
    if as_json:
        click.echo(
            json.dumps({"simulated": True, "splitting_pays": pays, "best": split if pays else whole, "layouts": rows})
        )
        return
    columns = ("tokens_per_s", "first_token_p50_s", "gap_p99_ms", "worst_gap_ms")
    lines = [
        [
            ", ".join(row["roles"]) + (" (pinned)" if row["pinned"] else ""),
            *(display.figure(row[name]) for name in columns),
        ]
        for row in rows
    ]
    click.echo("Simulated, not measured.\n\n" + display.table([["roles, in the order given", *columns], *lines]) + "\n")
    if pays:
        gain = split["tokens_per_s"] / whole["tokens_per_s"] - 1
        pin = ", with --pin-role" if split["pinned"] else ""
        click.echo(f"Splitting pays, by {gain:.0%} in throughput. Give the roles {', '.join(split['roles'])}{pin}.")
    else:
        click.echo("Splitting does not raise the throughput here. Give every machine --role both.")
