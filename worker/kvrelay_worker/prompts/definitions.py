"""Makes sure that the model is shown all of a tool's schema, also by a template that prints only part of it.

Many templates turn a schema into a signature of their own, and drop or fail on what their authors did not think of:
references, unions, nested objects, or a parameter that is called "type". That part then goes into the description.
"""

import json
import re
from typing import Any

from kvrelay_worker.prompts.conversation import Tool
from kvrelay_worker.prompts.memo import Memo
from kvrelay_worker.prompts.template import Template, TemplateError

_USER = {"role": "user", "content": "Hello"}
_SIMPLE_TYPES = ("string", "number", "integer", "boolean", "object")
_TAG = re.compile(r"70419(\d+)91407")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "then", "else")
_NESTED_BY_NAME = ("$defs", "definitions", "patternProperties", "dependentSchemas")
_REMEMBERED_CHARS = 4 * 1024 * 1024


class Definitions:
    """Gives the entries of `tools` for one template."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._memo: Memo[tuple[dict[str, Any], str]] = Memo(_REMEMBERED_CHARS)

    def of(self, tool: Tool) -> dict[str, Any]:
        schema, hidden = self._memo.get(tool.source, len(tool.source), lambda: self._split(tool.schema))
        description = (
            f"{tool.description} Parameters, as JSON Schema: {hidden}".lstrip() if hidden else tool.description
        )
        return _definition(tool.name, description, schema)

    def _split(self, schema: dict[str, Any]) -> tuple[dict[str, Any], str]:
        """A schema that the template takes, and the JSON of what it would not show; empty if it shows everything."""
        # Many loop over `properties` without looking whether it is there.
        for taken in (schema, {"type": "object", "properties": {}} | schema):
            if (text := self._render(taken)) is not None:
                hidden = self._hidden(taken, text)
                return taken, json.dumps(hidden, ensure_ascii=False) if hidden else ""
        simple = _simplified(schema)
        taken = simple if self._render(simple) is not None else _simplified({})
        return taken, json.dumps(schema, ensure_ascii=False)

    def _hidden(self, schema: dict[str, Any], text: str) -> dict[str, Any]:
        """The schema without the parameters that `text` shows in full; empty if nothing is missing."""
        if json.dumps(schema, ensure_ascii=False) in text:
            return {}
        tagger = _Tagger()
        tagged_text = self._render(tagger.schema(schema, None, is_root=True)) or ""
        # With tags the names are other names, so a difference means that the template goes by a parameter's name.
        if len(_TAG.sub("", tagged_text)) != len(text):
            return schema
        printed = set(map(int, _TAG.findall(tagged_text)))
        owners = {owner for number, owner in enumerate(tagger.owners) if number not in printed}
        if not owners or None in owners:
            return schema if owners else {}
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        return {
            "properties": {name: part for name, part in schema["properties"].items() if name in owners}
        } | definitions

    def _render(self, schema: dict[str, Any]) -> str | None:
        try:
            return self._template.render({"messages": [_USER], "tools": [_definition("probe", "Any", schema)]})
        except TemplateError:
            return None


class _Tagger:
    """Copies a schema, with a numbered tag in each name, description and allowed value that a model needs to see."""

    def __init__(self) -> None:
        # For each tag, the tool's parameter in which it stands; None outside the parameters.
        self.owners: list[str | None] = []

    def schema(self, node: Any, owner: str | None, *, is_root: bool = False) -> Any:
        if isinstance(node, list):
            return [self.schema(item, owner) for item in node]
        if not isinstance(node, dict):
            return node
        copy = dict(node)
        if isinstance(properties := node.get("properties"), dict):
            owners = {name: name if is_root else owner for name in properties}
            names = {name: self._text(name, owners[name]) for name in properties}
            copy["properties"] = {names[name]: self.schema(part, owners[name]) for name, part in properties.items()}
            if isinstance(node.get("required"), list):
                copy["required"] = [
                    names.get(name, name) if isinstance(name, str) else name for name in node["required"]
                ]
        for key, value in node.items():
            if key in _NESTED:
                copy[key] = self.schema(value, owner)
            elif key in _NESTED_BY_NAME and isinstance(value, dict):
                copy[key] = {name: self.schema(part, owner) for name, part in value.items()}
            elif key == "enum" and isinstance(value, list):
                copy[key] = [self._text(item, owner) for item in value]
            # The description of the whole schema says what the tool's own says.
            elif key == "const" or (key == "description" and not is_root):
                copy[key] = self._text(value, owner)
        return copy

    def _text(self, value: Any, owner: str | None) -> Any:
        """The tag goes after the first character that is not white space, where trimming leaves it alone."""
        if not isinstance(value, str) or not value.strip():
            return value
        place = len(value) - len(value.lstrip()) + 1
        self.owners.append(owner)
        return f"{value[:place]}70419{len(self.owners) - 1}91407{value[place:]}"


def _definition(name: str, description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def _simplified(schema: dict[str, Any]) -> dict[str, Any]:
    """Only the parameters' names, and their types where those are simple."""
    properties, required = schema.get("properties"), schema.get("required")
    simple = {}
    for name, part in properties.items() if isinstance(properties, dict) else ():
        kind = part.get("type") if isinstance(part, dict) else None
        simple[name] = {"type": kind if kind in _SIMPLE_TYPES else "any", "description": "See the schema."}
    needed = [name for name in simple if isinstance(required, list) and name in required]
    return {"type": "object", "properties": simple, "required": needed}
