"""Makes flags, by hand or from a server's declared settings, and commands whose --help lists them by topic."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from kvrelay._child import opposite
from kvrelay_common.settings import SIZE, Repeatable, Setting, settings_of

F = TypeVar("F", bound=Callable[..., Any])
Decorator = Callable[[F], F]

_GENERAL = "Options"
# In a context's `meta`: the command's arguments, for a reload to read again.
ARGUMENTS = "kvrelay.arguments"


class _Flag(click.Option):
    def __init__(self, *declarations: Any, topic: str, **option: Any) -> None:
        super().__init__(*declarations, **option)
        self.topic = topic
        if isinstance(self.type, click.IntRange):
            self.metavar = self.metavar or "N"

    def get_help_extra(self, ctx: click.Context) -> Any:
        """Leaves out the range, which the error for a value outside it gives."""
        return {name: text for name, text in super().get_help_extra(ctx).items() if name != "range"}


class Command(click.Command):
    """A command whose --help has a section for each topic, in the order in which the topics first appear."""

    def make_context(
        self, info_name: str | None, args: list[str], parent: click.Context | None = None, **extra: Any
    ) -> click.Context:
        arguments = tuple(args)  # parsing uses the list up
        context = super().make_context(info_name, args, parent, **extra)
        context.meta[ARGUMENTS] = arguments
        return context

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        topics: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                topics.setdefault(getattr(parameter, "topic", _GENERAL), []).append(record)
        for title, records in topics.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=38)
        formatter.write_paragraph()
        formatter.write_text("Every flag has an environment variable: --api-key-file is KVRELAY_API_KEY_FILE.")


def command(name: str) -> Callable[[Callable[..., Any]], click.Command]:
    """In place of `click.command`, for --help by topic."""
    return click.command(name, cls=Command)


def flag(name: str, help: str, *declarations: str, topic: str = _GENERAL, **option: Any) -> Decorator[Any]:
    """A click option with its environment variable. A switch gets an opposite, as --no-exact, to overrule that."""
    variable = "KVRELAY_" + name.removeprefix("--").replace("-", "_").upper()
    if option.get("is_flag"):
        name += "/" + opposite(name)
    option.setdefault("show_default", not option.get("is_flag") or bool(option.get("default")))
    return click.option(name, *declarations, cls=_Flag, topic=topic, envvar=variable, help=help, **option)


def under(topic: str) -> Callable[..., Decorator[Any]]:
    """`flag` for one topic."""
    return functools.partial(flag, topic=topic)


def together(*decorators: Decorator[Any]) -> Decorator[Any]:
    """Several flags as one decorator."""

    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _join(_context: click.Context, _option: click.Parameter, lists: Any) -> tuple[Any, ...]:
    return tuple(item for items in lists for item in items)


def _written(setting: Setting, value: Any) -> Any:
    """The value as its flag reads it back. Only a size differs, since a bare number would be MiB."""
    if setting.kind is not SIZE or value is None:
        return value
    return f"{value}B" if value % 2**30 else f"{value >> 30}G"


def _flag_of(setting: Setting) -> Decorator[Any]:
    option: dict[str, Any] = {"is_flag": True} if setting.kind is click.BOOL else {"type": setting.kind}
    if isinstance(setting.kind, Repeatable):
        option |= {"multiple": True, "callback": _join}
    elif setting.default not in (None, (), ""):
        option["default"] = _written(setting, setting.default)
    name = "--" + setting.name.replace("_", "-")
    return flag(name, setting.help, *setting.aliases, setting.name, topic=setting.topic, **option | setting.option)


def flags_of(config: type) -> Decorator[Any]:
    """A flag for each setting of a config class."""
    return together(*map(_flag_of, settings_of(config)))


def passed_on(config: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's values that are settings of `config`, in the form that a child process's flags take."""
    return {each.name: _written(each, values[each.name]) for each in settings_of(config) if each.name in values}


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """A command's values without the flags that were left out, so that a config's own defaults apply."""
    return {name: value for name, value in values.items() if value is not None}
