"""JSON Schemas as llguidance should compile them: strictly for an answer, and leniently for a tool's arguments."""

import json
import re
from collections.abc import Callable
from typing import Any

from kvrelay_common.tool_forms import required

# Room for a line break and deep indentation, and no room to stall in.
_ANSWER_OPTIONS = {"whitespace_pattern": r"[ \t]|\r?\n[ \t]{0,40}"}
# The spacing of a template's tojson, so that a call which is sent back hits the prompt cache.
_CALL_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ARGUMENT_OPTIONS = _CALL_SPACING | {"lenient": True, "coerce_one_of": True}
_COMPOSING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")


def for_answer(schema: dict[str, Any], *, beside_bare_call: bool) -> dict[str, Any]:
    """An answer that starts as a call does must be spaced as one, or the lexer drops the call at the first space."""
    return schema | {"x-guidance": _CALL_SPACING if beside_bare_call else _ANSWER_OPTIONS}


def for_arguments(schema: dict[str, Any]) -> dict[str, Any]:
    schema = _rewritten(schema, "pattern", lambda pattern: "" if _LOOKAROUND.search(pattern) else pattern)
    properties = schema.get("properties")
    # A tool has no use for parameters that it does not name, and small models invent them without end.
    if isinstance(properties, dict) and _COMPOSING.isdisjoint(schema) and set(required(schema)) <= set(properties):
        schema.setdefault("additionalProperties", False)
    return schema | {"type": "object", "x-guidance": _ARGUMENT_OPTIONS}


def for_value(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """One parameter's schema on its own, with the tool's schema inside it if references need that."""
    if '"$ref"' in json.dumps(schema):
        inner = {key: value for key, value in root.items() if key not in ("$id", "$schema", "x-guidance")}
        schema = _rewritten(
            schema | {"$defs": {"root": inner}}, "$ref", lambda ref: ref.replace("#", "#/$defs/root", 1)
        )
    return schema | {"x-guidance": _ARGUMENT_OPTIONS}


def _rewritten(schema: dict[str, Any], keyword: str, change: Callable[[str], str]) -> dict[str, Any]:
    def visit(key: str, node: Any) -> Any:
        if isinstance(node, str):
            return change(node) if key == keyword else node
        if isinstance(node, list):
            return [visit("", item) for item in node] if key != "enum" else node
        return _rewritten(node, keyword, change) if isinstance(node, dict) and key != "const" else node

    return {key: visit(key, node) for key, node in schema.items()}
