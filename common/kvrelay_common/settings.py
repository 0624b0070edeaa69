"""Declares a server's settings. A setting's flag, environment variable, TOML key and help all follow from one line.

    @topic("The cache")
    class CacheConfig:
        checkpoints: int = setting(8, "The most checkpoints inside a prompt.", within=(0, None))

That is --checkpoints, KVRELAY_CHECKPOINTS and `checkpoints = 8`, listed under "The cache" by --help.
"""

import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Iterator
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, dataclass_transform, get_args, get_origin

import click

from kvrelay_common.network import split_address

T = TypeVar("T")
Range = tuple[float | None, float | None]


class Parsed(click.ParamType):  # type: ignore[type-arg]  # generic only in newer versions of click
    """A value that `parse` reads, or refuses with a ValueError."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value.strip()) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


class Repeatable(Parsed):
    """A list that `parse` reads. Its flag may be repeated, and the lists add up to one tuple."""

    envvar_list_splitter = "\n"  # not spaces, which a path may hold


def number(low: float, high: float) -> Parsed:
    """A float within a range. Unlike click's FloatRange, it refuses NaN."""

    def parse(text: str) -> float:
        if not low <= (value := float(text)) <= high:
            raise ValueError(f"{text} is not between {low:g} and {high:g}")
        return value

    return Parsed("number", parse)


def items_of(text: str) -> tuple[str, ...]:
    """Reads a list with commas. Raises ValueError if it is empty."""
    if not (items := tuple(item.strip() for item in text.split(",") if item.strip())):
        raise ValueError("the list is empty")
    return items


def _address(text: str) -> str:
    split_address(text)
    return text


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
NAMES = Parsed("name,...", items_of)
SIZE = Parsed("size", _size)  # in bytes
SECONDS = Parsed("seconds", _seconds)


def setting(
    default: T, help: str, /, *aliases: str, within: Range = (None, None), kind: Any = None, **option: Any
) -> T:
    """A field of a `topic` class.

    The field's annotation gives the flag's type: bool, int, float, str or a Literal. A number lies `within` a range.
    Any other type needs a `kind`, which is a click type. `option` goes to click as it is.
    """
    declared = {"help": help, "aliases": aliases, "within": within, "kind": kind, "option": option}
    return dataclasses.field(default=default, metadata=declared)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def topic(title: str) -> Callable[[type[T]], type[T]]:
    """Makes a frozen dataclass, whose own settings --help lists under `title`. Its bases keep their topics."""

    def declare(config: type[T]) -> type[T]:
        config.__topic__ = title  # type: ignore[attr-defined]
        return dataclasses.dataclass(frozen=True, kw_only=True)(config)

    return declare


class Setting(NamedTuple):
    """A setting as it was declared."""

    name: str
    topic: str
    default: Any
    help: str
    aliases: tuple[str, ...]
    kind: Any
    option: dict[str, Any]


def _kind(annotation: Any, within: Any) -> Any:
    if get_origin(annotation) in (Union, UnionType):
        (annotation,) = set(get_args(annotation)) - {NoneType}
    if get_origin(annotation) is Literal:
        return click.Choice(get_args(annotation))
    if annotation is float:
        return number(*within)
    return {bool: click.BOOL, int: click.IntRange(*within), str: click.STRING}[annotation]


def settings_of(config: Any) -> Iterator[Setting]:
    """The settings of a `topic` class, and then those of its bases in order."""
    for base in config.__mro__:
        for name, annotation in inspect.get_annotations(base).items():
            field = base.__dataclass_fields__[name]
            if declared := field.metadata:
                yield Setting(
                    name=name,
                    topic=base.__topic__,
                    default=field.default,
                    help=declared["help"],
                    aliases=declared["aliases"],
                    kind=declared["kind"] or _kind(annotation, declared["within"]),
                    option=declared["option"],
                )
