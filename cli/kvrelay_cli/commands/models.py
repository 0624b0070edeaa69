"""kvrelay models"""

import dataclasses
import json
import sys
import time
from collections.abc import Callable, Sequence

import click
from tqdm import tqdm

from kvrelay import Client, HostStatus, Model, Status
from kvrelay_cli import display, options
from kvrelay_cli.options import security
from kvrelay_cli.options.base import Command

_CALL_S = 15.0
_POLL_S = 0.1

_host = options.flag(
    "--on-host", "Only this host, by its id or address.", "host", metavar="ID", default="", show_default=False
)
_wait = options.together(
    options.flag("--wait", "Return only once it is done.", is_flag=True, default=True),
    options.flag("--timeout", "The longest to wait.", type=options.SECONDS, default=3600),
)


class _Models(click.Group):
    """Lists the models unless another command is named."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names):
            args = ["list", *args]
        return super().parse_args(ctx, args)


@click.group("models", cls=_Models)
def command() -> None:
    """List a cluster's models, and load or unload those that its hosts offer."""


@command.command("list", cls=Command)
@security.connected
@options.as_json
def list_models(client: Client, as_json: bool) -> None:
    """Show every model, loaded or not. This is the default."""
    models = client.models(timeout=_CALL_S)
    click.echo(json.dumps(list(map(dataclasses.asdict, models))) if as_json else display.models(models))


@command.command(cls=Command)
@click.argument("model")
@security.connected
@_host
@_wait
@options.as_json
def load(client: Client, model: str, host: str, wait: bool, timeout: float, as_json: bool) -> None:
    """Have a host load MODEL, even if it has failed there before. It needs the cluster's credential."""
    started_s, asked = time.monotonic(), client.load_model(model, host=host, timeout=_CALL_S)
    with tqdm(total=100, desc="loading", unit="%", leave=False, disable=not (wait and sys.stderr.isatty())) as bar:

        def is_loaded(status: Status) -> bool:
            described = _named(status.models, asked.model)
            on_host = next((each for each in status.hosts if each.id == asked.host), None)
            if described is None or on_host is None or on_host.state != "ready":
                raise click.ClickException(f"{asked.host} no longer offers {asked.model}")
            states = _states(on_host, asked.model) - {"unloading"}
            if "loaded" in states:
                return described.status == "loaded"
            if not states:
                cause = described.failure or "it was unloaded meanwhile"
                raise click.ClickException(display.printable(f"{asked.model} could not be loaded: {cause}"))
            bar.update(round(100 * described.load_progress) - bar.n)
            return False

        if wait:
            _poll(client, is_loaded, timeout, f"{asked.model} was still loading")
    if not wait:
        told = f"{asked.host} is to load {asked.model}"
    elif asked.changed:
        told = f"{asked.host} has loaded {asked.model}, in {time.monotonic() - started_s:.1f} s"
    else:
        told = f"{asked.host} has {asked.model} already"
    click.echo(json.dumps(dataclasses.asdict(asked)) if as_json else display.printable(told))


@command.command(cls=Command)
@click.argument("model")
@security.connected
@_host
@_wait
@options.as_json
def unload(client: Client, model: str, host: str, wait: bool, timeout: float, as_json: bool) -> None:
    """Have the hosts unload MODEL once its streams have ended. A later request loads it again."""
    asked = client.unload_model(model, host=host, timeout=_CALL_S)

    def is_gone(status: Status) -> bool:
        return not any("unloading" in _states(each, asked.model) for each in status.hosts if each.id in asked.hosts)

    if wait:
        _poll(client, is_gone, timeout, f"streams of {asked.model} were still running")
    hosts = ", ".join(asked.hosts)
    told = f"{asked.model} is {'unloaded' if wait else 'being unloaded'} on {hosts}" if hosts else ""
    click.echo(json.dumps(dataclasses.asdict(asked)) if as_json else display.printable(told or f"no host has {model}"))


def _states(host: HostStatus, model: str) -> set[str]:
    return {held.state for held in host.models if held.name == model}


def _named(models: Sequence[Model], name: str) -> Model | None:
    return next((model for model in models if model.name == name), None)


def _poll(client: Client, is_done: Callable[[Status], bool], timeout_s: float, complaint: str) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not is_done(client.status(timeout=_CALL_S)):
        if time.monotonic() > deadline_s:
            raise click.ClickException(f"{complaint} when --timeout ran out")
        time.sleep(_POLL_S)
