"""Runs a Jinja template in a sandbox, with the extras that Hugging Face templates expect."""

import functools
import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.exceptions import SecurityError
from jinja2.nodes import Name, Node
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import SandboxedEnvironment, modifies_known_mutable
from jinja2.utils import Namespace

from kvrelay_worker.prompts.limits import MAX_PROMPT_CHARS

_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_METHODS = frozenset({"get", "items", "split", "strip", "startswith", "endswith"})
# What Jinja adds to a call for itself.
_JINJA_KEYWORDS = frozenset({"_loop_vars", "_block_vars"})
# The variable that holds a run's `_Given`. It is no identifier, so a template cannot name it.
_GIVEN = "given values"


class TemplateError(Exception):
    """A template does not compile, or failed on its input."""


class Program:
    """A compiled template. It may change the lists and dicts that it makes, but not those that it is given."""

    def __init__(self, source: str) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag])
        sandbox.filters["tojson"] = _tojson
        sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            tree = sandbox.parse(source)
            names = list(tree.find_all(Name))
            self._compiled = sandbox.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError) as error:
            raise TemplateError(str(error)) from None
        # The variables that it reads and never sets.
        self.inputs = {name.name for name in names} - {name.name for name in names if name.ctx != "load"}

    def run(self, variables: Mapping[str, Any]) -> str:
        parts, length = [], 0
        try:
            for part in self._compiled.generate({**variables, _GIVEN: _Given(variables)}):
                parts.append(part)
                length += len(part)
                _check_length(length)
            text = "".join(parts)
            # A template can spell a lone surrogate, which has no bytes to tokenize.
            text.encode()
        except TemplateError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateError(f"{type(error).__name__}: {error}") from None
        return text


class _Given:
    """The lists and dicts that one run was given. They are looked for only if the template changes something."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables

    @functools.cached_property
    def ids(self) -> set[int]:
        found, pending = set(), list(self._variables.values())
        while pending:
            if isinstance(value := pending.pop(), list | dict):
                found.add(id(value))
                pending.extend(value.values() if isinstance(value, dict) else value)
        return found


class _GenerationTag(jinja2.ext.Extension):
    """The tag marks text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset({"*"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for items, count in ((left, right), (right, left)):
            if isinstance(items, str | list | tuple) and isinstance(count, int):
                _check_length(len(items) * count)
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # The sandbox's checks of these plain cases would be most of the time that a long chat takes.
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        is_plain = kind in (dict, Namespace, LoopContext) and not attribute.startswith("_")
        if is_plain and (value := getattr(obj, attribute, None)) is not None:
            return value
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is dict and type(argument) is str and argument not in _DICT_ATTRIBUTES:
            return obj[argument] if argument in obj else self.undefined(obj=obj, name=argument)
        return super().getitem(obj, argument)

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(callee) is Macro:
            return context.call(callee, *args, **kwargs)
        owner = callee.__self__ if type(callee) is BuiltinMethodType else None
        if type(owner) in (dict, str) and callee.__name__ in _PLAIN_METHODS and kwargs.keys() <= _JINJA_KEYWORDS:
            return callee(*args)
        changes = isinstance(owner, list | dict) and modifies_known_mutable(owner, callee.__name__)
        if changes and id(owner) in context[_GIVEN].ids:
            raise SecurityError(f"it is unsafe to call {callee.__name__} on a value that the template was given")
        return super().call(context, callee, *args, **kwargs)


def _check_length(length: int) -> None:
    if length > MAX_PROMPT_CHARS:
        raise TemplateError(f"its output is longer than {MAX_PROMPT_CHARS} characters")


def _raise_exception(message: object) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    if isinstance(value, Iterator):  # what `map` and `select` give
        value = list(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
