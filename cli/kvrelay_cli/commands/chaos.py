"""kvrelay chaos"""

import dataclasses
import json
import secrets
import shlex
import signal
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kvrelay._child import flags
from kvrelay_chaos.settings import Settings
from kvrelay_chaos.tiny_models import FAMILIES
from kvrelay_cli import display, options

if TYPE_CHECKING:
    from kvrelay_chaos.checker import Report

_SHOWN_PROBLEMS = 20
_COUNT = click.IntRange(1)


def _fault_names(text: str) -> tuple[str, ...]:
    from kvrelay_chaos.faults import KINDS

    names = tuple(name.strip() for name in text.split(","))
    if unknown := [name for name in names if name not in KINDS]:
        raise ValueError(f"there is no fault {unknown[0]!r}: choose from {', '.join(KINDS)}")
    return names


def _repeat_command(settings: Settings) -> str:
    defaults = vars(Settings())
    chosen = {name: value for name, value in vars(settings).items() if name == "seed" or value != defaults[name]}
    return shlex.join(["kvrelay", "chaos", *flags(chosen)])


def _summary(report: "Report", settings: Settings) -> str:
    def seconds(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f} s"

    faults: list[list[object]] = [["FAULT", "TRIED", "LANDED", "PAUSED A STREAM", "MEDIAN PAUSE", "LONGEST"]]
    faults += [
        [k, p.tried, p.landed, p.paused, seconds(p.median_s), seconds(p.max_s)] for k, p in report.pauses.items()
    ]
    memory = [["SERVER", "PEAK RSS", "LONGEST LIFE", "RSS AFTER A QUARTER OF IT", "AT ITS END"]]
    memory += [
        [node, display.size(m.peak_bytes), f"{m.life_s:.0f} s", display.size(m.warm_bytes), display.size(m.last_bytes)]
        for node, m in report.memory.items()
    ]
    standard = "bit for bit"
    if settings.tolerance:
        standard = (
            f"within {settings.tolerance:g} (largest drift {report.largest_drift:.2g}, "
            f"{report.undecided_tokens} draws too close to call)"
        )
    totals = [
        ["requests", f"{report.requests}: {report.answered} answered, {report.cancelled} cancelled by their clients"],
        ["served", f"{report.handoffs} handoffs, {report.cache_hits} cache hits, {report.stalled} stalled readers"],
        ["models", ", ".join(f"{model} {count}" for model, count in report.requests_by_model.items())],
        ["drafts", f"{report.accepted} of {report.drafted} tokens accepted"],
        ["fallbacks", ", ".join(f"{reason} {count}" for reason, count in report.fallbacks.items()) or "none"],
        ["checked", f"{report.checked_tokens} tokens, {standard}"],
        ["faults", f"{report.faults} landed"],
        ["wrong", str(report.wrong)],
        ["failed", f"{report.failed}" + (f", and {report.excused} while no worker was up" if report.excused else "")],
        ["leaked", str(report.leaked)],
    ]
    problems = [display.printable(problem) for problem in report.problems[:_SHOWN_PROBLEMS]]
    if len(report.problems) > _SHOWN_PROBLEMS:
        problems.append(f"and {len(report.problems) - _SHOWN_PROBLEMS} more, in report.json")
    verdict = "All promises held." if report.ok else "\n".join(["FAILED", *problems])
    return "\n\n".join([display.table(faults), display.table(memory), display.table(totals), verdict])


@options.command("chaos")
@options.flag("--seed", "Decides the requests and the faults. By default, random.", type=int)
@options.flag("--duration", "Go on for at least this long.", type=options.SECONDS, default=Settings.duration)
@options.flag("--requests", "Go on until this many requests have ended.", type=_COUNT, default=Settings.requests)
@options.flag("--faults", "Go on until this many faults have landed.", type=_COUNT, default=Settings.faults)
@options.flag("--model", "A GGUF file or hf:org/repo[:quant]; implies --exact. By default, a tiny model.")
@options.flag("--family", "The tiny model's architecture.", type=click.Choice(list(FAMILIES)), default=Settings.family)
@options.flag("--exact", "Run the workers with --exact, and demand the reference's logprobs bit for bit.", is_flag=True)
@options.flag(
    "--speculate",
    "How the workers draft; with draft, the model drafts for itself. By default, ngram unless the run is exact.",
    type=click.Choice(["off", "ngram", "mtp", "draft"]),
)
@options.flag("--mmproj", "The projector of --model, as for a worker. A tiny model has one of its own.")
@options.flag("--only", "Use only these faults, such as kill,freeze.", type=options.Parsed("name,...", _fault_names))
@options.flag("--prefill", "Prefill workers.", type=click.IntRange(1, 16), default=Settings.prefill)
@options.flag("--decode", "Decode workers.", type=click.IntRange(1, 16), default=Settings.decode)
@options.flag(
    "--hosts",
    "Hosts, which offer one model more than they have room for. Each model has weights of its own.",
    type=click.IntRange(0, 8),
    default=Settings.hosts,
)
@options.flag("--lenders", "Lenders of the first decode worker.", type=click.IntRange(0, 8), default=Settings.lenders)
@options.flag("--reloads", "Secure the cluster, and change its keys, certificates and lists of workers.", is_flag=True)
@options.flag("--clients", "Requests at a time.", type=click.IntRange(1, 128), default=Settings.clients)
@options.flag("--threads", "Threads per worker.", type=click.IntRange(1, 512), default=Settings.threads)
@options.flag("--same-weights", "Leave out the worker with other weights, and its copy of the model.", is_flag=True)
@options.flag(
    "--worker-timeout",
    "Seconds after which a silent worker, or a step, counts as frozen.",
    type=click.FloatRange(1, 10),
    default=Settings.worker_timeout,
)
@options.flag(
    "--patience",
    "Seconds that a server gets to start or drain, and the healed cluster to finish its requests.",
    type=click.FloatRange(1, 86400),
    default=Settings.patience,
)
@options.flag(
    "--out",
    "A new or empty folder for the history, logs and picture. By default, a temporary one.",
    type=click.Path(file_okay=False, path_type=Path),
)
@options.as_json
def command(seed: int | None, out: Path | None, as_json: bool, **values: Any) -> None:
    """Break a cluster on this machine in many ways, and check every answer that it gives."""
    from kvrelay_chaos.run import TIMELINE_FILE, run

    settings = Settings(seed=secrets.randbelow(10**6) if seed is None else seed, **options.given(values))
    folder, repeat = out or Path(tempfile.mkdtemp(prefix="kvrelay-chaos-")), _repeat_command(settings)
    # A frozen server cannot notice that we are gone, so these signals must clean up as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    click.echo(f"{repeat}  # writing to {folder}", err=True)
    try:
        report = run(settings, folder, lambda news: click.echo(news, err=True))
    except OSError as error:
        raise click.ClickException(str(error)) from None
    facts = {"ok": report.ok, "seed": settings.seed, "tolerance": settings.tolerance, "command": repeat}
    document = json.dumps({**facts, "out": str(folder), **dataclasses.asdict(report)})
    (folder / "report.json").write_text(document + "\n")
    if as_json:
        click.echo(document)
    else:
        click.echo(f"\n{_summary(report, settings)}\n\npicture: {folder / TIMELINE_FILE}\nrepeat:  {repeat}")
    if not report.ok:
        raise click.exceptions.Exit(1)
