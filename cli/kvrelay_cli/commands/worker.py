"""kvrelay worker"""

from typing import Any

import click

from kvrelay_cli import options
from kvrelay_cli.options import security
from kvrelay_cli.options.reloading import reloader_for
from kvrelay_common.cores import usable_cores
from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.logs import start_logging
from kvrelay_common.process import run_server
from kvrelay_common.security import Security
from kvrelay_worker.config import WorkerConfig


@options.command("worker")
@options.required_model
@options.flags_of(WorkerConfig)
@security.node
@security.etcd
@security.etcd_ttl
@options.server
def command(log_level: str, log_format: str, supervised: bool, **values: Any) -> None:
    """Run one worker, with one model.

    \b
    Example:
      kvrelay worker --model big.gguf --role decode --listen 10.0.0.2:50061 --tls-dir certs/10.0.0.2
    """
    from kvrelay_worker.server import serve

    values |= {"security": Security.take(values), "etcd": EtcdConfig.take(values)}
    config = WorkerConfig(**{"threads": usable_cores(), **options.given(values)})
    start_logging(log_level, config.id or config.role, log_format)
    companion = click.get_current_context().obj  # only where a host has started this worker
    reloader = reloader_for(config.security, etcd=config.etcd)
    run_server(
        reloader.around(lambda stop, announce: serve(config, stop, announce, companion=companion)),
        supervised=supervised,
    )
