"""The grammar of one call in each tool form, between the form's opener and closer, spaced as templates space it."""

import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from kvrelay_common import tool_forms
from kvrelay_common.tool_forms import PARAMETER_END
from kvrelay_worker.prompts import schemas
from kvrelay_worker.prompts.conversation import Tool
from kvrelay_worker.prompts.lark import ANY, GAP, Lark, quoted, without

_LITERALS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}


def _tokens(text: str) -> str:
    """One lexeme for each JSON token, so that the lexer cuts a call where it would cut a JSON answer."""
    return " ".join(map(quoted, re.findall(r'"[^"]*"|[,:] |.', text)))


# How a call starts in a bare form, which CALLS leaves out. Llama 3 often repeats the "type" of the tool's definition.
_TYPE = f" {GAP} ".join(map(quoted, ('"type"', ":", '"function"', ",")))
_NAME = quoted('"name"')
BARE_START = f'{GAP} "{{" {GAP} ({_TYPE} {GAP})? {_NAME}'
BARE_START_AS_JSON = _tokens('{"name"')


def _after_name_key(lark: Lark, tools: list[Tool], key: str) -> str:
    calls = (
        _tokens(f'"{tool.name}", "{key}": ') + " " + lark.json(schemas.for_arguments(tool.schema)) for tool in tools
    )
    return " ".join((_tokens(": "), lark.rule(" | ".join(calls)), quoted("}")))


def _hermes(lark: Lark, tools: list[Tool]) -> str:
    return " ".join((quoted('\n{"name"'), _after_name_key(lark, tools, "arguments"), quoted("\n")))


def _llama3(lark: Lark, tools: list[Tool]) -> str:
    return _after_name_key(lark, tools, "parameters")


def _qwen_xml(lark: Lark, tools: list[Tool]) -> str:
    calls = (quoted(f"{tool.name}>\n") + " " + _xml_parameters(lark, tool) for tool in tools)
    return " ".join((quoted("\n<function="), lark.rule(" | ".join(calls)), quoted("</function>\n")))


def _xml_parameters(lark: Lark, tool: Tool) -> str:
    root = schemas.for_arguments(tool.schema)
    shape = next((shape for shape in tool_forms.alternatives(root, root) if shape["type"] == "object"), {})
    named, needed = tool_forms.parameters(root), tool_forms.required(shape)
    if not named and shape.get("additionalProperties") is not False:
        return rf'("<parameter=" /[\w.-]{{1,64}}>\n/ {_xml_value(lark, {}, root)} "\n")*'
    items = []
    for name, schema in named.items():
        if value := _xml_value(lark, schema, root):
            item = lark.rule(" ".join((quoted(f"<parameter={name}>\n"), value, quoted("\n"))))
            items.append(item if name in needed else f"{item}?")
    return " ".join(items)


def _xml_value(lark: Lark, schema: Any, root: dict[str, Any]) -> str:
    """A value and its end tag: a string is written bare, and anything else as JSON. Empty if no value is allowed."""
    spelled, structured = [], []
    for shape in tool_forms.alternatives(schema, root):
        if shape["type"] == "string":
            spelled.append(_bare_string(shape))
        elif shape["type"] in _LITERALS and "enum" not in shape:
            spelled.extend(map(quoted, _LITERALS[shape["type"]]))
        else:
            structured.append(shape)
    end = quoted(PARAMETER_END)
    options = [lark.lexeme(f"({' | '.join(spelled)}) {end}")] if spelled else []
    # Free text covers all JSON too, and the lexer would never leave it for a JSON rule.
    if structured and without(PARAMETER_END) not in spelled:
        options.append(f"{lark.json(schemas.for_value({'anyOf': structured}, root))} {end}")
    return lark.rule(" | ".join(options)) if options else ""


def _bare_string(shape: dict[str, Any]) -> str:
    if "enum" in shape:
        return f"({' | '.join(map(quoted, shape['enum']))})"
    conditions = [without(PARAMETER_END)]
    shortest, longest = (shape[key] if isinstance(shape.get(key), int) else "" for key in ("minLength", "maxLength"))
    if shortest or longest != "":
        conditions.append(f"/(?s:.{{{shortest or 0},{longest}}})/")
    if isinstance(pattern := shape.get("pattern"), str) and pattern:
        # A schema's pattern may match anywhere, and a lexeme's must match whole.
        body = re.sub(r"^\^|(?<!\\)\$$|(?<!\\)\$(?=\|)|(?<=\|)\^", "", pattern)
        before = "" if re.search(r"^\^|\|\^", pattern) else ANY
        after = "" if re.search(r"(?<!\\)\$($|\|)", pattern) else ANY
        conditions.append(f"({before} /(?:{regex_to_lark(body, 'dw')})/ {after})")
    return conditions[0] if len(conditions) == 1 else f"({' & '.join(conditions)})"


CALLS: dict[str, Callable[[Lark, list[Tool]], str]] = {
    tool_forms.HERMES.name: _hermes,
    tool_forms.QWEN_XML.name: _qwen_xml,
    tool_forms.LLAMA3.name: _llama3,
}
