"""The flags of every server process."""

import click

from kvrelay_cli.options.base import flag, together
from kvrelay_cli.options.config_file import load
from kvrelay_common.logs import FORMATS

server = together(
    flag(
        "--config",
        "A TOML file of flags, such as `ctx = 8192`. The command line and the environment overrule it.",
        type=click.Path(exists=True, dir_okay=False),
        is_eager=True,
        expose_value=False,
        callback=load,
    ),
    flag("--log-level", "The least that is logged.", type=click.Choice(["debug", "info", "warning"]), default="info"),
    flag("--log-format", "Lines of text, or of JSON.", type=click.Choice(list(FORMATS)), default="text"),
    flag("--metrics-key-file", "A file of keys that open /metrics and nothing else.", topic="Security", metavar="FILE"),
    click.option("--supervised", is_flag=True, hidden=True),
)
