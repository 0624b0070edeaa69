"""Named API keys, and the file that lists them. No message quotes the file, since any word of it may be a secret."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay._credentials import Credentials
from kvrelay.errors import ConfigurationError
from kvrelay_common.toml_lines import line_of

_INT32_MAX = (1 << 31) - 1


@dataclass(frozen=True)
class Key:
    """A key's name and rules, without its secret. None is no limit."""

    name: str
    # The soonest that its requests may go, and their default.
    priority: int | None = None
    models: frozenset[str] | None = None
    # Choices that run or wait.
    max_running: int | None = None
    # Of one answer.
    max_tokens: int | None = None
    tokens_per_minute: int | None = None
    private_cache: bool = False

    def lists(self, names: Iterable[str]) -> bool:
        """Whether it may use the model that has these names."""
        return self.models is None or not self.models.isdisjoint(names)


# What stands for the cluster token, for any key of --api-key or --api-key-file, and for no key at all.
OPERATOR, UNNAMED, NO_KEY = Key("operator"), Key("unnamed"), Key("")


@dataclass(frozen=True)
class Caller:
    """Who makes a request."""

    # Equal for the requests of one key, or without keys of one host. It is never shown.
    id: str = ""
    key: Key = NO_KEY
    is_operator: bool = False
    # Whether it may see the requests of other callers.
    sees_all: bool = True


ANYONE = Caller()


class _BadEntryError(Exception):
    """What is wrong at a path of TOML keys."""

    def __init__(self, problem: str, *path: str) -> None:
        self.problem, self.path = problem, path


def _texts(value: Any) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError("takes a text in quotes, or a list of them, and cannot be empty")
    return texts


def _secrets(value: Any) -> list[str]:
    texts = _texts(value)
    if any("," in text for text in texts):
        raise ValueError('cannot hold a comma: write several as ["one", "two"]')
    try:
        return Credentials(api_key=texts).keys
    except ConfigurationError as error:
        raise ValueError(f"is not usable: {error}") from None


def _models(value: Any) -> frozenset[str]:
    return frozenset(name.strip() for name in _texts(",".join(_texts(value)).split(",")))


def _integer(low: int, high: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if type(value) is not int or not low <= value <= high:
            raise ValueError(f"takes a whole number from {low} to {high}, without quotes")
        return value

    return read


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("takes true or false, without quotes")
    return value


_SETTINGS: dict[str, Callable[[Any], Any]] = {
    "key": _secrets,
    "priority": _integer(-_INT32_MAX, _INT32_MAX),
    "models": _models,
    "max-running": _integer(1, _INT32_MAX),
    "max-tokens": _integer(1, _INT32_MAX),
    "tokens-per-minute": _integer(1, 10**15),
    "private-cache": _switch,
}


def _read_entry(name: str, table: Any) -> tuple[Key, list[str]]:
    """One table's key and its secrets."""
    if not isinstance(table, dict):
        raise _BadEntryError('each key is a table: write [NAME], and under it key = "..."', name)
    if not re.fullmatch(r"[\w.@-]{1,64}", name):
        raise _BadEntryError("a name has 1 to 64 letters, digits and the signs _ . @ -", name)
    if name in (OPERATOR.name, UNNAMED.name):
        raise _BadEntryError(f"the names {OPERATOR.name} and {UNNAMED.name} are reserved", name)
    values: dict[str, Any] = {}
    for written, value in table.items():
        setting = written.replace("_", "-")
        if isinstance(value, dict):
            raise _BadEntryError('tables do not nest: put a name with dots in quotes, as ["a.b"]', name, written)
        if setting not in _SETTINGS:
            close = difflib.get_close_matches(setting.lower(), _SETTINGS, 1)
            advice = f"did you mean {close[0]}?" if close else f"there are {', '.join(_SETTINGS)}"
            raise _BadEntryError(f"there is no such setting: {advice}", name, written)
        if (field := setting.replace("-", "_")) in values:
            raise _BadEntryError(f"{setting} is given twice", name, written)
        try:
            values[field] = _SETTINGS[setting](value)
        except ValueError as error:
            raise _BadEntryError(f"{setting} {error}", name, written) from None
    if not (secrets := values.pop("key", None)):
        raise _BadEntryError('this table needs a line key = "..."', name)
    return Key(name, **{"priority": 0, **values}), secrets


def _read_entries(tables: dict[str, Any], taken: Mapping[str, str]) -> dict[str, Key]:
    keys: dict[str, Key] = {}
    for name, table in tables.items():
        key, secrets = _read_entry(name, table)
        for secret in secrets:
            if secret in tables:
                raise _BadEntryError("this key is also a name, and names are shown in logs and metrics", name, "key")
            if secret in taken or keys.setdefault(secret, key) is not key:
                raise _BadEntryError(f"this key is also {taken.get(secret, 'that of an earlier name')}", name, "key")
    return keys


def _syntax_problem(error: tomllib.TOMLDecodeError, text: str) -> str:
    """tomllib's own words may quote the file, so only the place and the kind of fault are kept."""
    told = str(error)
    lines, place = text.split("\n"), re.search(r"\(at line (\d+), column (\d+)\)$", told)
    number, column = map(int, place.groups()) if place else (len(lines), len(lines[-1]) + 1)
    line, character = f"line {number}, column {column}", lines[number - 1][column - 1 : column]
    if not character.isascii():
        return f"{line}: TOML takes no {unicodedata.name(character, 'such character').lower()} here"
    if told.startswith(("Cannot", "Duplicate")):
        return f"{line}: this name or setting is given twice"
    return f'{line}: this is not TOML, which has lines such as [NAME], key = "..." and max-running = 4'


def read_keys(path: str | os.PathLike[str], taken: Mapping[str, str]) -> dict[str, Key]:
    """The keys of a file, by their secrets. Raises ConfigurationError, which names the line.

    `taken` has the secrets that are in use elsewhere, each with what it is there.
    """
    try:
        text = Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigurationError(f"{path}, line {line}: this is not UTF-8 text: save the file as UTF-8") from None
    try:
        keys = _read_entries(tomllib.loads(text), taken)
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f"{path}, {_syntax_problem(error, text)}") from None
    except (RecursionError, ValueError):
        raise ConfigurationError(f"{path} has a value that is too long or too deeply nested") from None
    except _BadEntryError as error:
        raise ConfigurationError(f"{path}, line {line_of(text, *error.path)}: {error.problem}") from None
    if not keys:
        raise ConfigurationError(f"there is no key in {path}")
    return keys
