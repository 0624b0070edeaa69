"""Turns the PROMPT of a command into the SDK's arguments."""

import sys
from typing import Any

import click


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


def prompt_arguments(prompt: str, raw: bool, system: str | None) -> dict[str, Any]:
    if not (prompt := _read_prompt(prompt)):
        raise click.ClickException("the prompt is empty")
    if raw and system:
        raise click.UsageError("--system needs the chat template, so it cannot go with --raw")
    messages = [{"role": "system", "content": system}] if system else []
    return {"prompt": prompt} if raw else {"messages": [*messages, {"role": "user", "content": prompt}]}
