"""Reloads a server's flags: its command line is read again, over the file of --config as that now stands."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence

import click

from kvrelay._credentials import File
from kvrelay.errors import ConfigurationError
from kvrelay_cli.options.base import ARGUMENTS
from kvrelay_cli.options.servers import CONFIG_FILE
from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.logs import set_level
from kvrelay_common.reloading import Apply, Reloader, outcomes
from kvrelay_common.security import OPTIONS, Security

log = logging.getLogger(__name__)

# Takes a command's new values. It raises ConfigurationError, or returns what applies its own setting.
Change = Callable[[click.Context], Apply]


def parse(command: click.Command, arguments: Sequence[str]) -> click.Context:
    """Reads a server's flags without running it. Raises ConfigurationError."""
    try:
        return command.make_context(command.name, list(arguments))
    except click.ClickException as error:
        raise ConfigurationError(error.format_message().removeprefix("Invalid value for '--config': ")) from None


def _security_change(security: Security) -> Change:
    return lambda context: security.read_again(
        {name: context.params[name] for name in OPTIONS if name in context.params}
    )


def _level_change(context: click.Context) -> Apply:
    return functools.partial(set_level, context.params["log_level"])


def _name_restarts(names: tuple[str, ...]) -> None:
    outcomes.need_restart = names
    if names:
        log.warning("these settings have changed, and need a restart: %s", ", ".join(names))


def reloader_for(
    security: Security | None, changes: Mapping[str, Change] | None = None, *, etcd: EtcdConfig | None = None
) -> Reloader:
    """A reloader for the command that is running.

    It reloads `security`, the files of `etcd`, the log's level, and each setting that has an entry in `changes`. It
    names any other setting that changes as one that needs a restart. A command whose children do the serving gives no
    `security`.
    """
    context = click.get_current_context()
    started, config_file = dict(context.params), context.meta.get(CONFIG_FILE)
    readers, live = [*(changes or {}).values()], {*(changes or ())}
    if security:
        readers += [_security_change(security), _level_change]
        live |= {*OPTIONS, "log_level"}

    def files() -> list[File]:
        return [config_file, *(security.files if security else ())]

    def read() -> Apply:
        fresh = parse(context.command, context.meta[ARGUMENTS])
        steps = [reader(fresh) for reader in readers]
        stale = [name for name, value in fresh.params.items() if name not in live and value != started[name]]

        def apply() -> None:
            for step in steps:
                step()
            _name_restarts(tuple(sorted(name.replace("_", "-") for name in stale)))

        return apply

    reloader = Reloader()
    reloader.add(files, read)
    if etcd:
        reloader.add(lambda: etcd.files, etcd.read_again)
    return reloader
