"""The command line's entry point: it finds the command, and turns known errors into one line."""

import importlib
import io
import os
import sys
from typing import Any

import click

from kvrelay_common import hangups

_COMMANDS = (
    "demo",
    "up",
    "worker",
    "host",
    "lend",
    "coordinator",
    "generate",
    "chat",
    "status",
    "models",
    "requests",
    "drain",
    "setup",
    "invite",
    "reload",
    "export",
    "certs",
    "state",
    "verify",
    "check",
    "chaos",
    "bench",
    "plan",
)
_SERVERS = ("up", "worker", "coordinator", "host", "lend")


class _Commands(click.Group):
    """Imports only the command that is asked for, which keeps its start quick."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"kvrelay_cli.commands.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        from kvrelay.errors import KvrelayError
        from kvrelay_common.network import ListenError
        from kvrelay_worker.errors import ModelError

        try:
            return super().invoke(ctx)
        except (KvrelayError, ListenError, ModelError) as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            raise click.exceptions.Exit(130) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="kvrelay")
def cli() -> None:
    """Serve GGUF models across machines."""


def main() -> None:
    """The `kvrelay` program."""
    if sys.argv[1:2] and sys.argv[1] in _SERVERS:
        hangups.catch()  # before the imports, which take a while
    # These are read when their libraries load.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A model may write any character, whatever the locale can show.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    cli(prog_name="kvrelay")
