"""A chat template in a Jinja sandbox, with the extras that Hugging Face templates expect."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvrelay_worker.prompts.limits import MAX_PROMPT_CHARS

_PROBE = "probe-content"


class TemplateError(Exception):
    """A template does not compile, or failed on its input."""


class _GenerationTag(jinja2.ext.Extension):
    """The tag marks text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for items, count in ((left, right), (right, left)):
            if isinstance(items, str | list | tuple) and isinstance(count, int):
                _check_length(len(items) * count)
        return super().call_binop(context, operator, left, right)


def _check_length(length: int) -> None:
    if length > MAX_PROMPT_CHARS:
        raise TemplateError(f"its output is longer than {MAX_PROMPT_CHARS} characters")


def _raise_exception(message: object) -> NoReturn:
    raise TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class Template:
    def __init__(self, source: str, constants: Mapping[str, str]) -> None:
        self.source = source
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag])
        sandbox.filters["tojson"] = _tojson
        sandbox.globals.update(
            constants, raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form)
        )
        try:
            self._compiled = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError) as error:
            raise TemplateError(str(error)) from None
        # Some vision models' templates loop over a message's parts, and so print nothing of a string.
        self._wants_parts = False
        if not self._prints_content():
            self._wants_parts = True
            self._wants_parts = self._prints_content()

    def _prints_content(self) -> bool:
        try:
            return _PROBE in self.render({"messages": [{"role": "user", "content": _PROBE}], "tools": []})
        except TemplateError:
            return False

    def render(self, variables: Mapping[str, Any]) -> str:
        if self._wants_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in variables["messages"]]
            variables = {**variables, "messages": messages}
        parts, length = [], 0
        try:
            for part in self._compiled.generate(variables, add_generation_prompt=True):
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
