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


@options.command("coordinator")
@options.flags_of(CoordinatorConfig)
@security.front
@security.node
@security.etcd
@options.server
def command(log_level: str, log_format: str, supervised: bool, **values: Any) -> None:
    """Run a coordinator, which takes clients' requests to the workers.

    \b
    Example:
      kvrelay coordinator --workers 10.0.0.1:50061,10.0.0.2:50061 --http 127.0.0.1:8080 --tls-dir certs/front
    """
    from kvrelay_coordinator.server import serve

    if not values["workers"] and not values["etcd"]:
        raise click.UsageError("give --workers, --etcd or both")
    values |= {"security": Security.take(values), "etcd": EtcdConfig.take(values)}
    config = CoordinatorConfig(**options.given(values))
    start_logging(log_level, "coordinator", log_format)
    run_server(lambda stop, announce: serve(config, stop, announce), supervised=supervised)
