"""A TOML file whose keys are flags: that of --config, whose values become the command's defaults, or a model's."""

import difflib
import importlib
import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kvrelay_common.settings import ADDRESSES
from kvrelay_common.toml_lines import line_of

_SERVERS = ("worker", "host", "coordinator", "up")
_ON_OFF = {"on", "off"}


def _options_of(command: click.Command) -> dict[str, click.Option]:
    """A command's flags, by each of their long names."""
    return {
        name.removeprefix("--"): option
        for option in command.params
        if isinstance(option, click.Option) and option.expose_value and not option.hidden
        for name in (*option.opts, *option.secondary_opts)
        if name.startswith("--")
    }


def _server_keys() -> set[str]:
    commands = (importlib.import_module(f"kvrelay_cli.commands.{name}").command for name in _SERVERS)
    return {key for command in commands for key in _options_of(command)}


def _text(option: click.Option, value: Any) -> str:
    """The value as the command line would have it, so that it meets the same checks."""
    if isinstance(value, bool):
        if not _ON_OFF.issubset(getattr(option.type, "choices", ())):
            raise click.BadParameter(f"it takes a value, not {json.dumps(value)}")
        return "on" if value else "off"
    if isinstance(value, list):
        return ",".join(_text(option, item) for item in value)
    if isinstance(value, str) and "\0" in value:
        raise click.BadParameter("no flag can hold a null character")
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _default(context: click.Context, option: click.Option, key: str, value: Any) -> Any:
    if option.is_bool_flag:
        if not isinstance(value, bool):
            raise click.BadParameter("it takes true or false, without quotes")
        return value != (f"--{key}" in option.secondary_opts)
    if value == []:
        return () if option.type is ADDRESSES else None
    items = value if isinstance(value, list) else [value]
    default = [_text(option, item) for item in items] if option.multiple else _text(option, value)
    option.type_cast_value(context, default)
    return default


def _unknown(key: str, value: Any, known: set[str]) -> str:
    if isinstance(value, dict):
        return f"[{key}] is a section, and the file has none: put every key at the top"
    close = difflib.get_close_matches(key.lower().lstrip("-"), known, 1)
    return f"there is no flag {key!r}: " + (f"did you mean {close[0]!r}?" if close else "--help lists them")


def read(context: click.Context, path: Path, on_foreign: Callable[[str], str | None]) -> dict[str, Any]:
    """A file's values for the command's flags, by their names. Raises click.BadParameter, with the line and the key.

    `on_foreign` is given each key that only another server has, and returns why that is refused, if it is.
    """
    try:
        table = tomllib.loads(text := path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise click.BadParameter(f"{path} is not a readable TOML file in UTF-8: {error}") from None
    options, values = _options_of(context.command), {}
    keys: dict[click.Option, str] = {}
    for written, value in table.items():
        key, refusal = written.replace("_", "-"), None
        if not (option := options.get(key)):
            known = _server_keys()
            refusal = (
                on_foreign(written) if key in known and not isinstance(value, dict) else _unknown(written, value, known)
            )
        elif keys.setdefault(option, written) != written:
            refusal = f"{keys[option]!r} and {written!r} are the same flag"
        else:
            try:
                values[str(option.name)] = _default(context, option, key, value)
            except click.BadParameter as error:
                refusal = f"{written}: {error.message}"
        if refusal:
            raise click.BadParameter(f"{path}: {refusal} (line {line_of(text, written)})")
    return values


def load(context: click.Context, _option: click.Parameter, path: str | None) -> None:
    """Reads the file of --config into the command's defaults. Raises as `read` does."""
    if path is None:
        return
    # One file may serve a cluster's workers and coordinators alike.
    skipped: list[str] = []
    values = read(context, Path(path), on_foreign=skipped.append)
    if skipped:
        click.echo(f"{path}: `kvrelay {context.command.name}` has no use for {', '.join(skipped)}", err=True)
    context.default_map = {name: value for name, value in values.items() if value is not None}
