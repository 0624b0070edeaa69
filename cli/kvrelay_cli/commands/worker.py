"""kvrelay worker"""

from typing import Any

import click

from kvrelay_cli import options
from kvrelay_cli.options import security
from kvrelay_common.cores import usable_cores
from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.logs import start_logging
from kvrelay_common.process import run_server
from kvrelay_common.security import Security
from kvrelay_worker.config import WorkerConfig


@click.command("worker")
@options.required_model
@options.flag("--role", "What the worker is for.", type=click.Choice(["prefill", "decode", "both"]), default="both")
@options.flag("--listen", "Where to serve.", type=options.ADDRESS, default=WorkerConfig.listen)
@options.flag(
    "--advertise",
    "Where other workers send state to, and what etcd lists. By default, the address that the coordinator uses.",
    type=options.ADDRESS,
)
@options.flag("--id", "The worker's name in traces and status. By default, its host name and port.")
@options.flag("--metrics", "Where to serve /metrics, /health and /ready. By default, nowhere.", type=options.ADDRESS)
@options.engine
@security.node
@security.etcd
@options.flag(
    "--etcd-ttl",
    "Seconds that etcd lists a worker that has died.",
    type=click.IntRange(2, 3600),
    default=EtcdConfig.ttl_s,
)
@options.server
def command(log_level: str, log_format: str, supervised: bool, **values: Any) -> None:
    """Run one worker, with one model."""
    from kvrelay_worker.server import serve

    values |= {"security": Security.take(values), "etcd": EtcdConfig.take(values)}
    config = WorkerConfig(**{"threads": usable_cores(), **options.given(values)})
    start_logging(log_level, config.id or config.role, log_format)
    run_server(lambda stop, announce: serve(config, stop, announce), supervised=supervised)
