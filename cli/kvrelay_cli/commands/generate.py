"""kvrelay generate"""

import dataclasses
import json
from typing import Any

import click

from kvrelay import Client, Completion
from kvrelay_cli import display, options
from kvrelay_cli.options import security
from kvrelay_cli.prompt import prompt_arguments


def _as_json(completion: Completion) -> dict[str, Any]:
    choice = completion.choices[0]
    result: dict[str, Any] = {
        "text": choice.text,
        "tokens": choice.tokens,
        "finish_reason": choice.finish_reason,
        "reasoning": choice.reasoning,
        "seed": completion.started.seed,
        "trace": dataclasses.asdict(completion.trace),
    }
    if choice.logprobs:
        result["logprobs"] = [
            {
                "token": entry.chosen.token,
                "logprob": entry.chosen.logprob,
                "top": [{"token": other.token, "logprob": other.logprob} for other in entry.top],
            }
            for entry in choice.logprobs
        ]
    return result


@options.command("generate")
@click.argument("prompt")
@security.connected
@options.raw
@options.sampling
@options.flag("--stop", "A string that ends the answer. May be repeated.", multiple=True)
@options.flag("--logprobs", "With --json: list this many most likely tokens at each step.", type=int)
@options.flag("--timeout", "A limit on the whole request.", type=options.SECONDS)
@options.flag("--trace", "Print how the request was served, on standard error.", is_flag=True)
@options.as_json
def command(
    prompt: str, client: Client, raw: bool, system: str | None, trace: bool, as_json: bool, **values: Any
) -> None:
    """Stream the answer to PROMPT. A PROMPT of - is read from standard input.

    \b
    Example:
      kvrelay generate "Name three rivers." --temperature 0 --trace
    """
    values |= prompt_arguments(prompt, raw, system)
    bar = display.ProgressBar()
    with client.stream(on_progress=None if as_json else bar, **values) as stream:
        if not as_json:
            display.show_answer(stream, bar)
        completion = stream.result()
    if as_json:
        click.echo(json.dumps(_as_json(completion)))
    if trace:
        click.echo(display.trace_report(completion.trace, len(completion.tokens)), err=True)
