"""Renders a chat so that only the template makes markers.

A marker in a client's string is broken by a guard, which is taken out again once the text is split at the markers that
are left. The guard is made of digits, so that no filter changes it, and is random, so that no client's text holds it.
"""

import bisect
import functools
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvrelay_worker.prompts.conversation import Message
from kvrelay_worker.prompts.markers import Markers
from kvrelay_worker.prompts.template import Template, TemplateError

_Edit = Callable[[str], str]

# Its first digit occurs only once, so no digits beside it can shift a match.
_GUARD = "9" + "".join(secrets.choice("012345678") for _ in range(15))


@dataclass(frozen=True)
class Rendering:
    """A rendered chat."""

    # Text at the even places, and the template's markers at the odd ones.
    parts: list[str]
    # How many parts come before the last user message's turn.
    last_turn_parts: int


def render(
    template: Template,
    markers: Markers,
    messages: list[Message],
    tools: list[Any] | None,
    kwargs: dict[str, Any],
    last_user: int | None,
) -> Rendering:
    """Renders the chat, and splits it. `last_user` is the index of the last message that the user wrote."""

    @functools.cache
    def break_whole(text: str) -> str:
        return markers.pattern.sub(_broken, text)

    try:
        variables = _edited_variables(messages, tools, kwargs, break_whole)
        text = template.render(variables)
        parts = markers.split(text)

        # A template can also assemble a marker from fragments, by joining, trimming, replacing or bracketing strings.
        # Breaking every fragment shows whether it did. That may also mislead a template which looks for tags in a
        # message, so the second text is used only if its markers differ.
        wary = _edited_variables(messages, tools, kwargs, _fragment_breaker(set(parts[1::2]), break_whole))
        if wary != variables:
            wary_text = template.render(wary)
            wary_parts = markers.split(wary_text)
            if wary_parts[1::2] != parts[1::2]:
                variables, text, parts = wary, wary_text, wary_parts
    except TemplateError as error:
        raise TemplateError(str(error).replace(_GUARD, "")) from None

    offset = 0 if last_user is None else _place_of(template, variables, last_user, text)
    return Rendering([part.replace(_GUARD, "") for part in parts], _turn_start(markers, parts, offset))


def _broken(marker: re.Match[str]) -> str:
    return marker[0][0] + _GUARD + marker[0][1:]


def _fragment_breaker(seen: set[str], break_whole: _Edit) -> _Edit:
    """An edit after which no part of a string can become part of a marker in `seen`."""
    if not seen:
        return break_whole
    # A digit must not be replaced, since guards are made of them.
    firsts, lasts = ({marker[end] for marker in seen}.difference(_GUARD) for end in (0, -1))
    insides = "\0".join(marker[1:-1] for marker in seen)

    # Schemas repeat their keys and types many times.
    @functools.cache
    def edit(text: str) -> str:
        core = text.strip()
        if core and core in insides:
            return text.replace(core, core + _GUARD)
        for first in firsts:
            text = text.replace(first, first + _GUARD)
        for last in lasts:
            text = text.replace(last, _GUARD + last)
        return break_whole(text)

    return edit


def _edited_variables(
    messages: list[Message], tools: list[Any] | None, kwargs: dict[str, Any], edit: _Edit
) -> dict[str, Any]:
    """Edits what the client wrote. Roles and the keys around it are ours, and templates compare them."""

    def wrapped(item: dict[str, Any]) -> dict[str, Any]:
        function = {key: _edited(value, edit) for key, value in item["function"].items()}
        return item | {"function": function} | ({"id": edit(item["id"])} if "id" in item else {})

    def field(key: str, value: Any) -> Any:
        if key == "tool_calls":
            return [wrapped(call) for call in value]
        return value if key == "role" else edit(value)

    return {name: _edited(value, edit) for name, value in kwargs.items()} | {
        "messages": [{key: field(key, value) for key, value in message.items()} for message in messages],
        "tools": tools and [wrapped(tool) for tool in tools],
    }


def _edited(value: Any, edit: _Edit) -> Any:
    if isinstance(value, str):
        return edit(value)
    if isinstance(value, list):
        return [_edited(item, edit) for item in value]
    if isinstance(value, dict):
        return {edit(key): _edited(item, edit) for key, item in value.items()}
    return value


def _place_of(template: Template, variables: dict[str, Any], index: int, text: str) -> int:
    """Where a message's content starts in the text."""
    messages = variables["messages"]
    start = messages[index]["content"].strip()[:256]
    if len(start) > 8 and text.count(start) == 1:
        return text.index(start)
    # It is where the text first depends on that message, or on those after it.
    try:
        other = template.render(variables | {"messages": [*messages[:index], messages[index] | {"content": _GUARD}]})
    except TemplateError:
        return 0
    return bisect.bisect(range(len(other)), False, key=lambda end: not text.startswith(other[: end + 1]))


def _turn_start(markers: Markers, parts: list[str], offset: int) -> int:
    """The index of the first marker of the header that precedes `offset`."""
    start = end = 0
    for index, part in enumerate(parts):
        end += len(part)
        if end > offset:
            break
        if index % 2:
            start = index
    while start > 2 and parts[start - 1].strip().lower() in ("", "user") and not markers.ends_turn(parts[start - 2]):
        start -= 2
    return start
