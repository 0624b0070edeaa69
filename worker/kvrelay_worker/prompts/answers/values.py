"""The grammar of the values that a schema allows, in JSON or in a notation like it. Members may come in any order."""

import json
import re
from collections.abc import Callable
from typing import Any

import xxhash

from kvrelay.v1.worker_pb2 import Notation
from kvrelay_common.answer_forms import PYTHON_LITERALS
from kvrelay_common.json_schemas import Shape
from kvrelay_worker.prompts import limits
from kvrelay_worker.prompts.answers.lark import Lark, either, quoted, without
from kvrelay_worker.prompts.answers.schemas import Members, Schema

# Room for a line break and deep indentation, and no room to stall in.
SPACE = r"[ \t]|\r?\n[ \t]{0,40}"

_LITERALS = {"boolean": (True, False), "null": (None,)}
_IN_PYTHON = {literal: python for python, literal in PYTHON_LITERALS.items()}
# A key that cannot be taken for anything else. Any other stands between the notation's quotes.
_BARE_KEY = r"[^\s:,<{}\[\]][^\n:,<{}\[\]]{0,255}"
_HEX = "[0-9a-fA-F]"
# Some templates escape all that is not ASCII, which llguidance's own strings do not allow. A surrogate needs its pair.
_CODE = rf"[0-9a-ce-fA-CE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_IN_JSON_STRING = rf'/([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|u({_CODE})))*/'


class Values:
    """Writes the rules for one schema. An empty expression means that no value is allowed."""

    def __init__(self, lark: Lark, notation: Notation, schema: Schema) -> None:
        self.lark, self.schema, self._notation = lark, schema, notation
        # References mean something else in another schema, and each schema lists what is loose in it.
        self._scope = xxhash.xxh3_128_hexdigest((schema.field + json.dumps(schema.root)).encode())
        self._depth = 0
        # White space is part of a sign's lexeme, since the lexer would not give it back.
        self._space = space = f"/{SPACE}/?" if notation.indented else ""
        self._comma = lark.lexeme(f'"," {space}' if space else quoted(notation.item_separator))
        self._colon = lark.lexeme(f'":" {space}' if space else quoted(notation.key_separator))

    def arguments(self) -> str:
        """A call's arguments. A tool has no use for parameters that it does not name, and models invent them."""
        shapes = (shape for shape in self.schema.shapes(self.schema.root, "") if shape["type"] == "object")
        return either([self._constants(s) if "enum" in s else self._object(s, "", closed=True) for s in shapes])

    def value(self, schema: Any, path: str) -> str:
        return self.nested(json.dumps(schema), schema, path, lambda shapes: self.one_of(shapes, path))

    def nested(self, key: str, schema: Any, path: str, write: Callable[[list[Shape]], str]) -> str:
        """A rule for what `write` makes of a schema's shapes. Asking for the same key again gives the same rule."""
        if self._depth >= limits.MAX_JSON_DEPTH and schema is not True:
            self.schema.loosen(path, "nesting")
            return self.nested(f"{key} loosened", True, path, write)
        self._depth += 1
        rule = self.lark.recursive(self._scope + key, lambda: write(self.schema.shapes(schema, path)))
        self._depth -= 1
        return rule

    def one_of(self, shapes: list[Shape], path: str) -> str:
        return either([self._shape(shape, path) for shape in shapes])

    def members(
        self, members: Members, named: Callable[[str, Any], str], other: Callable[[str, Any], str], separator: str
    ) -> tuple[str, bool]:
        """An expression for one or more of an object's members, and whether it may have none."""
        once = [named(name, schema) for name, schema in members.named]
        if not all(once[: members.n_required]) or members.most == 0:
            return "", not (members.n_required or members.fewest)
        others = either([other(keys, schema) for keys, schema in members.others])
        others = others and self.lark.rule(others)
        if members.named:
            some = self.lark.any_order([self.lark.rule(m) for m in once if m], members.n_required, others, separator)
        else:
            some = others and _repeated(others, separator, members.fewest, members.most)
        return some, not (members.n_required or members.fewest)

    def items(self, shape: Shape, item: Callable[[Any], str], separator: str) -> tuple[str, bool]:
        """An expression for one or more of an array's items, and whether it may have none."""
        items = self.schema.items(shape)
        n_first = len(items.first)
        most = None if items.most is None else items.most - n_first
        rest = item(items.rest) if most != 0 else ""
        some = rest and _repeated(rest, separator, items.fewest - n_first, most)
        for index in reversed(range(n_first)):
            may_end = index + 1 >= items.fewest
            more = f"({separator} {some}){'?' if may_end else ''}" if some else ""
            head = item(items.first[index])
            some = self.lark.rule(f"{head} {more}") if head and (some or may_end) else ""
        return some, not items.fewest

    def _shape(self, shape: Shape, path: str) -> str:
        if self._notation.kind == Notation.KIND_MARKED:
            shape = self.schema.ended_by(self._notation.quote, shape, path)
        if "enum" in shape or shape["type"] in _LITERALS:
            return self._constants(shape)
        if shape["type"] == "string":
            return self._string(shape, path)
        if shape["type"] == "object":
            return self._object(shape, path)
        if shape["type"] == "array":
            items = self.items(shape, lambda schema: self.value(schema, f"{path}[]"), self._comma)
            return self._bracketed("[", *items, "]")
        number = self.schema.number(shape, path)
        return self.lark.rule(number) if number.startswith("%json") else self.lark.lexeme(number)

    def _bracketed(self, opening: str, some: str, may_be_empty: bool, closing: str) -> str:
        if not some and not may_be_empty:
            return ""
        inside = f"({some}){'?' if may_be_empty else ''}" if some else ""
        first, last = self.lark.lexeme(f'"{opening}" {self._space}'), self.lark.lexeme(f'{self._space} "{closing}"')
        return self.lark.rule(f"{first} {inside} {last}")

    def _object(self, shape: Shape, path: str, *, closed: bool = False) -> str:
        def named(name: str, schema: Any) -> str:
            value = self.value(schema, f"{path}.{name}")
            return value and f"{self._key(name)} {value}"

        def other(keys: str, schema: Any) -> str:
            value = self.value(schema, f"{path}.*")
            return value and f"{self._other_key(keys)} {value}"

        members = self.members(self.schema.members(shape, path, closed=closed), named, other, self._comma)
        return self._bracketed("{", *members, "}")

    def _key(self, name: str) -> str:
        if self._notation.kind == Notation.KIND_MARKED and re.fullmatch(_BARE_KEY, name):
            return quoted(name + self._notation.key_separator)
        return f"{self._texts([name])} {self._colon}"

    def _other_key(self, keys: str) -> str:
        if self._notation.kind == Notation.KIND_MARKED:
            return self.lark.lexeme(f"(/{_BARE_KEY}/ & {keys}) {quoted(self._notation.key_separator)}")
        options = [rf'"\"" ({_IN_JSON_STRING} & {keys}) "\""']
        if self._notation.kind == Notation.KIND_PYTHON:
            options.append(_unescaped("'", keys))
        return f"{self.lark.lexeme(either(options))} {self._colon}"

    def _string(self, shape: Shape, path: str) -> str:
        if self._notation.kind == Notation.KIND_MARKED:
            return self._marked(self.schema.text(shape, path))
        is_python = self._notation.kind == Notation.KIND_PYTHON
        if self.schema.is_free_text(shape):
            in_python = either([rf"/{quote}([^{quote}\\]|\\(?s:.))*{quote}/" for quote in "'\""])
            return self.lark.lexeme(in_python if is_python else rf'"\"" {_IN_JSON_STRING} "\""')
        as_json = self.lark.rule(self.schema.json_string(shape, path))
        return either([as_json, self.lark.lexeme(_unescaped("'", self.schema.text(shape, path))) if is_python else ""])

    def _marked(self, text: str) -> str:
        quote = self._notation.quote
        body = f"({text} & {without(quote)})" if self.lark.starts_with_token(quote) else text
        return f"{self.lark.spelled(quote)} {self.lark.following(body, quote)}"

    def _texts(self, texts: list[str]) -> str:
        """Any of these strings."""
        if self._notation.kind == Notation.KIND_MARKED:
            return self._marked(either([quoted(text) for text in texts]))
        spellings = [json.dumps(text, ensure_ascii=escapes) for text in texts for escapes in (False, True)]
        if self._notation.kind == Notation.KIND_PYTHON:
            spellings += map(repr, texts)
        return self.lark.lexeme(either([quoted(spelling) for spelling in spellings]))

    def _constants(self, shape: Shape) -> str:
        values: Any = shape["enum"] if "enum" in shape else _LITERALS[shape["type"]]
        if shape["type"] == "string":
            return self._texts(values)
        if shape["type"] in ("array", "object"):
            return either([self.value(exact_schema(value), "") for value in values])
        spellings = [json.dumps(value) for value in values]
        if self._notation.kind != Notation.KIND_UNSPECIFIED:
            spellings += [_IN_PYTHON[spelling] for spelling in spellings if spelling in _IN_PYTHON]
        return self.lark.lexeme(either([quoted(spelling) for spelling in spellings]))


def exact_schema(value: Any) -> Shape:
    """A schema that allows only this array or object, and has `const` only for what is inside it."""
    if isinstance(value, list):
        first = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": first, "items": False, "minItems": len(value)}
    members = {key: {"const": member} for key, member in value.items()}
    return {"type": "object", "properties": members, "required": list(value), "additionalProperties": False}


def _repeated(item: str, separator: str, fewest: int, most: int | None) -> str:
    """At least one item."""
    if most is not None and most < max(fewest, 1):
        return ""
    if most == 1:
        return item
    return f"{item} ({separator} {item}){{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"


def _unescaped(quote: str, text: str) -> str:
    return rf'"{quote}" (/[^{quote}\\]*/ & {text}) "{quote}"'
