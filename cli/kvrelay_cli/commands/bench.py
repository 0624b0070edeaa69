"""kvrelay bench"""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import uvloop
from click.core import ParameterSource

from kvrelay._credentials import Credentials
from kvrelay_cli import display, options
from kvrelay_cli.bench import host_work, loading, plot, probes, scheduling, servers, traces
from kvrelay_cli.bench.flags import llama_server_flag, shape_flags
from kvrelay_cli.bench.lending import lending
from kvrelay_cli.bench.loads import LOADS, SWEPT_LOADS, TRACE_LOADS, LoadOptions, run_load
from kvrelay_cli.bench.samples import medians
from kvrelay_cli.bench.scale import scale
from kvrelay_cli.bench.servers import Figures, Setup
from kvrelay_cli.bench.target import Target
from kvrelay_cli.bench.workloads import Shape
from kvrelay_cli.options import security
from kvrelay_common.settings import number
from kvrelay_worker import models

_PROBES: dict[str, Callable[[Setup], Figures]] = {
    probe.__name__: probe
    for probe in (
        *probes.PROBES,
        scale,
        lending,
        host_work.sampling,
        host_work.state,
        host_work.archive,
        loading.loading,
        scheduling.urgent,
        scheduling.slowed,
    )
}
# The models that these workloads take when --model is not given.
_OWN_MODELS = {"sampling": "synthetic:wide-vocab", "state": "synthetic:wide-state", "archive": "synthetic:wide-state"}


def _servers(text: str) -> tuple[str, list[str]]:
    name, _, urls = text.partition("=") if "://" not in text.partition("=")[0] else (text, "", text)
    if not all(url.startswith(("http://", "https://")) for url in urls.split(",")):
        raise ValueError(f"{text!r} is not [name=]http://host:port")
    return name, urls.split(",")


def _factor(text: str) -> float:
    """A number above zero, which may be written as a fraction."""
    numerator, slash, denominator = text.partition("/")
    try:
        factor = float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        factor = math.nan
    if not 0 < factor < math.inf:
        raise ValueError(f"{text!r} is not a number above zero, such as 2, 0.1 or 1/16")
    return factor


def _trace_file(text: str) -> Path | None:
    # KVRELAY_TRACE is also the variable of a switch, that of `generate --trace`.
    return None if text.lower() in ("0", "1", "true", "false", "yes", "no", "on", "off") else Path(text)


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def _with_trace(settings: LoadOptions, values: dict[str, Any]) -> LoadOptions:
    whole = traces.read_trace(values["trace"])
    return replace(
        settings,
        trace=traces.select(whole, values["sessions"], values["requests"] if _is_given("requests") else None),
        scaling=traces.Scaling(values["scale"], values["block_tokens"] or traces.block_tokens_of(whole)),
        speedup=values["speedup"],
        max_idle_s=values["max_idle"],
    )


def _run_loads(
    loads: Sequence[str], layouts: Sequence[str], remote: Sequence[Target], setup: Setup, settings: LoadOptions
) -> Iterator[tuple[str, dict[str, Any]]]:
    with ExitStack() as stack:
        longest_tokens = max(settings.longest_tokens(load) for load in loads)
        started = [servers.start_layout(stack, name, setup, settings.shape.clients, longest_tokens) for name in layouts]
        for load in loads:
            prefill_s = settings.prefill_s
            if load in SWEPT_LOADS and layouts and not prefill_s:
                prefill_s = probes.one_core_prefill_s(setup.model, settings.mean_prompt_tokens(load))
            yield load, uvloop.run(run_load(load, [*started, *remote], replace(settings, prefill_s=prefill_s)))


def _run_probe(name: str, setup: Setup, repeats: int) -> dict[str, Any]:
    with closing(_PROBES[name](setup)) as figures:
        runs = list(itertools.islice(figures, repeats))
    return {"medians": {"kvrelay": medians(runs)}, "runs": {"kvrelay": runs}}


_servers_flag, _load, _trace = options.under("Servers"), options.under("The load"), options.under("Traces")
_FACTOR = options.Parsed("x", _factor)


@options.command("bench")
@_load(
    "--workload",
    f"May be repeated. {', '.join(LOADS)} drive any server; {', '.join(_PROBES)} each measure one feature of kvrelay. "
    "By default mixed, or trace with --trace.",
    type=click.Choice([*LOADS, *_PROBES]),
    metavar="NAME",
    multiple=True,
)
@_servers_flag(
    "--url",
    "A running OpenAI-compatible server; several, with commas, get a least-loaded choice. May be repeated.",
    type=options.Parsed("[name=]url,...", _servers),
    multiple=True,
)
@_servers_flag("--sticky", "Keep each conversation on the server of its --url that it started on.", is_flag=True)
@_servers_flag(
    "--layout",
    f"A server to start here: {', '.join(servers.LAYOUTS)}. May be repeated. By default and with no --url: kvrelay, "
    "and llama-server's.",
    type=click.Choice(servers.LAYOUTS),
    metavar="NAME",
    multiple=True,
)
@llama_server_flag
@options.model
@shape_flags
@_load(
    "--rates",
    "Arrivals per second for poisson and goodput. By default, a search.",
    type=options.Parsed("r,...", lambda text: tuple(map(_factor, text.split(",")))),
)
@_load("--prefill-s", "For goodput: an unloaded one-core prefill. By default, measured.", type=options.SECONDS)
@_load(
    "--state-mib",
    "The state that `state` moves; `archive` writes a quarter of it.",
    type=click.IntRange(1),
    default=Setup.state_mib,
)
@_load("--state-dir", "Keeps state's long prompt evaluated between runs.", type=click.Path(path_type=Path))
@_load("--delay-ms", "For lending: a delay each way to every lender.", type=number(0, 1000), default="0")
@_load("--repeats", "Runs, of which the medians are shown.", type=click.IntRange(1), default=3)
@_trace(
    "--trace",
    "Recorded traffic: Mooncake's JSONL or Azure's CSV.",
    metavar="FILE",
    type=options.Parsed("file", _trace_file),
)
@_trace("--scale", "Multiplies the lengths of its prompts and answers.", type=_FACTOR, default="1")
@_trace("--speedup", "Divides its times and delays.", type=_FACTOR, default="1")
@_trace("--max-idle", "A pause in which no request runs is cut to this.", type=options.SECONDS, default=2)
@_trace("--sessions", "Take only its first sessions. --requests takes only its first requests.", type=click.IntRange(1))
@_trace("--block-tokens", "What one of hash_ids stands for. By default, as the lengths show.", type=click.IntRange(1))
@security.http_caller
@options.flag("--plot", "Write an SVG of the loads here.", "plot_file", type=click.File("w", lazy=False))
@options.as_json
def command(workload: tuple[str, ...], layout: tuple[str, ...], as_json: bool, **values: Any) -> None:
    """Measure kvrelay and its peers with one client, in turns.

    \b
    Examples:
      kvrelay bench --model synthetic:8b --llama-server build/bin/llama-server
      kvrelay bench --url http://127.0.0.1:8080 --trace conversation_trace.jsonl --scale 1/16 --requests 200
    """
    workload = workload or (("trace",) if values["trace"] else ("mixed",))
    loads, results = [name for name in workload if name in LOADS], dict[str, Any]()
    has_trace = bool(set(loads) & set(TRACE_LOADS))
    if has_trace and not values["trace"]:
        raise click.UsageError(f"the workloads {' and '.join(TRACE_LOADS)} need --trace")
    if not layout and not values["url"]:
        peers = ("llama-one", "llama-one-b64", "llama-two", *(["llama-two-sticky"] if has_trace else []))
        layout = ("kvrelay", *(peers if values["llama_server"] else ()))
    remote = [Target(name, urls, sticky=values["sticky"]) for name, urls in values["url"]]
    if len({*layout, *(target.name for target in remote)}) < len(layout) + len(remote):
        raise click.UsageError("two servers have the same name")
    credentials = Credentials(**security.take_credentials(values))
    for target in remote:
        target.trust(credentials)
    shape = Shape(values["prompt_tokens"], values["output_tokens"], values["clients"], values["requests"])
    settings = LoadOptions(
        shape=shape,
        repeats=values["repeats"],
        rates=values["rates"] or (),
        prefill_s=values["prefill_s"],
        api_key=next(iter(credentials.keys), None),
    )
    if has_trace:
        settings = _with_trace(settings, values)

    def setup(name: str | None) -> Setup:
        spec = values["model"] if _is_given("model") else _OWN_MODELS.get(name or "", values["model"])
        path = models.resolve(spec).paths[0] if name or layout else Path()
        return Setup(
            path, values["llama_server"], shape, values["state_mib"], values["state_dir"], values["delay_ms"] / 1000
        )

    measured = itertools.chain(
        _run_loads(loads, layout, remote, setup(None), settings) if loads else (),
        ((name, _run_probe(name, setup(name), settings.repeats)) for name in workload if name in _PROBES),
    )
    for name, result in measured:
        results[name] = result
        if not as_json:
            click.echo(display.figures(name, result["medians"]))
    if values["plot_file"]:
        values["plot_file"].write(plot.draw({name: results[name] for name in loads}))
    if as_json:
        click.echo(json.dumps(results))
