"""kvrelay check"""

import random
import shlex
import tempfile
from pathlib import Path

import click

from kvrelay_chaos import tiny_models
from kvrelay_cli import display, options
from kvrelay_cli.bench.flags import llama_server_flag
from kvrelay_cli.bench.servers import cluster
from kvrelay_cli.bench.workloads import words
from kvrelay_cli.commands import bench
from kvrelay_cli.pairs import Pair, compare_pairs
from kvrelay_cli.sharing import gpu_names

# Several pages and a tail, and enough tokens after them to show a wrong page.
_PROMPT_TOKENS, _ANSWER_TOKENS = 700, 16


def is_sound(pair: Pair, tolerance: float) -> bool:
    """Whether there was a handoff, and it drifted no more than the two devices' arithmetic explains."""
    return not pair.failed and pair.drift is not None and pair.drift <= tolerance + 2 * (pair.alone_drift or 0)


def _pairs(model: Path, gpus: list[str]) -> list[Pair]:
    """A handoff in each direction between any two GPUs, and the CPU. A device that is alone gets a second worker."""
    devices = {f"both-{name}": name for name in gpus} | {"both-CPU": "none"}
    if len(gpus) < 2:
        first = next(iter(devices))
        devices[f"{first}-2"] = devices[first]
    workers = {name: {"device": [device], "ctx": 4096, "slots": 2} for name, device in devices.items()}
    with cluster(model, workers, route="remote") as running:
        client = running.client
        prompt = client.tokenize(words(random.Random(0), _PROMPT_TOKENS))[:_PROMPT_TOKENS]
        return list(compare_pairs(client, client.status().workers, prompt, _ANSWER_TOKENS))


def _check_handoffs(families: tuple[str, ...], tolerance: float) -> bool:
    gpus = gpu_names()
    click.echo(f"GPUs: {', '.join(gpus) or 'none that this build of llama.cpp finds'}\n")
    rows: list[list[object]] = [["FAMILY", "FROM", "TO", "HANDOFF DRIFT", "DRIFT ALONE", ""]]
    sound = True
    with tempfile.TemporaryDirectory() as folder:
        for family in families:
            click.echo(f"handoffs: {family}", err=True)
            for pair in _pairs(tiny_models.write(Path(folder, f"{family}.gguf"), family), gpus):
                ends = (name.removeprefix("both-") for name in (pair.sender, pair.receiver))
                drifts = ("-" if drift is None else f"{drift:.5f}" for drift in (pair.drift, pair.alone_drift))
                verdict = "ok" if is_sound(pair, tolerance) else f"FAILED {pair.problem}"
                rows.append([family, *ends, *drifts, verdict])
                sound &= verdict == "ok"
    click.echo(display.table(rows) + "\n")
    return sound


@options.command("check")
@options.flag(
    "--family",
    "A kind of model whose handoffs to check. May be repeated. By default, all.",
    type=click.Choice(list(tiny_models.FAMILIES)),
    multiple=True,
)
@options.flag(
    "--tolerance",
    "The mean drift in logprobs that passes, beyond twice that between the two devices alone.",
    type=click.FloatRange(0),
    default=0.005,
)
@options.flag("--bench", "Go on to measure the speed.", "measure", is_flag=True, default=True)
@options.flag("--model", "The model whose speed to measure.", default="synthetic:8b")
@llama_server_flag
def command(family: tuple[str, ...], tolerance: float, measure: bool, model: str, llama_server: Path | None) -> None:
    """Check handoffs between this machine's devices, and measure it beside llama-server. Nothing is downloaded.

    \b
    Example:
      kvrelay check --llama-server build/bin/llama-server
    """
    if not _check_handoffs(family or tuple(tiny_models.FAMILIES), tolerance):
        raise click.ClickException("some handoffs are wrong on these devices")
    if not measure:
        return
    # A GPU shows its speed only under many streams.
    load = ["--clients=32", "--requests=96", "--prompt-tokens=2048"] if gpu_names() else []
    peer = [f"--llama-server={llama_server}"] if llama_server else []
    for arguments in ([f"--model={model}", *load], ["--workload=sampling", "--workload=state"]):
        line = [*arguments, *peer, "--repeats=1"]
        click.echo(f"kvrelay bench {shlex.join(line)}\n")
        bench.command.main(line, "kvrelay bench", standalone_mode=False)
