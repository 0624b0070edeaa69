"""Chooses how far a chat has to be rearranged for its template to take it, and to print all that was said.

No list of traits covers every template and every order of messages. So each arrangement is tried first on an outline of
the chat, in which a numbered tag stands for each text: the tags that do not come out are what the template would drop.
"""

import re
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from kvrelay_worker.prompts import described_tools, turns
from kvrelay_worker.prompts.conversation import Message, Tool
from kvrelay_worker.prompts.dialect import PROBE_TOOL, Dialect
from kvrelay_worker.prompts.memo import Memo
from kvrelay_worker.prompts.template import Template, TemplateError

_TAG = re.compile(r"text(\d+(?:x\d+)?)text")
# Marks the last message that the user wrote, while messages are joined and added around it.
_LAST_USER = "last user"
_REMEMBERED_CHARS = 1024 * 1024
_OUTLINE_TOOL = Tool("probe", "Any", {}, "tools[0].parameters")


class Degree(IntEnum):
    """How much of a chat's own shape is given up."""

    # Only what the template is known not to take is changed.
    LEAST = 0
    # The user speaks first, every call has its result, and no reply is empty.
    TIDY = 1
    # User and assistant take turns as well, which is the shape that every template is written for.
    ALTERNATING = 2
    # Calls and results are ordinary text as well.
    PLAIN = 3


class _Plan(NamedTuple):
    degree: Degree
    # The messages whose text has to be taken away from their calls to be printed.
    apart: frozenset[int] = frozenset()


class Arranged(NamedTuple):
    messages: list[Message]
    # The index of the last message that the user wrote.
    last_user: int | None


class Arranger:
    """Arranges chats for one template. Unless it `writes_calls`, calls and results always become ordinary text."""

    def __init__(self, template: Template, dialect: Dialect, *, writes_calls: bool) -> None:
        self._template, self._dialect, self._writes_calls = template, dialect, writes_calls
        self.lists_tools = writes_calls and dialect.lists_tools
        self._memo: Memo[_Plan] = Memo(_REMEMBERED_CHARS)

    def arrangements(self, messages: list[Message], tools: list[Tool], *, may_call: bool) -> Iterator[Arranged]:
        """The best arrangement, and then bolder ones, for a template that refuses it because of what a text says."""
        outline = [_outlined(message, index) for index, message in enumerate(messages)]
        key = repr((outline, bool(tools), may_call))
        best = self._memo.get(key, len(key), lambda: self._best(outline, [_OUTLINE_TOOL] if tools else [], may_call))
        for degree in list(Degree)[best.degree :]:
            yield self._arrange(messages, tools, may_call, best._replace(degree=degree))

    def _best(self, outline: list[Message], tools: list[Tool], may_call: bool) -> _Plan:
        """The first plan that loses nothing, or else the one that loses least."""
        tags = set(_TAG.findall(repr(outline)))
        remarks = {str(index) for index, message in enumerate(outline) if "tool_calls" in message}
        losses: dict[_Plan, int] = {}
        for degree in Degree:
            plan = _Plan(degree)
            # Taking one remark apart can make the template drop an earlier one, so the third try takes them all.
            for attempt in range(3):
                if (printed := self._printed(self._arrange(outline, tools, may_call, plan), bool(tools))) is None:
                    break
                if not (lost := tags - printed):
                    return plan
                losses[plan] = len(lost)
                if not lost & remarks:
                    break
                plan = plan._replace(apart=frozenset(map(int, remarks if attempt else lost & remarks)))
        return min(losses, key=losses.__getitem__, default=_Plan(Degree.LEAST))

    def _printed(self, outline: Arranged, has_tools: bool) -> set[str] | None:
        """The tags that the template prints; None if it refuses the chat."""
        tools = [PROBE_TOOL] if has_tools and self.lists_tools else self._dialect.no_tools
        try:
            return set(_TAG.findall(self._template.render({"messages": outline.messages, "tools": tools})))
        except TemplateError:
            return None

    def _arrange(self, messages: list[Message], tools: list[Tool], may_call: bool, plan: _Plan) -> Arranged:
        dialect = self._dialect
        as_text = plan.degree is Degree.PLAIN or not self._writes_calls
        messages = _with_last_user_marked(messages if as_text else self._with_remarks_placed(messages, plan.apart))
        if not self.lists_tools and (tools or may_call):
            messages = described_tools.with_tools_described(messages, tools, how_to_call=not self._writes_calls)
        messages = turns.with_instructions_placed(messages, dialect)
        if plan.degree >= Degree.TIDY:
            messages = turns.tidied(messages)
        if as_text:
            messages = described_tools.with_calls_as_text(messages)
        if dialect.one_call:
            messages = turns.with_single_calls(messages)
        if dialect.short_ids:
            messages = list(map(turns.with_short_ids, messages))
        if dialect.alternates or plan.degree >= Degree.ALTERNATING:
            messages = turns.alternating(messages, joins_remarks=dialect.shows_remark and not plan.apart)
        last_user = next((index for index, message in enumerate(messages) if _LAST_USER in message), None)
        if last_user is not None:
            del messages[last_user][_LAST_USER]
        return Arranged(messages, last_user)

    def _with_remarks_placed(self, messages: list[Message], apart: frozenset[int]) -> list[Message]:
        """Moves what the assistant said with a call to where the template prints it, before the call's result."""
        placed: list[Message] = []
        for index, message in enumerate(messages):
            if "tool_calls" not in message or (self._dialect.shows_remark and index not in apart):
                placed.append(message)
            elif not message["content"].strip():
                placed.append(message | {"content": ""})
            elif self._dialect.shows_thought and index not in apart:
                placed.append(turns.with_remark_as_thought(message))
            else:
                placed += turns.with_remark_apart(message)
        return placed


def _with_last_user_marked(messages: list[Message]) -> list[Message]:
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)
    return [message | {_LAST_USER: True} if index == last else message for index, message in enumerate(messages)]


def _outlined(message: Message, index: int) -> Message:
    """The message with a tag for its text and for each call's arguments. Templates drop reasoning on purpose."""

    def call_outlined(call: dict[str, Any], number: int) -> dict[str, Any]:
        return call | {
            "function": {"name": call["function"]["name"], "arguments": {"key": f"text{index}x{number}text"}}
        }

    outline = message | {"content": f"text{index}text" if message["content"].strip() else message["content"][:1]}
    if "reasoning_content" in message:
        outline["reasoning_content"] = "Reasoning"
    if "tool_calls" in message:
        outline["tool_calls"] = [call_outlined(call, number) for number, call in enumerate(message["tool_calls"])]
    return outline
