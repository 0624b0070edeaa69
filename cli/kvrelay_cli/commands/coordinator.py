"""kvrelay coordinator"""

from typing import Any

import click

from kvrelay_cli import options
from kvrelay_cli.options import security
from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.logs import start_logging
from kvrelay_common.process import run_server
from kvrelay_common.security import Security
from kvrelay_coordinator.config import CoordinatorConfig


@click.command("coordinator")
@options.flag(
    "--workers",
    "Addresses, or DNS names that each stand for all their addresses. They may start later.",
    type=options.ADDRESSES,
)
@options.flag(
    "--http", "Where to serve the HTTP APIs, /metrics and the live page. By default, nowhere.", type=options.ADDRESS
)
@options.flag(
    "--shutdown-grace",
    "Seconds that running requests get to finish after SIGTERM. New ones are refused at once.",
    type=options.SECONDS,
    default=CoordinatorConfig.shutdown_grace,
)
@options.routing
@security.front
@security.node
@security.etcd
@click.option("--announce-when-ready", is_flag=True, hidden=True)
@options.server
def command(log_level: str, log_format: str, supervised: bool, **values: Any) -> None:
    """Run a coordinator, which takes clients' requests to the workers."""
    from kvrelay_coordinator.server import serve

    if not values["workers"] and not values["etcd"]:
        raise click.UsageError("give --workers, --etcd or both")
    values |= {"security": Security.take(values), "etcd": EtcdConfig.take(values)}
    config = CoordinatorConfig(**options.given(values))
    start_logging(log_level, "coordinator", log_format)
    run_server(lambda stop, announce: serve(config, stop, announce), supervised=supervised)
