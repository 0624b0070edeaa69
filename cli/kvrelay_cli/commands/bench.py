"""kvrelay bench"""

import itertools
import json
import math
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click
import uvloop

from kvrelay._credentials import Credentials
from kvrelay_cli import display, options
from kvrelay_cli.bench import plot, probes, servers
from kvrelay_cli.bench.flags import shape_flags
from kvrelay_cli.bench.loads import LOADS, LoadOptions, run_load
from kvrelay_cli.bench.samples import medians
from kvrelay_cli.bench.scale import scale
from kvrelay_cli.bench.target import BenchError, Target
from kvrelay_cli.bench.workloads import Shape
from kvrelay_cli.options import security
from kvrelay_worker import models

_PROBES = {**probes.PROBES, "scale": scale}


def _target(text: str) -> Target:
    name, _, urls = text.partition("=") if "://" not in text.partition("=")[0] else (text, "", text)
    if not all(url.startswith(("http://", "https://")) for url in urls.split(",")):
        raise ValueError(f"{text!r} is not [name=]http://host:port")
    return Target(name, urls.split(","))


def _rates(text: str) -> tuple[float, ...]:
    rates = tuple(map(float, text.split(",")))
    if not all(0 < rate < math.inf for rate in rates):
        raise ValueError("every rate must be above zero")
    return rates


def _table(workload: str, result: dict[str, Any]) -> str:
    columns: dict[str, dict[str, float]] = result["medians"]
    rows = [[name, *(display.figure(each[name]) for each in columns.values())] for name in next(iter(columns.values()))]
    return display.table([[workload, *columns], *rows]) + "\n"


@click.command("bench")
@options.flag(
    "--workload",
    f"May be repeated. {', '.join(LOADS)} drive any server; the others each measure one feature of kvrelay.",
    type=click.Choice([*LOADS, *_PROBES]),
    multiple=True,
    default=["mixed"],
)
@options.flag(
    "--url",
    "A running OpenAI-compatible server; several, with commas, get a least-loaded choice. May be repeated.",
    type=options.Parsed("[name=]url,...", _target),
    multiple=True,
)
@options.flag(
    "--layout",
    "A server to start here. May be repeated. By default and with no --url: kvrelay, and all of llama-server's.",
    type=click.Choice(servers.LAYOUTS),
    multiple=True,
)
@options.flag(
    "--llama-server",
    "The peer's program.",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
)
@options.model
@shape_flags
@options.flag("--rates", "Arrivals per second for poisson. By default, a search.", type=options.Parsed("r,...", _rates))
@options.flag("--prefill-s", "For goodput: an unloaded one-core prefill. By default, measured.", type=options.SECONDS)
@options.flag("--repeats", "Runs, of which the medians are shown.", type=click.IntRange(1), default=3)
@security.http_caller
@options.flag("--plot", "Write an SVG of the loads here.", "plot_file", type=click.File("w", lazy=False))
@options.as_json
def command(
    workload: tuple[str, ...],
    url: tuple[Target, ...],
    layout: tuple[str, ...],
    llama_server: Path | None,
    model: str,
    rates: tuple[float, ...] | None,
    prefill_s: float | None,
    repeats: int,
    plot_file: Any,
    as_json: bool,
    **shape: Any,
) -> None:
    """Measure kvrelay and its peers with one client, in turns."""
    if not layout and not url:
        layout = ("kvrelay", *(name for name in servers.LAYOUTS if llama_server and name.startswith("llama")))
    if len({*layout, *(target.name for target in url)}) < len(layout) + len(url):
        raise click.UsageError("two servers have the same name")
    credentials = Credentials(**security.take_credentials(shape))
    api_key = next(iter(credentials.keys), None)
    for target in url:
        target.trust(credentials)
    loads, results = [name for name in workload if name in LOADS], dict[str, Any]()
    path = models.resolve(model).paths[0] if layout or len(loads) < len(workload) else Path()

    def record(name: str, result: dict[str, Any]) -> None:
        results[name] = result
        if not as_json:
            click.echo(_table(name, result))

    try:
        if "poisson" in loads and layout and not prefill_s:
            prefill_s = probes.one_core_prefill_s(path, shape["prompt_tokens"])
        settings = LoadOptions(Shape(**shape), repeats, rates or (), prefill_s, api_key)
        with ExitStack() as stack:
            started = [servers.start_layout(stack, name, path, llama_server) for name in layout if loads]
            for name in loads:
                record(name, uvloop.run(run_load(name, [*started, *url], settings)))
        for name in (name for name in workload if name in _PROBES):
            with closing(_PROBES[name](path)) as figures:
                runs = list(itertools.islice(figures, repeats))
            record(name, {"medians": {"kvrelay": medians(runs)}, "runs": {"kvrelay": runs}})
    except BenchError as error:
        raise click.ClickException(str(error)) from None
    if plot_file:
        plot_file.write(plot.draw({name: results[name] for name in loads}))
    if as_json:
        click.echo(json.dumps(results))
