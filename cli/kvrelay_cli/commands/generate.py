"""kvrelay generate"""

import dataclasses
import json
import sys
from typing import Any

import click

from kvrelay import Client, Completion
from kvrelay_cli import display, options


def _read_prompt(prompt: str) -> str:
    if prompt != "-":
        return prompt
    data = sys.stdin.buffer.read()
    # Windows shells and editors write a byte order mark, and some write UTF-16.
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise click.ClickException(f"the prompt is not UTF-8 text: byte {error.start} is not valid") from None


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


@click.command("generate")
@click.argument("prompt")
@options.coordinators
@options.flag("--raw", "Send the prompt as it is, without the chat template.", is_flag=True)
@options.sampling
@options.flag("--stop", "A string that ends the answer. May be repeated.", multiple=True)
@options.flag("--logprobs", "With --json: list this many most likely tokens at each step.", type=int)
@options.flag("--timeout", "A limit on the whole request.", type=options.SECONDS)
@options.flag("--trace", "Print how the request was served, on standard error.", is_flag=True)
@options.as_json
def command(
    prompt: str, grpc: tuple[str, ...], raw: bool, system: str | None, trace: bool, as_json: bool, **values: Any
) -> None:
    """Stream the answer to PROMPT. A PROMPT of - is read from standard input."""
    if not (prompt := _read_prompt(prompt)):
        raise click.ClickException("the prompt is empty")
    if raw and system:
        raise click.UsageError("--system needs the chat template, so it cannot go with --raw")
    messages = [{"role": "system", "content": system}] if system else []
    values |= {"prompt": prompt} if raw else {"messages": [*messages, {"role": "user", "content": prompt}]}
    bar = display.ProgressBar()
    with Client(grpc) as client, client.stream(on_progress=None if as_json else bar, **values) as stream:
        if not as_json:
            display.show_answer(stream, bar)
        completion = stream.result()
    if as_json:
        click.echo(json.dumps(_as_json(completion)))
    if trace:
        click.echo(display.trace_report(completion.trace, len(completion.tokens)), err=True)
