"""kvrelay drain"""

import json
from contextlib import suppress
from typing import Any

import click

from kvrelay import Client, DeadlineExceededError, UnavailableError
from kvrelay_cli import display, options
from kvrelay_cli.options import security
from kvrelay_cli.ports import naming_wrong_ports
from kvrelay_common.network import split_address
from kvrelay_coordinator.config import CoordinatorConfig


def _route(worker: str, coordinators: tuple[str, ...] | None) -> tuple[tuple[str, ...], str]:
    """Whom to call, and what to call the worker there."""
    if not coordinators:
        with suppress(ValueError):
            split_address(worker)
            return (worker,), ""
    return coordinators or (CoordinatorConfig.grpc,), worker


@options.command("drain")
@click.argument("worker")
@options.flag(
    "--grpc",
    f"The coordinator. By default a host:port is called directly, and an id goes to {CoordinatorConfig.grpc}.",
    type=options.ADDRESSES,
)
@options.flag("--grace", "How long running requests may go on there before they move.", type=options.SECONDS, default=0)
@options.flag("--undo", "Let the worker take work again.", is_flag=True)
@options.flag("--timeout", "The longest to wait after the grace.", type=options.SECONDS, default=120)
@security.caller
@options.as_json
def command(
    worker: str, grpc: tuple[str, ...] | None, grace: float, undo: bool, timeout: float, as_json: bool, **values: Any
) -> None:
    """Empty WORKER, an id or an address: its requests go on elsewhere, and it takes no more.

    \b
    Example:
      kvrelay drain decode-0 --grace 30
    """
    addresses, name = _route(worker, grpc)
    credentials = security.take_credentials(values)
    try:
        with naming_wrong_ports(addresses, credentials, nodes_too=not name), Client(addresses, **credentials) as client:
            if undo:
                client.undrain(name, timeout=timeout)
                moved, summary = 0, f"{worker} takes work again"
            else:
                moved = client.drain(name, grace=grace, timeout=grace + timeout)
                summary = f"{worker} is empty, and takes no work: {moved} running request(s) moved"
    except DeadlineExceededError:
        raise click.ClickException(f"{worker} had not finished when --timeout ran out") from None
    except UnavailableError as error:
        raise click.ClickException(
            error.message if name else error.message.replace("coordinator", "worker", 1)
        ) from None
    result = {"worker": worker, "draining": not undo, "moved": moved}
    click.echo(json.dumps(result) if as_json else display.printable(summary))
