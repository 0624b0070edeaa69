"""kvrelay reload"""

import os
import signal
from pathlib import Path

import click

from kvrelay_cli import options
from kvrelay_cli.setup import services, settings_files


@options.command("reload")
@click.argument("server", type=click.Choice(services.SERVERS))
@options.flag("--config", "The server's file of settings.", metavar="FILE", required=True)
@options.flag("--pid", "The server's process. Without it, the files are only checked.", type=click.IntRange(1))
def command(server: str, config: str, pid: int | None) -> None:
    """Check a server's settings, keys and certificates, and send it SIGHUP if they are sound.

    \b
    Example:
      kvrelay reload coordinator --config /etc/kvrelay/coordinator.toml
    """
    settings_files.check_credentials(settings_files.values_of(server, Path(config)))
    if pid is None:
        click.echo(f"{config} is sound, and so are its keys and certificates")
        return
    try:
        os.kill(pid, signal.SIGHUP)
    except OSError as error:
        raise click.ClickException(f"cannot signal process {pid}: {error.strerror}") from None
