"""A JSON Schema as a grammar of Gemma 4's values: keys are bare and sorted, and strings stand between two markers."""

import json
import re
from typing import Any

import xxhash

from kvrelay.errors import InvalidRequestError
from kvrelay_common import tool_forms
from kvrelay_common.tool_forms import GEMMA_QUOTE
from kvrelay_worker.prompts import limits, schemas
from kvrelay_worker.prompts.lark import Lark, bare_string, quoted

# A key that cannot be taken for anything else. Any other stands between the markers.
_BARE_KEY = r"[^\s:,<{}\[\]][^\n:,<{}\[\]]{0,255}"
# The template prints Python's spelling of null.
_LITERALS = {"boolean": ("true", "false"), "null": ("null", "None")}


class GemmaValues:
    """The rules for one tool. An empty expression means that no value is allowed."""

    def __init__(self, lark: Lark, schema: dict[str, Any]) -> None:
        self._lark, self._root = lark, schemas.for_arguments(schema)
        # References mean something else in another tool.
        self._scope = xxhash.xxh3_128_hexdigest(json.dumps(self._root).encode())
        self._depth = 0

    def arguments(self) -> str:
        shapes = tool_forms.alternatives(self._root, self._root)
        return self._lark.rule(" | ".join(self._object(shape) for shape in shapes if shape["type"] == "object"))

    def _value(self, schema: Any) -> str:
        if not (shapes := tool_forms.alternatives(schema, self._root)):
            return ""
        if self._depth >= limits.MAX_JSON_DEPTH:
            raise InvalidRequestError(f"a tool's values nest over {limits.MAX_JSON_DEPTH} levels deep", field="tools")
        self._depth += 1
        rule = self._lark.recursive(self._scope + json.dumps(schema), lambda: self._one_of(shapes))
        self._depth -= 1
        return rule

    def _one_of(self, shapes: list[dict[str, Any]]) -> str:
        options: list[str] = []
        strings, numbers = [], []
        for shape in shapes:
            if shape["type"] == "string":
                strings.append(bare_string(shape, GEMMA_QUOTE))
            elif shape["type"] in ("integer", "number"):
                numbers.append(shape)
            elif "enum" in shape:
                options += map(self._constant, shape["enum"])
            elif shape["type"] in _LITERALS:
                options += map(quoted, _LITERALS[shape["type"]])
            else:
                options.append(self._array(shape) if shape["type"] == "array" else self._object(shape))
        if strings:
            options.append(self._string(f"({' | '.join(strings)})"))
        if numbers:
            options.append(self._lark.json(schemas.for_value({"anyOf": numbers}, self._root)))
        return " | ".join(options)

    def _string(self, body: str) -> str:
        return f"{self._lark.marker(GEMMA_QUOTE)} {self._lark.marker(GEMMA_QUOTE, after=body)}"

    def _key(self, name: str) -> str:
        return quoted(f"{name}:") if re.fullmatch(_BARE_KEY, name) else f'{self._string(quoted(name))} ":"'

    def _constant(self, value: Any) -> str:
        if isinstance(value, dict):
            members = (f"{self._key(key)} {self._constant(value[key])}" for key in sorted(value, key=str.lower))
            return '"{" ' + ' "," '.join(members) + ' "}"'
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        return self._string(quoted(value)) if isinstance(value, str) else quoted(json.dumps(value))

    def _array(self, shape: dict[str, Any]) -> str:
        # A tuple's places are not told apart.
        item = self._value({} if "prefixItems" in shape else shape.get("items", {}))
        fewest, most = (shape[key] if type(shape.get(key)) is int else None for key in ("minItems", "maxItems"))
        if not item or most == 0:
            return '"[" "]"'
        more = f'("," {item}){{{max((fewest or 0) - 1, 0)},{"" if most is None else most - 1}}}' if most != 1 else ""
        return f'"[" ({item} {more}){"" if fewest else "?"} "]"'

    def _object(self, shape: dict[str, Any]) -> str:
        named, needed = tool_forms.parameters(shape), tool_forms.required(shape)
        if not named:
            value = self._value({} if "patternProperties" in shape else shape.get("additionalProperties", {}))
            member = f"/{_BARE_KEY}:/ {value}"
            return f'"{{" ({member} ("," {member})*)? "}}"' if value else '"{" "}"'
        # From the last member back: `first` is all that may follow the brace, and `rest` what may follow a member.
        first = rest = ""
        for name in sorted(named, key=str.lower, reverse=True):
            if value := self._value(named[name]):
                member, is_optional = f"{self._key(name)} {value}", name not in needed
                first = self._lark.rule(f"{member} {rest}" + f" | {first}" * bool(first and is_optional))
                rest = self._lark.rule(f'("," {member}){"?" * is_optional} {rest}')
        return f'"{{" {first}{"?" * bool(first and not needed)} "}}"'
