"""Reads a command's text, and turns its PROMPT into the SDK's arguments."""

import io
import sys
from collections.abc import Iterator
from typing import Any, cast

import click
import webencodings


def standard_input() -> Iterator[str]:
    """Its text, piece by piece as it comes. It is UTF-8, or UTF-16 with a byte order mark as Windows shells write."""
    pipe = cast(io.BufferedReader, sys.stdin.buffer)
    try:
        yield from cast(Iterator[str], webencodings.iter_decode(iter(pipe.read1, b""), "utf-8", errors="strict")[0])
    except UnicodeDecodeError as error:
        raise click.ClickException(f"the input is not UTF-8 text: {error.reason}") from None


def prompt_arguments(prompt: str, raw: bool, system: str | None) -> dict[str, Any]:
    """The SDK's `prompt` or `messages`. A PROMPT of - is read from standard input."""
    if not (prompt := "".join(standard_input()) if prompt == "-" else prompt):
        raise click.ClickException("the prompt is empty")
    if raw and system:
        raise click.UsageError("--system needs the chat template, so it cannot go with --raw")
    messages = [{"role": "system", "content": system}] if system else []
    return {"prompt": prompt} if raw else {"messages": [*messages, {"role": "user", "content": prompt}]}
