"""What a chat template can express, learnt once by rendering small chats with it."""

import re
from dataclasses import dataclass
from typing import Any

from kvrelay_common.tool_forms import FORMS, HERMES, ToolForm
from kvrelay_worker.prompts.template import Template, TemplateError

_REASONING_MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("<|channel>thought", "<channel|>"),
)
_NOTE = "probe-note"
_USER = {"role": "user", "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": _NOTE, "parameters": _PARAMETERS}}


@dataclass(frozen=True)
class Dialect:
    # None: the template has a form of its own, which no parser here reads.
    tool_form: ToolForm | None
    # False: tools, calls and results have to be written into ordinary messages.
    renders_tools: bool
    knows_system: bool
    knows_developer: bool
    reasoning: tuple[str, str] | None
    # The value of `tools` in a chat without any: None, unless the template loops over it regardless.
    no_tools: list[Any] | None


def detect(template: Template) -> Dialect:
    def render(messages: list[Any], tools: list[Any] | None) -> str:
        try:
            return "".join(template.render({"messages": messages, "tools": tools}).split())
        except TemplateError:
            return ""

    def render_call(value: str) -> str:
        # Some templates insist on an id of nine characters.
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "probe", "arguments": {"key": value}}}
        result = {"role": "tool", "content": "Done", "name": "probe", "tool_call_id": call["id"]}
        return render([_USER, {"role": "assistant", "content": "", "tool_calls": [call]}, result], [_TOOL])

    no_tools: list[Any] | None = None if render([_USER], None) else []
    called = render_call("value")
    renders_tools = _NOTE in render([_USER], [_TOOL]) and (not called or called != render_call("other"))
    own_form = next((form for form in FORMS.values() if form.sample in called), None)
    return Dialect(
        tool_form=own_form if renders_tools else HERMES,
        renders_tools=renders_tools,
        knows_system=_NOTE in render([{"role": "system", "content": _NOTE}, _USER], no_tools),
        knows_developer=bool(re.search(r"""["']developer["']""", template.source))
        and _NOTE in render([{"role": "developer", "content": _NOTE}, _USER], no_tools),
        reasoning=next((pair for pair in _REASONING_MARKERS if any(m in template.source for m in pair)), None),
        no_tools=no_tools,
    )
