"""Learns how a template writes a call's arguments: as one object, or one by one between markers."""

import json
import re
from dataclasses import dataclass
from typing import Any

from kvrelay.v1.worker_pb2 import KeyedArguments, Notation
from kvrelay_common.answer_forms import JSON_TYPES, KEY_BLANK, MARKER, pieces
from kvrelay_worker.prompts.answers.probes import (
    KEYS,
    NAMES,
    VALUE,
    Probes,
    between,
    common_end,
    common_start,
)

_A, _B, _C = KEYS
_NUMBER = 31337
# A value of each type, and a regex for the ways in which templates print it.
_SAMPLES: dict[str, tuple[Any, str]] = {
    "number": (_NUMBER, str(_NUMBER)),
    "boolean": (True, "true|True"),
    "null": (None, "null|None"),
    "array": ([_NUMBER], rf"\[{_NUMBER}\]"),
    "object": ({_C: _NUMBER}, rf"""\{{["']{_C}["']: ?{_NUMBER}\}}"""),
}
# Some templates mark a string in another way if it holds markup.
_MARKUP = f"{VALUE}<\n&{VALUE}"
_OBJECT = re.compile(
    rf"""\{{(?P<indent>\s*)(?P<key_quote>["']?){_A}(?P=key_quote)(?P<colon>: ?)"""
    rf"""(?P<quote>["']|{MARKER.pattern}){VALUE}(?P=quote)(?P<comma>,\s*)(?P=key_quote){_B}.*?{VALUE}(?P=quote)\s*\}}"""
)
# What the probes' other learners give each call.
ARGUMENTS = {_A: VALUE, _B: VALUE}


@dataclass(frozen=True)
class ArgumentForm:
    notation: Notation
    keyed: KeyedArguments | None
    # What stands between a tool's name and its arguments.
    head: str
    # ARGUMENTS, as the template writes them.
    sample: str


def learn_arguments(probes: Probes) -> ArgumentForm | None:
    """None if the template shows no arguments, or shows them in a way that could not be read back."""
    text = probes.turn(ARGUMENTS).partition(NAMES[0])[2]
    if not (match := _OBJECT.search(text)):
        return _learn_keyed(probes)
    notation = Notation(
        item_separator=", " if match["indent"] else match["comma"],
        key_separator=match["colon"],
        indented=bool(match["indent"]),
    )
    if match["quote"] == "'":
        notation.kind = Notation.KIND_PYTHON
    elif match["quote"] != '"':
        notation.kind, notation.quote = Notation.KIND_MARKED, match["quote"]
    return ArgumentForm(notation, None, text[: match.start()], match[0])


def _learn_keyed(probes: Probes) -> ArgumentForm | None:
    text = probes.turn(ARGUMENTS).partition(NAMES[0])[2]
    match = re.search(rf"(.*?){_A}(.*?){VALUE}(.*?){_B}(?:.*?){VALUE}(.*)", text, re.DOTALL)
    if not match:
        return None
    to_key, before, to_next_key, to_end = (_blanked(part) for part in match.groups())
    after = common_start(to_next_key, to_end).rstrip()
    if KEY_BLANK in after:
        after = after[: after.find(">", after.index(KEY_BLANK)) + 1]
    if not before or not after:
        return None
    next_key, closing = to_next_key.removeprefix(after), to_end.removeprefix(after)
    end = _unlike(closing, next_key)
    without_arguments = probes.turn({}).partition(NAMES[0])[2]
    head = common_start(to_key.removesuffix(common_end(to_key, next_key.strip())), without_arguments)
    empty = between(without_arguments.removeprefix(head), "", end.strip())
    if not end.strip() or empty is None:
        return None
    keyed = KeyedArguments(first_key=to_key.removeprefix(head), next_key=next_key, end=end, empty=empty + end.strip())
    notation = _learn_notation(probes, keyed, before)
    _learn_marks(probes, keyed, notation, before, after)
    sample = text[len(head) : len(text) - len(match[4]) + len(after.replace(KEY_BLANK, _B)) + len(end)]
    return ArgumentForm(notation, keyed, head, sample)


def _blanked(text: str) -> str:
    return re.sub("|".join(KEYS), KEY_BLANK, text)


def _unlike(closing: str, next_key: str) -> str:
    """As much of the closing as tells it from the start of another key."""
    shared = common_start(closing, next_key)
    rest = closing.removeprefix(shared)
    return shared + rest[: len(rest) - len(rest.lstrip())] + "".join(pieces(rest.lstrip())[:1])


def _learn_notation(probes: Probes, keyed: KeyedArguments, before: str) -> Notation:
    """The notation of arrays and objects."""
    text = probes.turn({_A: [_NUMBER, {_C: True}]})
    notation = Notation(item_separator=", ", key_separator=": ", kind=Notation.KIND_PYTHON)
    if item := re.search(rf"{re.escape(before + keyed.first_key)}(\w+){re.escape(before)}{_NUMBER}", text):
        notation.kind, notation.item_key = Notation.KIND_NESTED, item[1]
    elif json.dumps([_NUMBER, {_C: True}], separators=(",", ":")) in text:
        notation.item_separator, notation.key_separator = ",", ":"
    return notation


def _learn_marks(probes: Probes, keyed: KeyedArguments, notation: Notation, before: str, after: str) -> None:
    """Sets the marks of each type. `before` and `after` are those of a plain string."""

    def marks_of(value: Any, printed: str) -> tuple[str, str] | None:
        text = between(probes.turn({_A: value, _B: VALUE}).partition(NAMES[0])[2], _A, _B) or ""
        # The last match, since a mark may name the type: `type="null">null`.
        match = re.fullmatch(rf"(.*)(?:{printed})(.*){re.escape(keyed.next_key)}", text, re.DOTALL)
        return (_blanked(match[1]), _blanked(match[2])) if match else None

    plain = marks_of(*_SAMPLES["number"]) or (before, after)
    keyed.quotes_strings = any((plain[0] + quote, quote + plain[1]) == (before, after) for quote in "'\"")
    types: dict[tuple[str, str], list[str]] = {}
    if keyed.quotes_strings or notation.kind == Notation.KIND_NESTED:
        types[plain] = list(JSON_TYPES)
    else:
        types[before, after] = ["string"]
        types.setdefault(marks_of(_MARKUP, re.escape(_MARKUP)) or (before, after), ["string"])
        for name, (value, printed) in _SAMPLES.items():
            types.setdefault(marks_of(value, printed) or plain, []).append(name)
    for (start, stop), names in types.items():
        keyed.marks.add(types=names, before=start, after=stop)
