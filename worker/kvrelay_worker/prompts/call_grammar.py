"""The grammar of one call in each tool form, between the form's opener and closer, spaced as templates space it."""

import re
from collections.abc import Callable
from typing import Any

from kvrelay_common import tool_forms
from kvrelay_common.tool_forms import MISTRAL_ARGUMENTS, MISTRAL_ID, PARAMETER_END
from kvrelay_worker.prompts import schemas
from kvrelay_worker.prompts.conversation import Tool
from kvrelay_worker.prompts.gemma_grammar import GemmaValues
from kvrelay_worker.prompts.lark import GAP, Lark, bare_string, quoted, without

_LITERALS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
_MISTRAL_ID = "/[a-zA-Z0-9]{9}/"


def _tokens(text: str) -> str:
    """One lexeme for each JSON token, so that the lexer cuts a call where it would cut a JSON answer."""
    return " ".join(map(quoted, re.findall(r'"[^"]*"|[,:] |.', text)))


# How a call starts in a bare form, which CALLS leaves out. Llama 3 often repeats the "type" of the tool's definition.
_TYPE = f" {GAP} ".join(map(quoted, ('"type"', ":", '"function"', ",")))
_NAME = quoted('"name"')
BARE_START = f'{GAP} "{{" {GAP} ({_TYPE} {GAP})? {_NAME}'
BARE_START_AS_JSON = _tokens('{"name"')


def _after_name_key(lark: Lark, tools: list[Tool], key: str, last: str = "") -> str:
    calls = (
        _tokens(f'"{tool.name}", "{key}": ') + " " + lark.json(schemas.for_arguments(tool.schema)) for tool in tools
    )
    return " ".join((_tokens(": "), lark.rule(" | ".join(calls)), last, quoted("}")))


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
            spelled.append(bare_string(shape, PARAMETER_END))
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


def _gemma4(lark: Lark, tools: list[Tool]) -> str:
    calls = (f"{quoted(f'call:{tool.name}')} {GemmaValues(lark, tool.schema).arguments()}" for tool in tools)
    return lark.rule(" | ".join(calls))


def _mistral(lark: Lark, tools: list[Tool]) -> str:
    # Mistral Small 3.2 writes an id, and later models do not.
    between = lark.rule(f"({lark.marker(MISTRAL_ID)} {_MISTRAL_ID})? {lark.marker(MISTRAL_ARGUMENTS)}")
    calls = (f"{quoted(tool.name)} {between} {lark.json(schemas.for_arguments(tool.schema))}" for tool in tools)
    return lark.rule(" | ".join(calls))


def _mistral_json(lark: Lark, tools: list[Tool]) -> str:
    id_key, quote = quoted(', "id": "'), quoted('"')
    call = _after_name_key(lark, tools, "arguments", f"({id_key} {_MISTRAL_ID} {quote})?")
    return f"{BARE_START_AS_JSON} {call}"


CALLS: dict[str, Callable[[Lark, list[Tool]], str]] = {
    tool_forms.HERMES.name: _hermes,
    tool_forms.QWEN_XML.name: _qwen_xml,
    tool_forms.LLAMA3.name: _llama3,
    tool_forms.GEMMA4.name: _gemma4,
    tool_forms.MISTRAL.name: _mistral,
    tool_forms.MISTRAL_JSON.name: _mistral_json,
}
