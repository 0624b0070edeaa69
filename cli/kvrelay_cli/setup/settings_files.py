"""Checks and edits a server's TOML file of settings, and keeps the comments and the order that it has."""

import importlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import filelock
import tomlkit
from tomlkit.exceptions import TOMLKitError

from kvrelay.errors import ConfigurationError
from kvrelay_cli.options.reloading import parse
from kvrelay_cli.setup.places import Owner, write
from kvrelay_common.security import OPTIONS, Security
from kvrelay_common.settings import ADDRESSES, items_of

# Besides the flags whose help says FILE or DIR. A value may hold other words too, as in draft:small.gguf.
_WITH_PATHS = ("model", "mmproj", "chat_template", "speculate", "models_dir")


def _command(server: str) -> click.Command:
    command: click.Command = importlib.import_module(f"kvrelay_cli.commands.{server}").command
    return command


def load(text: str, path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(text)
    except TOMLKitError as error:
        raise click.ClickException(f"{path}: {error}") from None


def values_of(server: str, path: Path) -> dict[str, Any]:
    """The server's settings, as it would read them from the file. Raises ConfigurationError."""
    return parse(_command(server), ["--config", str(path)]).params


def check_credentials(values: dict[str, Any]) -> None:
    """Reads the keys and certificates that the settings name. Raises ConfigurationError."""
    Security(**{name: values[name] for name in OPTIONS if name in values})


def values_of_draft(server: str, settings: tomlkit.TOMLDocument, path: Path) -> dict[str, Any]:
    """As `values_of`, for settings that are yet to be written to `path`."""
    with tempfile.TemporaryDirectory() as folder:
        (draft := Path(folder, path.name)).write_text(settings.as_string(), "utf-8")
        try:
            return values_of(server, draft)
        except ConfigurationError as error:
            raise ConfigurationError(error.message.replace(str(draft), str(path))) from None


def _takes_paths(option: click.Option) -> bool:
    words = (option.metavar or option.type.name).upper()
    return option.name in _WITH_PATHS or words.startswith(("FILE", "DIR"))


def _absolute(text: str) -> str:
    """The value with full paths, since a service does not start in the caller's folder."""
    if text.startswith(("hf:", "synthetic:", "draft:hf:")):
        return text
    if os.path.exists(text):
        return os.path.abspath(text)
    return re.sub(r"[^,:]+", lambda word: os.path.abspath(word[0]) if os.path.isfile(word[0]) else word[0], text)


def _as_toml(option: click.Option, value: Any) -> Any:
    if isinstance(value, list):
        return [_as_toml(option, item) for item in value]
    if isinstance(value, bool):
        return value
    if option.type is ADDRESSES:
        with suppress(ValueError):
            return list(items_of(value))
    if option.name == "cache_dir":  # it need not exist yet
        return os.path.abspath(value)
    if _takes_paths(option):
        return _absolute(value)
    return int(value) if re.fullmatch(r"0|[1-9][0-9]{0,17}", value) else value


def _keys_of(option: click.Option) -> list[str]:
    return [name.removeprefix("--") for name in (*option.opts, *option.secondary_opts) if name.startswith("--")]


def set_flags(settings: tomlkit.TOMLDocument, server: str, arguments: Sequence[str]) -> None:
    """Writes a server's command line into its settings. Raises click.UsageError."""
    command = _command(server)
    context = click.Context(command, info_name=f"kvrelay {server}")
    given, rest, options = command.make_parser(context).parse_args(list(arguments))
    if rest:
        raise click.UsageError(f"{rest[0]!r} is not a flag of `kvrelay {server}`")
    for option in dict.fromkeys(options):
        if not isinstance(option, click.Option) or not option.expose_value or option.hidden:
            raise click.UsageError(f"{option.opts[0]} has no place in a service's settings")
        key, *other_keys = _keys_of(option)
        for written in list(settings):
            if written != key and written.replace("_", "-") in (key, *other_keys):
                del settings[written]
        settings[key] = _as_toml(option, given[str(option.name)])


def paths_in(server: str, values: dict[str, Any]) -> Iterator[Path]:
    """The files and folders that the server reads. Refuses a model that is neither there nor to be downloaded."""
    for option in _command(server).params:
        value = values.get(str(option.name))
        if isinstance(option, click.Option) and _takes_paths(option) and isinstance(value, str | Path):
            if option.name != "cache_dir" and os.path.exists(value):
                yield Path(value)
            elif option.name in ("model", "models_dir") and not str(value).startswith(("hf:", "synthetic:")):
                raise click.ClickException(f"{option.opts[0]}: there is no {value}")


def listed_workers(settings: tomlkit.TOMLDocument) -> list[str]:
    listed = settings.get("workers", [])
    return [item.strip() for item in (listed.split(",") if isinstance(listed, str) else listed) if item.strip()]


def add_workers(path: Path, addresses: Sequence[str]) -> list[str]:
    """Adds to a coordinator's list of workers, and returns the addresses that were new to it."""
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        values_of("coordinator", path)  # a file that is refused would hide the new workers
        settings, status = load(path.read_text("utf-8-sig"), path), path.stat()
        listed = listed_workers(settings)
        if added := [address for address in dict.fromkeys(addresses) if address not in listed]:
            if isinstance(array := settings.get("workers"), list):
                array.extend(added)
            else:
                settings["workers"] = listed + added
            owner = Owner(status.st_uid, status.st_gid)
            write(path.resolve(), settings.as_string().encode(), status.st_mode & 0o777, owner)
    return added
