"""The flags for the model's chat template and its defaults."""

import click

from kvrelay_cli.options.base import flag, together

flags = together(
    flag("--chat-template", "A Jinja file to use in place of the model's.", type=click.Path()),
)
