"""What a chat template can express, learnt once by rendering small chats with it."""

import re
from dataclasses import dataclass
from typing import Any

from kvrelay_worker.config.answers import EFFORTS
from kvrelay_worker.prompts.template import Template, TemplateError

# Mistral's templates insist on an id of nine letters and digits.
SHORT_ID = "a1b2c3d4e"

_NOTE, _SAID, _THOUGHT, _RESULT = "probe-note", "probe-said", "probe-thought", "probe-result"
_USER = {"role": "user", "content": "Hello"}
_SYSTEM = {"role": "system", "content": _NOTE}
_ANSWER = {"role": "assistant", "content": _SAID}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}, "required": ["key"]}
PROBE_TOOL = {"type": "function", "function": {"name": "probe", "description": _NOTE, "parameters": _PARAMETERS}}


@dataclass(frozen=True)
class Dialect:
    """The traits of one template that decide how a chat is arranged for it."""

    # It prints the definitions in `tools`.
    lists_tools: bool
    knows_system: bool
    knows_developer: bool
    # A system message may come after the conversation has started, and is rendered in its place.
    late_system: bool
    # User and assistant have to take turns. Calls and their results do not count as turns.
    alternates: bool
    # The id of a call must have nine characters.
    short_ids: bool
    # It refuses or drops a message's second call.
    one_call: bool
    # It prints the reasoning that led to a call, at least until the user speaks again.
    shows_thought: bool
    # What the assistant said with a call is printed before the call's result, along with the call and any reasoning.
    shows_remark: bool
    # The values of `reasoning_effort` that it does not refuse, and whether they change anything.
    efforts: tuple[str, ...]
    reads_effort: bool
    # The value of `tools` in a chat without any: None, unless the template loops over it regardless.
    no_tools: list[Any] | None


def _exchange(*values: str, call_id: str = SHORT_ID, **fields: str) -> list[Any]:
    """A question, a call for each value, and their results."""
    ids = [f"{call_id[:-1]}{index}" for index in range(len(values))]
    calls = [
        {"id": id_, "type": "function", "function": {"name": "probe", "arguments": {"key": value}}}
        for id_, value in zip(ids, values, strict=True)
    ]
    results = [{"role": "tool", "content": _RESULT, "name": "probe", "tool_call_id": id_} for id_ in ids]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


def _render(template: Template, messages: list[Any], tools: list[Any] | None, **variables: Any) -> str:
    """Empty if the template refuses the chat."""
    try:
        return template.render({"messages": messages, "tools": tools, **variables})
    except TemplateError:
        return ""


def detect(template: Template) -> Dialect:
    no_tools: list[Any] | None = None if _render(template, [_USER], None) else []

    def plain(*messages: Any, **variables: Any) -> str:
        return _render(template, list(messages), no_tools, **variables)

    def with_tool(*messages: Any) -> str:
        return _render(template, list(messages), [PROBE_TOOL], enable_thinking=True, thinking=True)

    called = with_tool(*_exchange("first"))
    alternates = bool(plain(_USER)) and not plain(_USER, _USER)
    remarked = with_tool(*_exchange("probe-value", content=_SAID, reasoning_content=_THOUGHT)).partition(_RESULT)[0]
    by_effort = {effort: plain(_USER, reasoning_effort=effort) for effort in EFFORTS}
    return Dialect(
        lists_tools=_NOTE in with_tool(_USER),
        # Mistral Nemo's template forgets the system message while a tool's result is the last one.
        knows_system=_NOTE in plain(_SYSTEM, _USER)
        and (not called or _SAID in with_tool(_SYSTEM | {"content": _SAID}, *_exchange("first"))),
        knows_developer=bool(re.search(r"""["']developer["']""", template.source))
        and _NOTE in plain(_SYSTEM | {"role": "developer"}, _USER),
        # A template that counts turns would count a system message too, or pass over it.
        late_system=not alternates and _NOTE in plain(_USER, _ANSWER, _USER, _SYSTEM).partition(_SAID)[2],
        alternates=alternates,
        short_ids=bool(called) and not with_tool(*_exchange("first", call_id=f"call_{SHORT_ID}")),
        one_call="probe-second" not in with_tool(*_exchange("first", "probe-second")),
        shows_thought=_THOUGHT in with_tool(*_exchange("first", reasoning_content=_THOUGHT)),
        shows_remark=_SAID in remarked and "probe-value" in remarked,
        efforts=tuple(effort for effort, text in by_effort.items() if text),
        reads_effort=len(set(filter(None, by_effort.values()))) > 1,
        no_tools=no_tools,
    )


def turn_framing(template: Template) -> str:
    """Text that holds whatever the template writes to start and end a turn, a tool's result included."""
    chats = ([_SYSTEM, _USER, _ANSWER, _USER], [_USER, _ANSWER, _USER])
    framing = [_render(template, chat, [], add_generation_prompt=False) for chat in chats]
    # What follows a call's arguments ends the call as well, and the tags of calls are not framing.
    unanswered = _render(template, _exchange("probe-value")[:-1], [PROBE_TOOL], add_generation_prompt=False)
    call_end = unanswered.partition("probe-value")[2]
    answered = _render(template, [*_exchange("probe-value"), _ANSWER, _USER], [PROBE_TOOL], add_generation_prompt=False)
    after_call = answered.partition("probe-value")[2]
    differs = next((i for i, pair in enumerate(zip(call_end, after_call, strict=False)) if pair[0] != pair[1]), None)
    # Back to the start of a marker in which the two begin to differ.
    start = len(call_end) if differs is None else max(0, after_call.rfind("<", 0, differs + 1))
    return "\n".join([*framing, after_call[start:]])
