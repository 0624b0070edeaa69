"""kvrelay up"""

import dataclasses
import json
import logging
import signal
import threading
from typing import Any

import click

from kvrelay_cli import options
from kvrelay_cli.cores import share_cores, usable_cores
from kvrelay_cli.supervisor import Supervisor
from kvrelay_common.network import bind
from kvrelay_common.process import on_supervisor_exit, start_logging
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_worker import models

log = logging.getLogger(__name__)

_OPTIONAL_ADDRESS = options.Parsed("host:port|off", lambda text: None if text == "off" else options.ADDRESS(text))


def _workers(prefill: int, decode: int, shared: dict[str, Any]) -> dict[str, dict[str, Any]]:
    roles = [("prefill", index) for index in range(prefill)] + [("decode", index) for index in range(decode)]
    threads = share_cores(usable_cores(), len(roles))
    sizes = {name: f"{shared[name]}B" for name in options.SIZE_FLAGS}
    return {
        f"{role}-{index}": {"role": role, "threads": count, **shared, **sizes}
        for (role, index), count in zip(roles, threads, strict=True)
    }


@click.command("up")
@options.model
@options.flag("--prefill", "Prefill workers.", type=click.IntRange(0, 64), default=1)
@options.flag("--decode", "Decode workers.", type=click.IntRange(1, 64), default=1)
@options.flag("--http", "Where to serve the OpenAI API.", type=_OPTIONAL_ADDRESS, default="127.0.0.1:8080")
@options.routing
@options.engine
@options.server
def command(prefill: int, decode: int, log_level: str, supervised: bool, **values: Any) -> None:
    """Run a coordinator and workers on this machine, until Ctrl-C."""
    start_logging(log_level, "up")
    stop = threading.Event()
    if supervised:
        on_supervisor_exit(lambda: signal.raise_signal(signal.SIGTERM))
    values = options.given(values)
    names = {field.name for field in dataclasses.fields(CoordinatorConfig)}
    coordinator = {name: values.pop(name) for name in names & values.keys()} | {"log_level": log_level}
    # Fail before any model is loaded, and download it once rather than in each worker.
    for front in coordinator.keys() & {"grpc", "http"}:
        bind(coordinator[front]).close()
    models.weights_digest(models.resolve(values["model"]))

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    with Supervisor(stop) as supervisor:
        addresses = supervisor.start(_workers(prefill, decode, {**values, "log_level": log_level}), coordinator)
        if addresses is None:
            return
        openai = f", OpenAI API on http://{addresses['http']}/v1" if "http" in addresses else ""
        click.echo(json.dumps(addresses) if supervised else f"ready: gRPC on {addresses['grpc']}{openai}")
        supervisor.run()
