"""How flags are declared, and the kinds of value that they take."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from kvrelay._child import opposite
from kvrelay_common.network import split_address

F = TypeVar("F", bound=Callable[..., Any])
Decorator = Callable[[F], F]


def flag(name: str, help: str, *declarations: str, **settings: Any) -> Decorator[Any]:
    """A switch gets an opposite, as --no-exact, to overrule the environment or a file."""
    variable = "KVRELAY_" + name.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    if settings.get("is_flag") and "/" not in name and "flag_value" not in settings:
        name += "/" + opposite(name)
        settings.setdefault("show_default", bool(settings.get("default")))
    settings.setdefault("show_default", True)
    return click.option(name, *declarations, envvar=variable, show_envvar=True, help=help, **settings)


def repeatable(name: str, help: str, *declarations: str, metavar: str, parse: Callable[[str], Any]) -> Decorator[Any]:
    """A flag whose values, each a list that `parse` reads, add up to one tuple."""
    kind = Parsed(metavar, parse)
    kind.envvar_list_splitter = "\n"  # type: ignore[misc]  # not spaces, which a path may hold

    def join(_context: click.Context, _option: click.Parameter, lists: Any) -> tuple[Any, ...]:
        return tuple(item for items in lists for item in items)

    return flag(name, help, *declarations, type=kind, multiple=True, callback=join)


def together(*decorators: Decorator[Any]) -> Decorator[Any]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


class Parsed(click.ParamType):  # type: ignore[type-arg]  # generic only in newer versions of click
    """A value that `parse` reads, or refuses with a ValueError."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value.strip()) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _address(text: str) -> str:
    split_address(text)
    return text


def items_of(text: str) -> list[str]:
    if not (items := [item.strip() for item in text.split(",") if item.strip()]):
        raise ValueError("the list is empty")
    return items


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(?:i?b)?|(b))?", text, re.IGNORECASE)):
        raise ValueError(f"{text!r} is not a size such as 512M or 8G")
    unit = (match[2] or match[3] or "m").lower()
    return int(float(match[1]) * 1024 ** "bkmgt".index(unit))


def _seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(f"{text!r} is not a time in seconds")
    return float(text)


ADDRESS = Parsed("host:port", _address)
ADDRESSES = Parsed("host:port,...", lambda text: tuple(dict.fromkeys(map(_address, items_of(text)))))
SIZE = Parsed("size", _size)
SECONDS = Parsed("seconds", _seconds)
