"""The flags that describe a workload, for `bench` and `plan`."""

import click

from kvrelay_cli import options
from kvrelay_cli.bench.workloads import Shape


def _range(text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    if not (low.isdecimal() and (high or low).isdecimal() and 1 <= int(low) <= int(high or low)):
        raise ValueError(f"{text!r} is not a count, or a range such as 96-160")
    return int(low), int(high or low)


shape_flags = options.together(
    options.flag("--prompt-tokens", "The length of each prompt.", type=click.IntRange(1), default=Shape.prompt_tokens),
    options.flag(
        "--output-tokens", "The length of the answers.", type=options.Parsed("n[-m]", _range), default="96-160"
    ),
    options.flag(
        "--clients", "Clients that each wait for one answer at a time.", type=click.IntRange(1), default=Shape.clients
    ),
    options.flag("--requests", "Requests in one run.", type=click.IntRange(1), default=Shape.requests),
)
