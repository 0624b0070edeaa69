"""The flags of every server process."""

import click

from kvrelay_cli.options.base import flag, together

server = together(
    flag("--log-level", "The least that is logged.", type=click.Choice(["debug", "info", "warning"]), default="info"),
    click.option("--supervised", is_flag=True, hidden=True),
)
