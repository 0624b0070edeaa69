"""kvrelay coordinator"""

import functools
from typing import Any

import click

from kvrelay.errors import ConfigurationError
from kvrelay_cli import options
from kvrelay_cli.options import security
from kvrelay_cli.options.reloading import reloader_for
from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.logs import start_logging
from kvrelay_common.process import run_server
from kvrelay_common.reloading import Apply
from kvrelay_common.security import Security
from kvrelay_coordinator.config import CoordinatorConfig

_NO_WORKERS = "give --workers, --etcd or both; a file of --config may start with `workers = []`"


def _says_where_workers_are(context: click.Context) -> bool:
    """An empty list counts only where a file spells it out, so that a file that was cut short dismisses nobody."""
    return bool(context.params["etcd"]) or context.params["workers"] is not None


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
    from kvrelay_coordinator.fleet.membership import WorkerList
    from kvrelay_coordinator.server import serve

    if not _says_where_workers_are(click.get_current_context()):
        raise click.UsageError(_NO_WORKERS)
    values |= {"security": Security.take(values), "etcd": EtcdConfig.take(values)}
    config = CoordinatorConfig(**options.given(values))
    start_logging(log_level, "coordinator", log_format)
    workers = WorkerList(config.workers)

    def change_workers(context: click.Context) -> Apply:
        if not _says_where_workers_are(context):
            raise ConfigurationError(_NO_WORKERS)
        return functools.partial(workers.replace, context.params["workers"] or ())

    reloader = reloader_for(config.security, {"workers": change_workers}, etcd=config.etcd)
    run_server(reloader.around(lambda stop, announce: serve(config, stop, announce, workers)), supervised=supervised)
