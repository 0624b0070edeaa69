"""Writes grammars in llguidance's Lark syntax.

Its lexer is greedy and never goes back. So free text must exclude whatever should end it, and a marker that follows
free text must be in the same lexeme, unless it is a control token.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from kvrelay.errors import InvalidRequestError
from kvrelay_common.tool_forms import MAX_GAP
from kvrelay_worker.prompts.limits import MAX_GRAMMAR_BYTES
from kvrelay_worker.prompts.markers import Markers

ANY = "/(?s:.*)/"
GAP = rf"/[ \t\r\n]{{0,{MAX_GAP}}}/"
# Forcing reads ahead for as long as there is no choice, and a short regex can make that gigabytes.
_OPTIONS = '%llguidance {"no_forcing": true}'


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def without(text: str) -> str:
    return f"({ANY} & ~({ANY} {quoted(text)} {ANY}))"


def bare_string(shape: dict[str, Any], end: str) -> str:
    """A lexeme's body for a string of this schema, written with no escapes before the marker `end`."""
    if "enum" in shape:
        return f"({' | '.join(map(quoted, shape['enum']))})"
    conditions = [without(end)]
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


class Lark:
    """Methods take and return expressions, and keep the definitions that those need."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._names: dict[tuple[str, str], str] = {}
        self._recursive: dict[str, tuple[str, str]] = {}
        self._size_bytes = 0
        self._subgrammars: list[dict[str, Any]] = []

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def lexeme(self, body: str) -> str:
        return self._define("LEXEME", body)

    def recursive(self, key: str, body: Callable[[], str]) -> str:
        """One rule for each key. `body` may ask for that same rule."""
        if key not in self._recursive:
            name = f"loop_{len(self._recursive)}"
            self._recursive[key] = name, ""
            self._recursive[key] = name, self.rule(body())
        return self._recursive[key][0]

    def _define(self, kind: str, body: str) -> str:
        # One schema can be repeated for each of its parameters, so the total is checked as it grows.
        self._size_bytes += len(body)
        if self._size_bytes > MAX_GRAMMAR_BYTES:
            raise InvalidRequestError(f"the tools make a grammar of over {MAX_GRAMMAR_BYTES} bytes", field="tools")
        return self._names.setdefault((kind, body), f"{kind}_{len(self._names)}")

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(schema)}")

    def subgrammar(self, source: str) -> str:
        name = f"sub_{len(self._subgrammars)}"
        self._subgrammars.append({"name": name, "lark_grammar": source})
        return f"@{name}"

    def is_control(self, marker: str) -> bool:
        return marker in self._markers.ids

    def marker(self, marker: str, *, after: str = "") -> str:
        """A marker, be it control tokens or text. `after` is a lexeme's body that comes first."""
        head, *rest = self._markers.split(marker)
        lead = f"{after} {quoted(head) if head else ''}".strip()
        items = [self.lexeme(lead)] if lead else []
        items += [quoted(part) if i % 2 else f"<[{self._markers.ids[part]}]>" for i, part in enumerate(rest) if part]
        return " ".join(items)

    def finish(self, start: str) -> str:
        lines = [_OPTIONS, f"start: {start}", *(f"{name}: {body}" for (_, body), name in self._names.items())]
        lines += (f"{name}: {body}" for name, body in self._recursive.values())
        main = {"name": "main", "lark_grammar": "\n".join(lines)}
        return json.dumps({"grammars": [main, *self._subgrammars]}, ensure_ascii=False)
