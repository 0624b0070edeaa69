"""The flags that describe a workload, for `bench`, `check` and `plan`."""

from pathlib import Path

import click

from kvrelay_cli import options
from kvrelay_cli.bench.workloads import Shape


def _range(text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    if not (low.isdecimal() and (high or low).isdecimal() and 1 <= int(low) <= int(high or low)):
        raise ValueError(f"{text!r} is not a count, or a range such as 96-160")
    return int(low), int(high or low)


_load = options.under("The load")

shape_flags = options.together(
    _load("--prompt-tokens", "The length of each prompt.", type=click.IntRange(1), default=Shape.prompt_tokens),
    _load("--output-tokens", "The length of the answers.", type=options.Parsed("n[-m]", _range), default="96-160"),
    _load(
        "--clients",
        "Clients that each wait for one answer at a time. A layout has room for this many.",
        type=click.IntRange(1),
        default=Shape.clients,
    ),
    _load("--requests", "Requests in one run.", type=click.IntRange(1), default=Shape.requests),
)

llama_server_flag = options.flag(
    "--llama-server",
    "The peer's program.",
    topic="Servers",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
)
