"""Renders small chats whose every string is a sentinel, and cuts the assistant's turn at those sentinels."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from kvrelay_common.answer_forms import MARKER, pieces
from kvrelay_worker.prompts.template import Template, TemplateError

ASKED, THOUGHT, SAID, RESULT = "ProbeAsked", "ProbeThought", "ProbeSaid", "ProbeResult"
NAMES = ("probe_one", "probe_two")
# Mistral's templates insist on nine letters and digits.
IDS = ("probeIdAa", "probeIdBb")
# In alphabetical order, since some templates sort keys.
KEYS = ("key_a", "key_b", "key_c")
VALUE = "ProbeValue"

_ON: Mapping[str, Any] = {"enable_thinking": True, "thinking": True}
_OFF: Mapping[str, Any] = {"enable_thinking": False, "thinking": False}
# Stands for the end of a turn that a template always follows with the next turn's header.
_TURN_END = "<end-of-turn>"
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "Any"} for key in KEYS},
    "required": [],
}
_TOOLS = [{"type": "function", "function": {"name": n, "description": "Any", "parameters": _PARAMETERS}} for n in NAMES]


class Probes:
    """Shows what a template has the assistant write: the text of a turn, from just after the turn's header."""

    def __init__(self, template: Template, variables: Mapping[str, Any]) -> None:
        self._template, self._variables = template, variables
        self.prompt = self._render([], opens_turn=True)
        # What stands between a user's words and the assistant's, whatever the assistant goes on to do.
        self.header = self._find_header(self.prompt)
        # Some templates end every chat with a prompt of their own, asked or not.
        unasked = self._render([], opens_turn=False)
        self._forced_prompt = unasked if unasked == self.prompt or not self.header.startswith(unasked) else ""

    def turn(self, *calls: dict[str, Any], said: str = "", thought: str = "", reasons: bool = True) -> str:
        """A turn with these arguments for its calls, and the results that follow them. Empty if the template fails."""
        messages = _exchange(calls, said, thought)
        text = self._render(messages, opens_turn=bool(calls), reasons=reasons).partition(RESULT)[0]
        return text[len(self.header) :] if text.startswith(self.header) else ""

    def last_turn(self, *calls: dict[str, Any], said: str = "") -> str:
        """A turn that nothing follows, up to and with the marker that ends it."""
        text = self._render(_exchange(calls, said, "")[:1], opens_turn=False)
        if next_header := common_end(text, self._forced_prompt):
            return text.removesuffix(next_header) + _TURN_END
        return text

    def after_text(self) -> str:
        """What stands between the assistant's words and the user's next ones."""
        messages = [*_exchange((), SAID, ""), {"role": "user", "content": RESULT}]
        return between(self._render(messages, opens_turn=True), SAID, RESULT) or ""

    def _find_header(self, prompt: str) -> str:
        choices: list[list[dict[str, Any]]] = [[], [{}]]
        exchanges = (_exchange(calls, "" if calls else SAID, thought) for calls in choices for thought in ("", THOUGHT))
        turns = [self._render(messages, opens_turn=len(messages) > 1) for messages in exchanges]
        shown = [text.partition(SAID)[0] for text in turns if SAID in text or NAMES[0] in text.partition(RESULT)[0]]
        header = common_start(*shown) if shown else prompt
        shared = common_start(header, prompt)
        # Command R+ puts a turn of instructions before the header in a prompt.
        if shared != header and prompt.endswith(header[len(shared) :]):
            return header
        # A header must not take in a marker that only a reasoning answer starts with.
        return common_start(shared, self._render([], opens_turn=True, reasons=False)) or shared

    def _render(self, messages: list[Any], *, opens_turn: bool, reasons: bool = True) -> str:
        """The text after the user's words."""
        chat = {**self._variables, "messages": [{"role": "user", "content": ASKED}, *messages], "tools": _TOOLS}
        try:
            text = self._template.render({**chat, **(_ON if reasons else _OFF), "add_generation_prompt": opens_turn})
        except TemplateError:
            return ""
        return text.rpartition(ASKED)[2] if ASKED in text else ""


def _exchange(calls: Iterable[dict[str, Any]], said: str, thought: str) -> list[dict[str, Any]]:
    answer: dict[str, Any] = {"role": "assistant", "content": said}
    if thought:
        answer["reasoning_content"] = thought
    results = []
    for name, call_id, arguments in zip(NAMES, IDS, calls, strict=False):
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        answer.setdefault("tool_calls", []).append(call)
        results.append({"role": "tool", "content": RESULT, "name": name, "tool_call_id": call_id})
    return [answer, *results]


def between(text: str, first: str, second: str) -> str | None:
    """What stands between the first `first` and the next `second`. An empty `first` is the text's start."""
    start = text.find(first)
    end = text.find(second, start + len(first))
    return text[start + len(first) : end] if start >= 0 and end >= 0 else None


def common_start(*texts: str) -> str:
    """The whole pieces that all the texts start with."""
    return "".join(_shared(map(pieces, texts)))


def common_end(*texts: str) -> str:
    """The whole pieces that all the texts end with."""
    return "".join(reversed(_shared(pieces(text)[::-1] for text in texts)))


def _shared(lists: Iterable[list[str]]) -> list[str]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))
    return [column[0] for column in columns]


def squeezed(text: str) -> str:
    return "".join(text.split())


def through_first_marker(text: str) -> str:
    """Empty if there is no marker."""
    marker = MARKER.search(text)
    return text[: marker.end()] if marker else ""


def last_marker(text: str) -> str:
    """The marker that the text ends with, white space aside. Empty if it ends otherwise."""
    last = "".join(pieces(text.rstrip())[-1:])
    return last if MARKER.fullmatch(last) else ""
