"""How models write tool calls: the facts that a worker's grammar and a coordinator's parser must share.

A new form is one entry in FORMS, one in the worker's prompts.call_grammar and one in the coordinator's output.calls.
"""

from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

# A grammar allows, and a parser looks past, at most this much white space between the parts of a call.
MAX_GAP = 16
PARAMETER_END = "\n</parameter>"
GEMMA_QUOTE = '<|"|>'
MISTRAL_ID, MISTRAL_ARGUMENTS = "[CALL_ID]", "[ARGS]"
# Mistral's templates insist on an id of nine letters and digits.
SAMPLE_ID = "a1b2c3d4e"
# Templates print Python's spelling of these, so models learn it.
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}

_JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# References may form cycles, and unions of them multiply.
_MAX_STEPS = 1024


@dataclass(frozen=True)
class ToolForm:
    name: str
    opener: str
    closer: str
    # The call probe(key="value"). A template has this form if it renders that call as one of these, white space aside.
    samples: tuple[str, ...]
    # The call is the whole answer, and its opener is optional.
    bare: bool = False
    # All calls stand in one JSON array, after one opener.
    listed: bool = False
    # Markers inside a call, which may be control tokens.
    inner: tuple[str, ...] = ()


HERMES = ToolForm(
    "hermes", "<tool_call>", "</tool_call>", ('<tool_call>{"name":"probe","arguments":{"key":"value"}}</tool_call>',)
)
QWEN_XML = ToolForm(
    "qwen_xml",
    "<tool_call>",
    "</tool_call>",
    ("<tool_call><function=probe><parameter=key>value</parameter></function></tool_call>",),
)
LLAMA3 = ToolForm(
    "llama3", "<|python_tag|>", "", ('<|end_header_id|>{"name":"probe","parameters":{"key":"value"}}',), bare=True
)
GEMMA4 = ToolForm(
    "gemma4",
    "<|tool_call>",
    "<tool_call|>",
    ('<|tool_call>call:probe{key:<|"|>value<|"|>}<tool_call|>',),
    inner=(GEMMA_QUOTE,),
)
MISTRAL = ToolForm(
    "mistral",
    "[TOOL_CALLS]",
    "",
    ('[TOOL_CALLS]probe[ARGS]{"key":"value"}', f'[TOOL_CALLS]probe[CALL_ID]{SAMPLE_ID}[ARGS]{{"key":"value"}}'),
    inner=(MISTRAL_ID, MISTRAL_ARGUMENTS),
)
MISTRAL_JSON = ToolForm(
    "mistral_json", "[TOOL_CALLS]", "]", ('[TOOL_CALLS][{"name":"probe","arguments":{"key":"value"}',), listed=True
)
FORMS = {form.name: form for form in (HERMES, QWEN_XML, LLAMA3, GEMMA4, MISTRAL, MISTRAL_JSON)}


def json_type(value: object) -> str:
    return _JSON_TYPES[type(value)]


def alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """Splits a schema's unions and references into schemas of one `type` each. `root` is what references point into."""
    found: list[dict[str, Any]] = []
    pending = [schema]
    for _ in range(_MAX_STEPS):
        if not pending:
            return found
        node = pending.pop()
        if node is False:
            continue
        node = dict(node) if isinstance(node, dict) else {}
        if isinstance(node.get("$ref"), str):
            target = _follow(node.pop("$ref"), root)
            pending.append(_merged(target, node))
        elif union := next((key for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)), None):
            branches = node.pop(union)
            pending.extend(_merged(node, branch) for branch in reversed(branches) if branch is not False)
        elif isinstance(node.get("allOf"), list):
            for part in node.pop("allOf"):
                node = _merged(node, part)
            pending.append(node)
        else:
            found.extend(_by_type(node))
    return _by_type({})


def parameters(schema: Any) -> dict[str, Any]:
    """The schema of each parameter that a tool's schema names, in the order in which a call gives them."""
    named: dict[str, Any] = {}
    for shape in alternatives(schema, schema):
        if shape["type"] == "object":
            named.update(shape["properties"] if isinstance(shape.get("properties"), dict) else {})
            for name in required(shape):
                named.setdefault(name, {})
            # A form without JSON has no way to say which branch of a union it means, so the first one counts.
            break
    return named


def required(shape: dict[str, Any]) -> list[str]:
    names = shape.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _by_type(node: dict[str, Any]) -> list[dict[str, Any]]:
    declared = node.get("type")
    listed = declared if isinstance(declared, list) else [declared]
    types = [name for name in listed if isinstance(name, str)] or list(dict.fromkeys(_JSON_TYPES.values()))
    values = [node.pop("const")] if "const" in node else node.pop("enum", None)
    if not isinstance(values, list):
        return [{**node, "type": name} for name in types]
    groups = {name: [v for v in values if json_type(v) == name.replace("integer", "number")] for name in types}
    return [{**node, "type": name, "enum": group} for name, group in groups.items() if group]


def _merged(first: Any, second: Any) -> dict[str, Any]:
    first, second = (part if isinstance(part, dict) else {} for part in (first, second))
    merged = {**first, **second}
    if isinstance(first.get("properties"), dict) and isinstance(second.get("properties"), dict):
        merged["properties"] = first["properties"] | second["properties"]
    if "required" in merged:
        merged["required"] = list(dict.fromkeys(required(first) + required(second)))
    return merged


def _follow(reference: str, root: Any) -> Any:
    node = root
    for step in reference.split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node
