"""Flattens a JSON Schema's references, unions and intersections into shapes: schemas that have one `type` each."""

import math
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from kvrelay_common.answer_forms import JSON_TYPES

Shape = dict[str, Any]

# Under this key a shape lists the keywords that it is looser without.
LOST = "x-lost"
# Under this key a shape lists the branches of each `oneOf` that it came from.
ONE_OF = "x-one-of"

_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
}
# References may form cycles, and unions of them multiply.
_MAX_STEPS = 4096
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_SUBSCHEMAS = ("items", "additionalProperties", "propertyNames")


def json_type(value: object) -> str:
    return _TYPES.get(type(value), "null")


def is_number(value: object) -> bool:
    return json_type(value) == "number"


def shapes(schema: Any, root: Any) -> list[Shape]:
    """A value fits the schema if it fits one of these. `root` is what references point into."""
    found: list[Shape] = []
    # Each entry is a union's branch: the keywords merged so far, and the schemas that must hold too.
    pending: list[tuple[Shape, list[Any]]] = [({}, [schema])]
    for _ in range(_MAX_STEPS):
        if not pending:
            return found
        merged, rest = pending.pop()
        if not rest:
            found += _by_type(merged)
            continue
        given, *rest = rest
        if given is False or (isinstance(given, dict) and given.get("not") in ({}, True)):
            continue
        node = _normalized(given)
        if node.pop("nullable", False) is True:
            pending.append((merged, [{"type": "null"}, *rest]))
        if "$ref" in node:
            target = _follow(node.pop("$ref"), root)
            rest.append({LOST: ["$ref"]} if target is None else target)
        rest += _list(node.pop("allOf", None))
        if one_of := _list(node.pop("oneOf", None)):
            rest.append({"anyOf": one_of, ONE_OF: [one_of]})
        branches = _list(node.pop("anyOf", None)) or [True]
        merged = _merged(merged, node)
        pending += ((merged, rest if branch is True else [branch, *rest]) for branch in reversed(branches))
    return _by_type({LOST: ["anyOf" if found else "$ref"]})


def properties(shape: Shape) -> dict[str, Any]:
    return _dict(shape.get("properties"))


def required(shape: Shape) -> list[str]:
    return list(dict.fromkeys(name for name in _list(shape.get("required")) if isinstance(name, str)))


def member_schema(shape: Shape, name: str) -> Any:
    """What an object's member of this name may be. It is loose where that would take matching a pattern."""
    if name in properties(shape):
        return properties(shape)[name]
    other = shape.get("additionalProperties", shape.get("unevaluatedProperties", True))
    patterned = list(_dict(shape.get("patternProperties")).values())
    return {"anyOf": [*patterned, other]} if patterned else other


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _normalized(schema: Any) -> Shape:
    """A copy with no null keywords, and with the spellings of older drafts replaced."""
    node = {key: value for key, value in _dict(schema).items() if value is not None or key == "const"}
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "type" in node and not isinstance(node["type"], list):
        node["type"] = [node["type"]]
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    return node


def _merged(first: Shape, second: Shape) -> Shape:
    """The keywords of a schema that allows what both allow. A keyword that cannot be merged is listed as lost."""
    if not first:
        return second
    merged, lost = first | second, []
    for key in first.keys() & second.keys():
        if first[key] != second[key] and key != "properties":
            if (both := _intersection(key, first[key], second[key])) is None:
                lost.append(key)
            else:
                merged[key] = both
    if "properties" in merged:
        names = properties(first) | properties(second)
        parts = {name: [_own_member(side, name) for side in (first, second)] for name in names}
        merged["properties"] = {name: _all_of(*pair) for name, pair in parts.items()}
    if lost:
        merged[LOST] = sorted({*lost, *_list(merged.get(LOST))})
    return merged


def _own_member(shape: Shape, name: str) -> Any:
    return member_schema(shape | {"unevaluatedProperties": True}, name)


def _all_of(first: Any, second: Any) -> Any:
    if first is True or second is True:
        return second if first is True else first
    return {"allOf": [first, second]}


def _intersection(key: str, first: Any, second: Any) -> Any:
    """None if one keyword cannot say both."""
    if key in _SUBSCHEMAS:
        return _all_of(first, second)
    if is_number(first) and is_number(second):
        choose: Callable[[Any, Any], Any] = max if key in _LOWER_BOUNDS else min
        if key in _LOWER_BOUNDS + _UPPER_BOUNDS:
            return choose(first, second)
        return math.lcm(first, second) if key == "multipleOf" and type(first) is type(second) is int else None
    if not (isinstance(first, list) and isinstance(second, list)):
        return None
    if key == "type":
        first, second = (types + ["integer"] * ("number" in types) for types in (first, second))
    if key in ("type", "enum"):
        kept = set(map(repr, second))
        return [value for value in first if repr(value) in kept]
    return first + second if key in ("required", LOST, ONE_OF) else None


def _by_type(node: Shape) -> list[Shape]:
    types = list(dict.fromkeys(map(str, node.get("type", JSON_TYPES))))
    if "number" in types and "integer" in types:
        types.remove("integer")
    values = node.get("enum")
    if not isinstance(values, list):
        return [node | {"type": name} for name in types]
    groups = {name: [v for v in values if json_type(v) == name.replace("integer", "number")] for name in types}
    return [node | {"type": name, "enum": group} for name, group in groups.items() if group]


def _follow(reference: Any, root: Any) -> Any:
    """What a JSON pointer into the same document points to. None for any other reference."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node = root
    for step in reference.split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = _dict(node).get(unquote(step).replace("~1", "/").replace("~0", "~"))
    return node
