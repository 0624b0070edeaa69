"""kvrelay up"""

import json
import logging
import secrets
import signal
import threading
from typing import Any

import click
from click.core import ParameterSource

from kvrelay.errors import ConfigurationError
from kvrelay_cli import options
from kvrelay_cli.host.config import OnDemandConfig
from kvrelay_cli.options import llama_server, security
from kvrelay_cli.options.reloading import reloader_for
from kvrelay_cli.sharing import share_machine
from kvrelay_cli.supervisor import Supervisor
from kvrelay_common.logs import start_logging
from kvrelay_common.network import bind, join_address, split_address
from kvrelay_common.process import on_supervisor_exit
from kvrelay_common.reloading import is_pipe
from kvrelay_common.security import OPTIONS, Security
from kvrelay_common.settings import settings_of
from kvrelay_coordinator.config import CoordinatorConfig, FrontConfig
from kvrelay_worker import models
from kvrelay_worker.config import ServingConfig
from kvrelay_worker.config.lender import BorrowerConfig

log = logging.getLogger(__name__)

_OPTIONAL_ADDRESS = options.Parsed("host:port|off", lambda text: None if text == "off" else options.ADDRESS(text))


def _metrics_addresses(first: str | None, count: int, settings: Security) -> list[str | None]:
    """The /metrics address of each worker. Raises ConfigurationError or ListenError."""
    if first is None:
        return [None] * count
    if settings.has_keys and not (settings.node.token or settings.mutual or settings.metrics_keys):
        raise ConfigurationError("with --api-key the workers are closed too: --metrics needs --metrics-key-file")
    settings.check_metrics(first)
    host, port = split_address(first)
    if port + count - 1 > 65535:
        raise ConfigurationError(f"--metrics {first} leaves no room for the ports of {count} workers")
    addresses = [join_address(host, port and port + index) for index in range(count)]
    for address in addresses:
        bind(address).close()
    return [*addresses]


def _workers(prefill: int, decode: int, metrics: list[str | None], shared: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each worker's flags, by its name."""
    roles = [("prefill", index) for index in range(prefill)] + [("decode", index) for index in range(decode)]
    # Embeddings have no phases.
    embeds = shared["embedding"] or shared["reranking"]
    return {
        f"{role}-{index}": {"role": "both" if embeds or "rpc" in shared else role, "metrics": address, **flags}
        for (role, index), flags, address in zip(roles, share_machine(len(roles), shared), metrics, strict=True)
    }


def _secure(given: dict[str, Any], *, borrows: bool) -> tuple[Security, dict[str, Any], dict[str, Any]]:
    """Reads the security flags. Returns the settings, and the coordinator's and the workers' flags.

    A secret's file goes by its name, so that each server reloads it by itself.
    """
    if not given.keys() & {"tls_dir", "tls_ca", "front_cert"}:
        # With no authority to check it by, a certificate is for clients alone.
        given |= {"front_cert": given.pop("tls_cert", None), "front_key": given.pop("tls_key", None)}
        given |= {"tls": False, "tls_name": None}
    settings = Security(**given)
    settings.check_worker("127.0.0.1:0")
    flags = dict(given)
    for name, value in (("api_key", settings.keys), ("cluster_token", settings.node.token)):
        if is_pipe(flags.get(f"{name}_file")):
            flags |= {name: value, f"{name}_file": None}
    # Even on loopback, a client must not get past its key by calling a worker.
    if settings.has_keys and not (settings.node.token or settings.mutual):
        flags["cluster_token"] = secrets.token_urlsafe()
    if settings.node.cert_pem and not settings.node.name:
        from kvrelay_common.certificates import hosts_of

        # The workers are called on loopback, which the certificate may not cover.
        flags["tls_name"] = next((host.replace("*", "worker") for host in hosts_of(settings.node.cert_pem)), None)
    for_clients = ("front_cert", "front_key", "api_key", "api_key_file", "keys")
    worker_flags = {name: value for name, value in flags.items() if name not in for_clients}
    if borrows:
        # That worker calls only its lenders, whose certificates have names of their own.
        worker_flags["tls_name"] = settings.node.name
    return settings, flags, worker_flags


def _check_kind(on_demand: bool) -> None:
    """Refuses the flags that are for one model where a folder is served, and the other way round."""
    source_of = click.get_current_context().get_parameter_source
    if on_demand:
        names, why = ["model", "hf_repo"], "cannot go with --models-dir"
    else:
        names, why = [each.name for each in settings_of(OnDemandConfig)], "needs --models-dir"
    for name in names:
        # What a file or the environment says gives way to the command line.
        if source_of(name) is ParameterSource.COMMANDLINE or (on_demand and source_of(name) is source_of("models_dir")):
            raise click.UsageError(f"--{name.replace('_', '-')} {why}")


_serving = options.under("Serving")


@click.command("up", cls=llama_server.PastedCommand)
@options.model
@_serving("--prefill", "Prefill workers.", type=click.IntRange(0, 64), default=1)
@_serving("--decode", "Decode workers.", type=click.IntRange(1, 64), default=1)
@_serving(
    "--http",
    "Where to serve the HTTP APIs, /metrics and the live page.",
    type=_OPTIONAL_ADDRESS,
    default=llama_server.DEFAULT_HTTP,
)
@llama_server.flags
@_serving("--metrics", "The first worker's /metrics. The others take the next ports.", type=options.ADDRESS)
@options.flags_of(OnDemandConfig)
@options.flags_of(ServingConfig)
@options.flags_of(BorrowerConfig)
@options.flags_of(FrontConfig)
@security.front
@security.node
@options.server
def command(prefill: int, decode: int, log_level: str, log_format: str, supervised: bool, **values: Any) -> None:
    """Run a coordinator and workers on this machine, until Ctrl-C.

    It takes llama-server's command line too.

    \b
    Examples:
      kvrelay up -m model.gguf -c 32768 -ngl 99 --port 8080
      kvrelay up --models-dir ~/models --models-max 2
      kvrelay up --model hf:ggml-org/gemma-3-1b-it-GGUF:Q8_0 --ctx 32768 --http 127.0.0.1:8080
    """
    start_logging(log_level, "up", log_format)
    logs = {"log_level": log_level, "log_format": log_format}
    stop = threading.Event()
    if supervised:
        on_supervisor_exit(lambda: signal.raise_signal(signal.SIGTERM))
    llama_server.apply(values)
    _check_kind(on_demand := bool(values["models_dir"]))
    if on_demand and max(prefill, decode) > 1:
        raise click.UsageError("with --models-dir each model has one worker: leave out --prefill and --decode")
    values = options.given(values)
    if "rpc" in values:
        if on_demand or max(prefill, decode) > 1:
            raise click.UsageError(
                "a lender serves one worker: with --rpc, leave out --models-dir, --prefill and --decode"
            )
        prefill = 0
    given = {name: values.pop(name) for name in OPTIONS if name in values}
    settings, coordinator_flags, worker_flags = _secure(given, borrows="rpc" in values)
    coordinator = options.passed_on(CoordinatorConfig, values) | logs
    serving = options.passed_on(ServingConfig, values) | worker_flags | logs
    # Fail before any model is loaded, and download it once rather than in each worker.
    fronts: dict[str, Any] = {
        front: coordinator[front] for front in coordinator.keys() & {"grpc", "http", "operator_grpc"}
    }
    CoordinatorConfig(security=settings, **fronts).check()
    for front in fronts:
        bind(coordinator[front]).close()
    metrics = _metrics_addresses(values.get("metrics"), 1 if on_demand else prefill + decode, settings)
    if on_demand:
        workers = {
            "host": {**options.passed_on(OnDemandConfig, values), **serving, "metrics": metrics[0], "worker_port": 0}
        }
    else:
        models.weights_digest(models.resolve(values["model"]))
        serving |= options.passed_on(BorrowerConfig, values)
        workers = _workers(prefill, decode, metrics, {"model": values["model"], **serving})

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    reloader_for(None).start_thread()
    coordinator |= coordinator_flags
    with Supervisor(stop) as supervisor:
        addresses = supervisor.start(workers, coordinator, "host" if on_demand else "worker")
        if addresses is None:
            return
        scheme = "https" if settings.front.cert else "http"
        url = f"{scheme}://{addresses.get('http')}"
        openai = f", live page on {url}/, OpenAI API on {url}/v1" if "http" in addresses else ""
        click.echo(json.dumps(addresses) if supervised else f"ready: gRPC on {addresses['grpc']}{openai}")
        supervisor.run()
