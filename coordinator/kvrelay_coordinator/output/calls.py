"""Reads one call in each tool form, from just after the form's opener.

Until a declared tool's name and the start of its arguments are read, the text may still turn out to be no call.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from kvrelay_common import tool_forms
from kvrelay_common.tool_forms import GEMMA_QUOTE, MISTRAL_ARGUMENTS, MISTRAL_ID, PARAMETER_END, PYTHON_LITERALS
from kvrelay_coordinator.output.cursor import Cursor, Reading
from kvrelay_coordinator.output.writer import Writer

_MAX_NAME = 1024
_IN_STRING = re.compile(r'[^"\\]+')
_OUTSIDE_STRING = re.compile(r'[^"{}]+')
_GEMMA_SCALAR = re.compile(r"[^,}\]]+")


@dataclass(frozen=True)
class CallReader:
    # Gives the tool's name, or None if this is no call.
    head: Callable[[Cursor], Reading[str | None]]
    # Takes the tool's schema as JSON, writes the arguments, and ends the call if they are complete.
    body: Callable[[Cursor, Writer, str], Reading[None]]


def _json_head(cursor: Cursor) -> Reading[str | None]:
    if not (yield from cursor.take_spaced("{")):
        return None
    if (yield from cursor.take_spaced('"type"')) and not (yield from cursor.take_spaced(":", '"function"', ",")):
        return None
    if not (yield from cursor.take_spaced('"name"', ":", '"')):
        return None
    name = yield from cursor.word('"', _MAX_NAME)
    if not (yield from cursor.take_spaced(",", '"')):
        return None
    key = yield from cursor.word('"', len("parameters"))
    return name if key in ("arguments", "parameters") and (yield from cursor.take_spaced(":", "{")) else None


def _json_arguments(cursor: Cursor, writer: Writer, schema_json: str) -> Reading[None]:
    writer.arguments("{")
    depth, in_string = 1, False
    while depth:
        yield from cursor.run(_IN_STRING if in_string else _OUTSIDE_STRING, writer.arguments)
        character = yield from cursor.next()
        if not character:
            return
        writer.arguments(character)
        if character == '"':
            in_string = not in_string
        elif character == "\\":
            writer.arguments((yield from cursor.next()))
        else:
            depth += 1 if character == "{" else -1
    writer.end_call()


def _json_body(cursor: Cursor, writer: Writer, schema_json: str) -> Reading[None]:
    yield from _json_arguments(cursor, writer, schema_json)
    yield from cursor.take_spaced("}")


def _mistral_json_body(cursor: Cursor, writer: Writer, schema_json: str) -> Reading[None]:
    yield from _json_arguments(cursor, writer, schema_json)
    # The model's own id is dropped, since nothing keeps it from writing the same one twice.
    yield from cursor.until("}", lambda _: None)


def _mistral_head(cursor: Cursor) -> Reading[str | None]:
    name = yield from cursor.word("[", _MAX_NAME)
    if (yield from cursor.take(MISTRAL_ID[1:])):
        yield from cursor.word("[", _MAX_NAME)
    return name if (yield from cursor.take_spaced(MISTRAL_ARGUMENTS[1:], "{")) else None


def _gemma_head(cursor: Cursor) -> Reading[str | None]:
    if not (yield from cursor.take_spaced("call:")):
        return None
    return (yield from cursor.word("{", _MAX_NAME))


def _gemma_body(cursor: Cursor, writer: Writer, schema_json: str) -> Reading[None]:
    """JSON, but that keys are bare, and strings stand unescaped between two markers."""
    writer.arguments("{")
    closers = ["}"]
    while closers:
        yield from cursor.gap()
        if not (character := (yield from cursor.peek())):
            return
        if character in ",}]":
            yield from cursor.next()
            writer.arguments(", " if character == "," else closers.pop())
            continue
        if closers[-1] == "}":
            if (key := (yield from _gemma_key(cursor))) is None:
                yield from cursor.until(tool_forms.GEMMA4.closer, lambda _: None)
                return
            writer.arguments(f"{_dumps(key)}: ")
        yield from _gemma_value(cursor, writer, closers)
    writer.end_call()


def _gemma_key(cursor: Cursor) -> Reading[str | None]:
    is_quoted = yield from cursor.take(GEMMA_QUOTE)
    return (yield from cursor.word(GEMMA_QUOTE * is_quoted + ":", _MAX_NAME))


def _gemma_value(cursor: Cursor, writer: Writer, closers: list[str]) -> Reading[None]:
    """Of an object or an array, only the opening bracket."""
    if (yield from cursor.take_spaced(GEMMA_QUOTE)):
        yield from _bare_string(cursor, writer, GEMMA_QUOTE)
    elif (yield from cursor.peek()) in ("{", "["):
        bracket = yield from cursor.next()
        writer.arguments(bracket)
        closers.append("}" if bracket == "{" else "]")
    else:
        pieces: list[str] = []
        yield from cursor.run(_GEMMA_SCALAR, pieces.append)
        text = "".join(pieces).strip()
        literal = PYTHON_LITERALS.get(text, text)
        if not isinstance(_parsed(literal), str):
            writer.arguments(literal)
        elif (yield from cursor.peek()):
            writer.arguments(_dumps(text))


def _bare_string(cursor: Cursor, writer: Writer, end: str) -> Reading[bool]:
    """Streams the text before `end` as a JSON string. False if it is cut off."""
    writer.arguments('"')
    complete = yield from cursor.until(end, lambda text: writer.arguments(_dumps(text)[1:-1]))
    writer.arguments('"' * complete)
    return complete


def _xml_head(cursor: Cursor) -> Reading[str | None]:
    if not (yield from cursor.take_spaced("<function=")):
        return None
    return (yield from cursor.word(">", _MAX_NAME))


def _xml_body(cursor: Cursor, writer: Writer, schema_json: str) -> Reading[None]:
    schema = _parsed(schema_json)
    named = tool_forms.parameters(schema)
    writer.arguments("{")
    separator = ""
    while (yield from cursor.take_spaced("<parameter=")):
        name = yield from cursor.word(">\n", _MAX_NAME)
        if name is None:
            break
        writer.arguments(f"{separator}{_dumps(name)}: ")
        separator = ", "
        types = {shape["type"] for shape in tool_forms.alternatives(named.get(name), schema)}
        if not (yield from _xml_value(cursor, writer, types)):
            return
    # Anything else before the end tag is no parameter, and JSON has no place for it.
    if (yield from cursor.until("</function>", lambda _: None)):
        writer.arguments("}")
        writer.end_call()


def _xml_value(cursor: Cursor, writer: Writer, types: set[str]) -> Reading[bool]:
    """Writes a value as JSON. Only one that must be a string can stream: any other's type shows at its end."""
    if types == {"string"}:
        return (yield from _bare_string(cursor, writer, PARAMETER_END))
    pieces: list[str] = []
    complete = yield from cursor.until(PARAMETER_END, pieces.append)
    text = "".join(pieces)
    literal = PYTHON_LITERALS.get(text, text)
    value = _parsed(literal)
    kind = "integer" if type(value) is int and "integer" in types else tool_forms.json_type(value)
    if kind != "string" and (kind in types or "string" not in types):
        writer.arguments(literal)
    else:
        writer.arguments(_dumps(text) if complete else _dumps(text)[:-1])
    return complete


def _dumps(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _parsed(text: str) -> Any:
    """The text's value if it is JSON, and else the text."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return text


READERS: Mapping[str, CallReader] = {
    tool_forms.HERMES.name: CallReader(_json_head, _json_body),
    tool_forms.QWEN_XML.name: CallReader(_xml_head, _xml_body),
    tool_forms.LLAMA3.name: CallReader(_json_head, _json_body),
    tool_forms.GEMMA4.name: CallReader(_gemma_head, _gemma_body),
    tool_forms.MISTRAL.name: CallReader(_mistral_head, _json_arguments),
    tool_forms.MISTRAL_JSON.name: CallReader(_json_head, _mistral_json_body),
}
