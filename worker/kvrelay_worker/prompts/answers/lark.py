"""Writes grammars in llguidance's Lark syntax.

Its lexer is greedy and never goes back. So free text must exclude whatever should end it, and a marker that follows
free text must be in the same lexeme, unless it is a control token. Literals are cut into small lexemes, so that two
which start alike are cut alike.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvrelay_common.answer_forms import BLANK, ID_BLANK, INDEX_BLANK, KEY_BLANK, MAX_GAP, MODEL_ID, NAME_BLANK, trigger
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.prompts.limits import MAX_GRAMMAR_BYTES
from kvrelay_worker.prompts.markers import Markers

ANY = "/(?s:.*)/"
GAP = rf"/[ \t\r\n]{{0,{MAX_GAP}}}/"
# A rule's parameter has this many bits.
MAX_TRACKED = 64

# Forcing reads ahead for as long as there is no choice, and a short regex can make that gigabytes.
_OPTIONS = '%llguidance {"no_forcing": true}'
# As JSON is cut, so that the lexer can follow a bare call and a JSON answer together.
_LEXEME = re.compile(r'"\w+"|[,:] |\w+|.', re.DOTALL)
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_BLANKS = {
    NAME_BLANK: r"/[\w.:\/-]{1,128}/",
    ID_BLANK: f"/{MODEL_ID}/",
    INDEX_BLANK: "/[0-9]{1,6}/",
    KEY_BLANK: r"/[^<>\n]{1,256}/",
}


class GrammarTooLargeError(Exception):
    """The grammar has outgrown MAX_GRAMMAR_BYTES."""


def quoted(text: str) -> str:
    return _ENCODER.encode(text).replace("\x7f", "\\u007f")


def without(text: str) -> str:
    """A lexeme's body for any text that does not contain this one."""
    return f"({ANY} & ~({ANY} {quoted(text)} {ANY}))"


def either(options: Sequence[str]) -> str:
    """An expression for one of the options that are not empty. Empty if there is none."""
    kept = list(dict.fromkeys(filter(None, options)))
    return f"({' | '.join(kept)})" if len(kept) > 1 else "".join(kept)


class Lark:
    """Collects a grammar's definitions. Methods take and return expressions, and define what those need."""

    def __init__(self, markers: Markers, vocabulary: Vocabulary) -> None:
        self._markers, self._vocabulary = markers, vocabulary
        self._names: dict[tuple[str, str], str] = {}
        self._recursive: dict[str, str] = {}
        self._lines: list[str] = []
        self._size_bytes = 0
        self._subgrammars: list[dict[str, Any]] = []

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def lexeme(self, body: str) -> str:
        return self._define("LEXEME", body)

    def recursive(self, key: str, body: Callable[[], str]) -> str:
        """One rule for each key. `body` may ask for that same rule, and is empty if the rule matches nothing."""
        if key not in self._recursive:
            self._recursive[key] = name = f"loop_{len(self._recursive)}"
            if not (made := body()):
                self._recursive[key] = ""
            # The body may have used the name before it turned out to match nothing.
            self._add(f"{name}: {made or '/[a&&b]/'}")
        return self._recursive[key]

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(schema)}")

    def subgrammar(self, source: str) -> str:
        name = f"sub_{len(self._subgrammars)}"
        self._subgrammars.append({"name": name, "lark_grammar": source})
        return f"@{name}"

    def spelled(self, spelling: str, filled: Mapping[str, str] | None = None) -> str:
        """A spelling, be its markers control tokens or text. `filled` has the text for some of its blanks.

        It stops before an end token, after which the model can write nothing.
        """
        items = []
        for index, part in enumerate(self._split(spelling)):
            if index % 2:
                items.append(f"<[{self._markers.ids[part]}]>")
                continue
            for stretch in BLANK.split(part):
                if stretch in _BLANKS and stretch not in (filled or {}):
                    items.append(_BLANKS[stretch])
                else:
                    items += map(quoted, _LEXEME.findall((filled or {}).get(stretch, stretch)))
        return " ".join(items) or '""'

    def following(self, body: str, spelling: str, filled: Mapping[str, str] | None = None, *, lead: str = "") -> str:
        """Text that fits a lexeme's body, and then a spelling, whose start `lead` ends that text at once."""
        lead = lead or spelling[: len(spelling) - len(spelling.lstrip())] + trigger(spelling)
        head = self._split(lead)[0]
        first = (
            self._define("lazy", f"{body} {quoted(head)}") if head == lead else self.lexeme(f"{body} {quoted(head)}")
        )
        return f"{first} {self.spelled(spelling[len(head) :], filled)}"

    def starts_with_token(self, spelling: str) -> bool:
        """Whether a control token comes in the spelling's trigger, so that no text can run on through it."""
        return len(self._markers.split(trigger(spelling))) > 1

    def has_end_token(self, spelling: str) -> bool:
        return "".join(self._split(spelling)) != spelling

    def any_order(self, members: Sequence[str], n_required: int, others: str, separator: str) -> str:
        """One or more members, with separators: each of `members` at most once, and its first `n_required` once.

        `others` is an expression for members that may come any number of times, or empty.
        """
        lead, tail = (f"({others} {separator})*", f"({separator} {others})*") if others else ("", "")
        only_others = f"{others} {tail}" if others and not n_required else ""
        if len(members) > MAX_TRACKED:  # The rest are required, and follow in their order.
            first = self.any_order(members[:MAX_TRACKED], MAX_TRACKED, others, separator)
            return " ".join([first, *(f"{separator} {member} {tail}" for member in members[MAX_TRACKED:])])
        if len(members) <= 1:
            return either([f"{lead} {members[0]} {tail}" if members else "", only_others])
        key = ("set", "\n".join((*members, tail, separator, str(n_required))))
        if key not in self._names:
            # Bit i of the parameter is set once member i is written.
            name = self._names[key] = f"set_{len(self._names)}"
            options = (f"{m} {tail} {name}_next::set_bit({i}) %if bit_clear({i})" for i, m in enumerate(members))
            may_end = f" %if is_ones([0:{n_required}])" if n_required else ""
            self._add(f"{name}::_: " + "\n | ".join(options))
            self._add(f'{name}_next::_: {separator} {name}::_ %if not(is_ones([0:{len(members)}]))\n | ""{may_end}')
        return either([f"{lead} {self._names[key]}::0x0", only_others])

    def finish(self, start: str) -> str:
        main = {"name": "main", "lark_grammar": "\n".join([_OPTIONS, f"start: {start}", *self._lines])}
        return json.dumps({"grammars": [main, *self._subgrammars]}, ensure_ascii=False)

    def _split(self, spelling: str) -> list[str]:
        """Text at the even places and control tokens at the odd ones, up to the first end token."""
        parts = [""]
        for index, part in enumerate(self._markers.split(spelling)):
            if index % 2 and self._markers.ids[part] in self._vocabulary.ends:
                break
            if index % 2 and self._markers.ids[part] in self._vocabulary.control:
                parts += [part, ""]
            else:
                parts[-1] += part
        return parts

    def _define(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = f"{kind}_{len(self._names)}"
            self._add(f"{name}[lazy]: {body}" if kind == "lazy" else f"{name}: {body}")
        return self._names[kind, body]

    def _add(self, line: str) -> None:
        # One schema can be repeated for each of its parameters, so the total is checked as it grows.
        self._size_bytes += len(line)
        if self._size_bytes > MAX_GRAMMAR_BYTES:
            raise GrammarTooLargeError
        self._lines.append(line)
