"""The flags of every server process."""

import click

from kvrelay_cli.options.base import flag, together
from kvrelay_cli.options.config_file import load
from kvrelay_common.logs import FORMATS

# In a context's `meta`: the path that --config gave.
CONFIG_FILE = "kvrelay.config_file"


def _load(context: click.Context, option: click.Parameter, path: str | None) -> None:
    context.meta[CONFIG_FILE] = path
    load(context, option, path)


server = together(
    flag(
        "--config",
        "A TOML file of flags, such as `ctx = 8192`. The command line and the environment overrule it.",
        type=click.Path(exists=True, dir_okay=False),
        is_eager=True,
        expose_value=False,
        callback=_load,
    ),
    flag("--log-level", "The least that is logged.", type=click.Choice(["debug", "info", "warning"]), default="info"),
    flag("--log-format", "Lines of text, or of JSON.", type=click.Choice(list(FORMATS)), default="text"),
    flag("--metrics-key-file", "A file of keys that open /metrics and nothing else.", topic="Security", metavar="FILE"),
    flag(
        "--spare-token-file",
        "A file of cluster tokens that are accepted but not sent, while the cluster changes its token.",
        topic="Security",
        metavar="FILE",
    ),
    click.option("--supervised", is_flag=True, hidden=True),
)
