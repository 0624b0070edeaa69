"""kvrelay host"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from kvrelay_cli import options
from kvrelay_cli.host import model_flags
from kvrelay_cli.host.config import HostConfig
from kvrelay_cli.options import security
from kvrelay_cli.options.reloading import reloader_for
from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.logs import start_logging
from kvrelay_common.process import run_server
from kvrelay_common.reloading import Apply, is_pipe
from kvrelay_common.security import OPTIONS, Security
from kvrelay_common.settings import settings_of
from kvrelay_worker.config import ServingConfig


def _node_flags(values: Mapping[str, Any], settings: Security) -> dict[str, Any]:
    """The workers' credentials and log. A secret's file goes by its name, so that each worker reloads it by itself."""
    flags = {name: values[name] for name in (*OPTIONS, "log_level", "log_format") if name in values}
    if is_pipe(flags["cluster_token_file"]):
        flags |= {"cluster_token": settings.node.token, "cluster_token_file": None}
    return flags


@options.command("host")
@options.flags_of(HostConfig)
@model_flags.flags
@security.node
@security.etcd
@security.etcd_ttl
@options.server
def command(supervised: bool, **values: Any) -> None:
    """Offer the models in a folder, and run a worker for each that is in use.

    A worker's flags are the defaults for every model. NAME.toml beside NAME.gguf overrules them.

    \b
    Example:
      kvrelay host --models-dir /srv/models --models-max 2 --listen 10.0.0.2:50061 --tls-dir certs/10.0.0.2
    """
    from kvrelay_cli.host.folder import Folder
    from kvrelay_cli.host.server import serve

    if not values["models_dir"]:
        raise click.UsageError("give --models-dir, a folder of GGUF files")
    if values["alias"]:
        raise click.UsageError("a model's name is its file's stem: give `alias` in the TOML file beside it")
    settings = Security.take(dict(values))
    node_flags = _node_flags(values, settings)

    def renew_node_flags(context: click.Context) -> Apply:
        return functools.partial(node_flags.update, _node_flags(context.params, settings))

    given = options.given(values)
    own = {each.name: given[each.name] for each in settings_of(HostConfig) if each.name in given}
    config = HostConfig(**own, security=settings, etcd=EtcdConfig.take(dict(values)))
    folder = Folder(Path(values["models_dir"]), {**options.passed_on(ServingConfig, given), "role": values["role"]})
    start_logging(values["log_level"], config.id or "host", values["log_format"])
    reloader = reloader_for(settings, {"cluster_token": renew_node_flags}, etcd=config.etcd)
    run_server(reloader.around(functools.partial(serve, config, folder, node_flags)), supervised=supervised)
