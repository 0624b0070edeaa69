"""Reads a JSON Schema into what a grammar can enforce, and keeps a list of what it cannot."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kvrelay.errors import InvalidRequestError
from kvrelay_common import json_schemas
from kvrelay_common.answer_forms import JSON_TYPES
from kvrelay_common.json_schemas import LOST, ONE_OF, Shape, is_number
from kvrelay_worker.prompts.answers import regexes
from kvrelay_worker.prompts.answers.lark import ANY, MAX_TRACKED, either, quoted

# llguidance holds numbers as doubles.
MAX_EXACT = 2**53
# Generators write the largest double for a number with no bound.
_NO_BOUND = 1e308
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# The keywords that no grammar here enforces, and the type that each applies to.
_UNENFORCED = {
    **dict.fromkeys(("not", "then", "else", "$dynamicRef", "$recursiveRef"), ""),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "dependencies"), "object"),
    **dict.fromkeys(("contains", "uniqueItems"), "array"),
}


@dataclass(frozen=True)
class Members:
    """What an object may hold."""

    # The members that may come once each. The first `n_required` must.
    named: list[tuple[str, Any]]
    n_required: int
    # The members that may come again: a lexeme's body for their keys, and the schema of their values.
    others: list[tuple[str, Any]]
    # How many members there may be. These are only set where `named` is empty, but for a `fewest` of 1.
    fewest: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Items:
    """What an array may hold: `first` by position, and then any number of `rest`."""

    first: list[Any]
    rest: Any
    fewest: int
    most: int | None


class Schema:
    """One schema of a request. A `path` names a value inside it, such as `.user.name`, for `loosened`."""

    def __init__(self, root: dict[str, Any], field: str, compiles: Callable[[str], bool]) -> None:
        """`compiles` tells whether llguidance takes a Lark expression."""
        self.root, self.field, self._compiles = root, field, compiles
        self._loosened: dict[str, str] = {}

    @property
    def loosened(self) -> list[str]:
        """Each keyword that is not enforced, as `field.path: keyword`."""
        return list(self._loosened)

    def lacks(self, keyword: str) -> bool:
        return keyword in self._loosened.values()

    def loosen(self, path: str, keyword: str) -> None:
        self._loosened[f"{self.field}{path[:200]}: {keyword}"] = keyword

    def shapes(self, schema: Any, path: str) -> list[Shape]:
        """The shapes that a value may have. Raises InvalidRequestError for what is no schema in any draft."""
        found = json_schemas.shapes(schema, self.root)
        for shape in found:
            if shape["type"] not in (*JSON_TYPES, "integer") or not isinstance(shape.get("enum", []), list):
                fault = "`enum` is not a list" if "enum" in shape else f"the type {shape['type'][:40]!r} is unknown"
                raise InvalidRequestError(f"{self.field}{path[:200]} is not a valid schema: {fault}", field=self.field)
            for keyword in _unenforced(shape):
                self.loosen(path, keyword)
        unions = {id(branches): branches for shape in found for branches in shape.get(ONE_OF, ())}
        types = {shape["type"].replace("integer", "number") for shape in found}
        if not all(self._are_exclusive(branches, types) for branches in unions.values()):
            self.loosen(path, "oneOf")
        return found

    def members(self, shape: Shape, path: str, *, closed: bool = False) -> Members:
        """With `closed`, an object that lists its properties has no others unless it says so."""
        needed = json_schemas.required(shape)
        names = list(dict.fromkeys([*needed, *json_schemas.properties(shape)]))
        named = [(name, json_schemas.member_schema(shape, name)) for name in names]
        unnamed = f"~{either([quoted(name) for name in names])}" if names else ANY
        others = self._others(shape, path, unnamed, closed=closed and "properties" in shape)
        # A grammar cannot keep count of more optional members than this, and one that comes twice is still valid.
        n_once = max(len(needed), MAX_TRACKED)
        others += [(quoted(name), schema) for name, schema in named[n_once:]]
        fewest, most = _count(shape, "minProperties") or 0, _count(shape, "maxProperties")
        if named and fewest > max(len(needed), 1):
            self.loosen(path, "minProperties")
        if named and most is not None and (others or most < len(named)):
            self.loosen(path, "maxProperties")
        counts = (min(fewest, 1), None) if named else (fewest, most)
        return Members(named[:n_once], len(needed), others, *counts)

    def _others(self, shape: Shape, path: str, unnamed: str, *, closed: bool) -> list[tuple[str, Any]]:
        """The members whose keys `properties` does not list."""
        names = [s for s in self.shapes(shape.get("propertyNames", True), path) if s["type"] == "string"]
        if not names:
            return []
        keys = [unnamed, either([self.text(s, f"{path} (keys)") for s in names])]
        others, unmatched = [], []
        patterns = shape.get("patternProperties")
        for pattern, schema in patterns.items() if isinstance(patterns, dict) else ():
            matching = self.text({"pattern": pattern}, f"{path} (keys)")
            others.append((_all([*keys, matching]), schema))
            unmatched += [f"~{matching}"] if matching != ANY else []
        rest = shape.get("additionalProperties", shape.get("unevaluatedProperties", not closed))
        return others if rest is False else [*others, (_all(keys + unmatched), rest)]

    def items(self, shape: Shape) -> Items:
        first = shape["prefixItems"] if isinstance(shape.get("prefixItems"), list) else []
        rest, most = shape.get("items", shape.get("unevaluatedItems", True)), _count(shape, "maxItems")
        return Items(first[:most], rest, _count(shape, "minItems") or 0, most)

    def text(self, shape: Shape, path: str) -> str:
        """A lexeme's body for a string of this shape, written with no quotes and no escapes. ANY if it is free."""
        if "enum" in shape:
            return either([quoted(value) for value in shape["enum"]])

        def body(keywords: Shape) -> str | None:
            conditions = []
            if keywords.keys() & {"minLength", "maxLength"}:
                conditions.append(f"/(?s:.{{{keywords.get('minLength', 0)},{keywords.get('maxLength', '')}}})/")
            if "format" in keywords:
                conditions.append(regexes.lexeme(regexes.FORMATS[keywords["format"]]))
            if "pattern" in keywords:
                if (regex := regexes.whole(keywords["pattern"])) is None:
                    return None
                conditions.append(regexes.lexeme(regex))
            return _all(conditions)

        return self._enforced(_string_keywords(shape), path, body)

    def json_string(self, shape: Shape, path: str) -> str:
        """An expression for a JSON string of this shape."""
        return self._enforced(_string_keywords(shape), path, lambda kept: _json({"type": "string"} | kept))

    def ended_by(self, mark: str, shape: Shape, path: str) -> Shape:
        """The shape of a value that ends at a mark. Constants become free text if the mark would cut one short."""
        if mark and shape["type"] == "string" and any(mark in value for value in shape.get("enum", ())):
            self.loosen(path, "a constant that holds the mark which ends a value")
            return {"type": "string"}
        return shape

    def is_free_text(self, shape: Shape) -> bool:
        return "enum" not in shape and not _string_keywords(shape)

    def number(self, shape: Shape, path: str) -> str:
        """A `%json` expression, or else a lexeme's body, for a number of this shape."""
        numeric = (key for key in (*_BOUNDS, "multipleOf") if is_number(shape.get(key)))
        keywords = {key: shape[key] for key in numeric if abs(shape[key]) < _NO_BOUND}
        if shape["type"] == "integer" and any(abs(keywords.get(key, 0)) >= MAX_EXACT for key in _BOUNDS):
            if keywords.get("multipleOf", 1) != 1:
                self.loosen(path, "multipleOf")
            return regexes.integers(*_integer_range(keywords))
        return self._enforced(keywords, path, lambda kept: _json({"type": shape["type"]} | kept))

    def _enforced(self, keywords: Shape, path: str, spell: Callable[[Shape], str | None]) -> str:
        """What `spell` makes of as many of the keywords as llguidance takes together. The others are noted."""

        def compiles(kept: Shape) -> bool:
            return _is_plain_range(kept) or ((expression := spell(kept)) is not None and self._compiles(expression))

        kept = keywords
        if not compiles(kept):
            kept = {}
            for key, value in keywords.items():
                if compiles(kept | {key: value}):
                    kept[key] = value
                else:
                    self.loosen(path, key)
        return spell(kept) or ""

    def _are_exclusive(self, branches: list[Any], types: set[str]) -> bool:
        """Whether no value of these types fits two of the branches, as far as types and constants show."""
        outlines = [[self._outline(shape) for shape in json_schemas.shapes(branch, self.root)] for branch in branches]
        return all(
            any(one[key].isdisjoint(other[key]) for key in one.keys() & other.keys())
            for pair in itertools.combinations(outlines, 2)
            for one, other in itertools.product(*pair)
            if one["type"] <= types
        )

    def _outline(self, shape: Shape) -> dict[str, set[str]]:
        """The values that are possible for the shape's type, for the value itself and for its required members."""
        outline = {"type": {shape["type"].replace("integer", "number")}}
        if isinstance(shape.get("enum"), list):
            outline["value"] = set(map(repr, shape["enum"]))
        for name in json_schemas.required(shape) if shape["type"] == "object" else ():
            inner = json_schemas.shapes(json_schemas.member_schema(shape, name), self.root)
            if all(isinstance(member.get("enum"), list) for member in inner):
                outline[f".{name}"] = {repr(value) for member in inner for value in member["enum"]}
        return outline


def needs_own_grammar(node: Any) -> bool:
    """Whether llguidance would take the schema and yet change its meaning: by rounding, or by ignoring `nullable`."""
    if isinstance(node, dict):
        return node.get("nullable") is True or any(map(needs_own_grammar, node.values()))
    if isinstance(node, list):
        return any(map(needs_own_grammar, node))
    return type(node) is int and abs(node) >= MAX_EXACT


def _unenforced(shape: Shape) -> Iterator[str]:
    """The keywords that constrain this shape, and that no grammar here enforces."""
    yield from shape.get(LOST, ())
    for keyword in _UNENFORCED.keys() & shape.keys():
        is_idle = (
            _UNENFORCED[keyword] not in ("", shape["type"])
            or (keyword != "contains" and shape[keyword] in (False, {}, []))
            or (keyword in ("then", "else") and ("if" not in shape or shape[keyword] is True))
            or (keyword == "uniqueItems" and _count(shape, "maxItems") in (0, 1))
            or (keyword == "contains" and shape.get("minContains") == 0 and "maxContains" not in shape)
        )
        if not is_idle:
            yield keyword


def _count(shape: Shape, keyword: str) -> int | None:
    value = shape.get(keyword)
    # No answer is long enough to break a larger bound.
    return int(value) if isinstance(value, int | float) and is_number(value) and 0 <= value < 2**31 - 1 else None


def _string_keywords(shape: Shape) -> Shape:
    keywords: Shape = {}
    if isinstance(shape.get("format"), str) and shape["format"] in regexes.FORMATS:
        keywords["format"] = shape["format"]
    if isinstance(shape.get("pattern"), str) and shape["pattern"]:
        keywords["pattern"] = regexes.from_javascript(shape["pattern"])
    if shortest := _count(shape, "minLength"):
        keywords["minLength"] = shortest
    if (longest := _count(shape, "maxLength")) is not None:
        keywords["maxLength"] = longest
    return keywords


def _is_plain_range(keywords: Shape) -> bool:
    """Whether these are at most a pair of small, whole bounds in order, which llguidance need not be asked about."""
    for low, high in (("minimum", "maximum"), ("minLength", "maxLength")):
        if keywords.keys() <= {low, high} and all(type(n) is int and abs(n) < 2**31 for n in keywords.values()):
            return bool(keywords.get(low, -math.inf) <= keywords.get(high, math.inf))
    return False


def _integer_range(bounds: Shape) -> tuple[int | None, int | None]:
    lows = [math.ceil(bounds["minimum"])] if "minimum" in bounds else []
    lows += [math.floor(bounds["exclusiveMinimum"]) + 1] if "exclusiveMinimum" in bounds else []
    highs = [math.floor(bounds["maximum"])] if "maximum" in bounds else []
    highs += [math.ceil(bounds["exclusiveMaximum"]) - 1] if "exclusiveMaximum" in bounds else []
    return max(lows, default=None), min(highs, default=None)


def _all(bodies: list[str]) -> str:
    """A lexeme's body for text that fits all of these."""
    kept = [body for body in bodies if body != ANY]
    return f"({' & '.join([ANY, *kept])})" if kept else ANY


def _json(schema: Shape) -> str:
    return f"%json {json.dumps(schema)}"
