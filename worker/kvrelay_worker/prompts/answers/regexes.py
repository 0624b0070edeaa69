"""Regular expressions in llguidance's dialect: for a schema's patterns, formats and bounds, and for flat grammars."""

import json
import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from kvrelay_worker.prompts.limits import MAX_CONSTRAINT_BYTES

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_HEX = "[0-9a-fA-F]{1,4}"
_CLOCK = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"


def _groups(fewest: int, most: int) -> str:
    """That many groups of an IPv6 address."""
    return f"({_HEX}(:{_HEX}){{{max(fewest - 1, 0)},{most - 1}}}){'' if fewest else '?'}" if most else ""


# The formats that llguidance enforces in JSON. Any other only describes a string.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK})",
    "email": rf"{_WORD}(\.{_WORD})*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uuid": "-".join(f"[0-9a-fA-F]{{{n}}}" for n in (8, 4, 4, 4, 12)),
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?#\[\]@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}

_TOKEN = re.compile(r"\[(?:\\.|[^\]\\])*\]|\\.|\(\?:|.", re.DOTALL)
_IN_CLASS = re.compile(r"\\0(?!\d)|\\b|\\.|[\[&~]", re.DOTALL)
_RUST = {"\\0": r"\x00", "[^]": "(?s:.)", "[": r"\[", "&": r"\&", "~": r"\~"}

_LARK_TOKEN = re.compile(r'//.*|#.*|"(?:\\.|[^"\\])*"i?|/(?:\\.|[^/\\])+/[is]*|\{[\d, ]+\}|\.\.|[a-zA-Z_][\w-]*|\S')
_LARK_RULE = re.compile(r"^[?!]?([a-zA-Z_][\w-]*)[ \t]*:(.*(?:\n\s*\|.*)*)", re.MULTILINE)
_LARK_OPERATORS = {"(": "(?:", "[": "(?:", "]": ")?", **{sign: sign for sign in ")|*+?"}}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_LARK_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": r"\d",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "NUMBER": _NUMBER,
    "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": r"[a-zA-Z_]\w*",
    "HEXDIGIT": "[0-9a-fA-F]",
}


def lexeme(regex: str) -> str:
    """A lexeme's body for text that the regex matches whole. As in JavaScript, \\d and \\w are ASCII."""
    return f"/(?:{regex_to_lark(regex, 'dw')})/"


def from_javascript(pattern: str) -> str:
    """The same pattern, where JavaScript spells something otherwise than Rust."""

    def in_class(match: re.Match[str]) -> str:
        return r"\x08" if match[0] == r"\b" else _RUST.get(match[0], match[0])

    def translated(token: str) -> str:
        if len(token) > 1 and token.startswith("[") and token not in _RUST:
            return "[" + _IN_CLASS.sub(in_class, token[1:])
        return _RUST.get(token, token) if len(token) > 1 else token

    return "".join(map(translated, _TOKEN.findall(pattern)))


def whole(pattern: str) -> str | None:
    """A regex that matches whole each text in which the pattern is found. None if an anchor lies too deep in it."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += token.startswith("(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    matched = []
    for tokens in branches:
        # `(^a$)` is anchored as `^(a)$` is.
        if tokens[:1] in (["("], ["(?:"]) and tokens[-1] == ")" and not {"(", "(?:", "|"} & set(tokens[1:]):
            tokens = tokens[1:-1]
        starts, ends = tokens[:1] == ["^"], tokens[-1:] == ["$"]
        inside = tokens[starts : len(tokens) - ends]
        if {"^", "$"} & set(inside):
            return None
        matched.append(f"{'' if starts else '(?s:.*)'}(?:{''.join(inside)}){'' if ends else '(?s:.*)'}")
    return "|".join(matched)


def integers(lowest: int | None, highest: int | None) -> str:
    """A lexeme's body for the integers in a range. Unlike llguidance's own, it is exact beyond 2**53."""
    options = []
    if highest is None or highest >= 0:
        options.append(_naturals(max(lowest or 0, 0), highest))
    if lowest is None or lowest < 0:
        options.append(f'("-" {_naturals(max(-(highest or 0), 1), None if lowest is None else -lowest)})')
    return f"({' | '.join(options)})"


def _naturals(lowest: int, highest: int | None) -> str:
    conditions = ["/0|[1-9][0-9]*/"]
    if highest is not None:
        conditions.append(_at_most(highest))
    if lowest:
        conditions.append(f"~{_at_most(lowest - 1)}")
    return f"({' & '.join(conditions)})"


def _at_most(number: int) -> str:
    digits = str(number)
    shorter = f"[0-9]{{0,{len(digits) - 1}}}"
    smaller = (f"{digits[:i]}[0-{int(d) - 1}][0-9]{{{len(digits) - i - 1}}}" for i, d in enumerate(digits) if d != "0")
    return f"/{'|'.join([digits, shorter, *smaller])}/"


def from_grammar(grammar: str) -> str | None:
    """A regex for a GBNF or Lark grammar. None if it recurs, or needs more than rules, literals and regexes."""
    try:
        source = any_to_lark(grammar)
    except Exception:  # The converter raises plain Exceptions.
        return None
    if re.search(r"^\s*%(?!import common\.\w+\s*$|llguidance \{\})", source, re.MULTILINE):
        return None
    bodies: dict[str, str] = dict(_LARK_RULE.findall(source))
    done = {name: regex for name, regex in _LARK_COMMON.items() if name not in bodies}

    def inlined(name: str) -> str:
        if name not in done:
            if name not in bodies:  # It is unknown, or is being inlined already.
                raise ValueError(name)
            parts, length = [], 0
            for token in _LARK_TOKEN.findall(bodies.pop(name)):
                parts.append(translated(token))
                if (length := length + len(parts[-1])) > MAX_CONSTRAINT_BYTES:
                    raise ValueError(name)
            done[name] = "".join(parts)
        return f"(?:{done[name]})"

    def translated(token: str) -> str:
        if token.startswith(("//", "#")):
            return ""
        if token.startswith('"'):
            text = json.loads(token.removesuffix("i"))
            return f"(?{'i' if token.endswith('i') else ''}:{''.join(map(_escaped, text))})"
        if token.startswith("/"):
            regex, _, flags = token[1:].rpartition("/")
            return f"(?{flags}:{regex})"
        return token.replace(" ", "") if token.startswith("{") else _LARK_OPERATORS.get(token) or inlined(token)

    try:
        return inlined("start")
    except (ValueError, RecursionError):
        return None


def _escaped(character: str) -> str:
    return character if character.isalnum() else f"\\x{{{ord(character):x}}}"
