"""kvrelay state"""

import dataclasses
import json

import click

from kvrelay import Client, StateInfo, inspect_state
from kvrelay_cli import display, options
from kvrelay_cli.options import security
from kvrelay_cli.options.base import Command
from kvrelay_cli.prompt import prompt_arguments


def _show(info: StateInfo, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(info)))
        return
    rows = [
        ("format", f"version {info.version}"),
        ("model", info.model),
        *info.fingerprint.items(),
        ("cache salt", info.cache_salt or "none"),
        ("tokens", len(info.tokens)),
        ("checkpoints", ", ".join(map(str, info.checkpoints)) or "none"),
        ("state", f"{display.size(info.state_bytes)}, in a file of {display.size(info.file_bytes)}"),
    ]
    click.echo(display.table(rows))


@click.group("state")
def command() -> None:
    """Save a prompt's state to a file, and load it into any compatible cluster."""


@command.command(cls=Command)
@click.argument("file", type=click.Path())
@click.argument("prompt")
@security.connected
@options.raw
@options.prompting
@options.as_json
def save(
    file: str,
    prompt: str,
    client: Client,
    raw: bool,
    system: str | None,
    model: str | None,
    cache_salt: str | None,
    as_json: bool,
) -> None:
    """Evaluate PROMPT, and write its state to FILE. A PROMPT of - is read from standard input."""
    _show(
        client.save_state(file, model=model, cache_salt=cache_salt, **prompt_arguments(prompt, raw, system)),
        as_json,
    )


@command.command(cls=Command)
@click.argument("file", type=click.Path())
@security.connected
@options.as_json
def load(file: str, client: Client, as_json: bool) -> None:
    """Put the state in FILE into the cluster's cache."""
    loaded = client.load_state(file)
    summary = f"{loaded.worker} has cached {loaded.n_tokens} tokens, {display.size(loaded.state_bytes)}"
    if loaded.rebuilt:
        summary += ", evaluated again since the file's layout is outdated: save it anew to spare that"
    click.echo(json.dumps(dataclasses.asdict(loaded)) if as_json else display.printable(summary))


@command.command(cls=Command)
@click.argument("file", type=click.Path())
@options.as_json
def inspect(file: str, as_json: bool) -> None:
    """Check FILE, and show what it holds. This needs no cluster."""
    _show(inspect_state(file), as_json)
