"""--config: a TOML file whose keys are flags. Its values become the command's defaults, which everything overrules."""

import difflib
import importlib
import json
import tomllib
from pathlib import Path
from typing import Any

import click

_SERVERS = ("worker", "coordinator", "up")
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
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _default(context: click.Context, option: click.Option, key: str, value: Any) -> Any:
    if option.is_bool_flag:
        if not isinstance(value, bool):
            raise click.BadParameter("it takes true or false, without quotes")
        return value != (f"--{key}" in option.secondary_opts)
    if value == []:
        return None
    items = value if isinstance(value, list) else [value]
    default = [_text(option, item) for item in items] if option.multiple else _text(option, value)
    option.type_cast_value(context, default)
    return default


def _unknown(key: str, value: Any, known: set[str]) -> str:
    if isinstance(value, dict) and key in _SERVERS:
        return f"[{key}] is a section, and the file has none: put every key at the top"
    close = difflib.get_close_matches(key.lower().lstrip("-"), known, 1)
    return f"there is no flag {key!r}: " + (f"did you mean {close[0]!r}?" if close else "--help lists them")


def load(context: click.Context, _option: click.Parameter, path: str | None) -> None:
    """Reads the file of --config into the command's defaults. Raises click.BadParameter, which names the key."""
    if path is None:
        return
    try:
        table = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise click.BadParameter(f"{path} is not a readable TOML file in UTF-8: {error}") from None
    options, defaults, skipped = _options_of(context.command), {}, []
    keys: dict[click.Option, str] = {}
    for written, value in table.items():
        key = written.replace("_", "-")
        if not (option := options.get(key)):
            # One file may serve a cluster's workers and coordinators alike.
            if key not in (known := _server_keys()):
                raise click.BadParameter(f"{path}: {_unknown(written, value, known)}")
            skipped.append(written)
        elif keys.setdefault(option, written) != written:
            raise click.BadParameter(f"{path}: {keys[option]!r} and {written!r} are the same flag")
        else:
            try:
                defaults[option.name] = _default(context, option, key, value)
            except click.BadParameter as error:
                raise click.BadParameter(f"{path}: {written}: {error.message}") from None
    if skipped:
        click.echo(f"{path}: `kvrelay {context.command.name}` has no use for {', '.join(skipped)}", err=True)
    context.default_map = {name: value for name, value in defaults.items() if name and value is not None}
