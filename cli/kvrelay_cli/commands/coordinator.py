"""kvrelay coordinator"""

from typing import Any

import click

from kvrelay_cli import options
from kvrelay_common.process import run_server, start_logging
from kvrelay_coordinator.config import CoordinatorConfig


@click.command("coordinator")
@options.flag("--workers", "The workers. They may start later.", type=options.ADDRESSES, required=True)
@options.flag("--http", "Where to serve the OpenAI API. By default, nowhere.", type=options.ADDRESS)
@options.routing
@options.server
def command(log_level: str, supervised: bool, **values: Any) -> None:
    """Run a coordinator, which takes clients' requests to the workers."""
    from kvrelay_coordinator.server import serve

    config = CoordinatorConfig(**options.given(values))
    start_logging(log_level, "coordinator")
    run_server(lambda stop, announce: serve(config, stop, announce), supervised=supervised)
