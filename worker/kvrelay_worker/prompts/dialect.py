"""What a chat template can express, learnt once by rendering small chats with it."""

import re
from dataclasses import dataclass
from typing import Any

from kvrelay_common.tool_forms import FORMS, HERMES, SAMPLE_ID, ToolForm
from kvrelay_worker.config.answers import EFFORTS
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
_SYSTEM = {"role": "system", "content": _NOTE}
_SAID, _RESULT = "probe-said", "probe-result"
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
    # A system message may come after the conversation has started, and is rendered in its place.
    late_system: bool
    # User and assistant have to take turns. Calls and their results do not count as turns.
    alternates: bool
    # The id of a call must have nine characters.
    short_ids: bool
    # What the assistant said with a call is put after the call's result.
    misplaces_text: bool
    reasoning: tuple[str, str] | None
    # The values of `reasoning_effort` that it does not refuse.
    efforts: tuple[str, ...]
    # The value of `tools` in a chat without any: None, unless the template loops over it regardless.
    no_tools: list[Any] | None


def detect(template: Template) -> Dialect:
    def render(messages: list[Any], tools: list[Any] | None, **variables: Any) -> str:
        try:
            return "".join(template.render({"messages": messages, "tools": tools, **variables}).split())
        except TemplateError:
            return ""

    def render_call(value: str = "value", *, call_id: str = SAMPLE_ID, said: str = "", system: str = "") -> str:
        call = {"id": call_id, "type": "function", "function": {"name": "probe", "arguments": {"key": value}}}
        result = {"role": "tool", "content": _RESULT, "name": "probe", "tool_call_id": call_id}
        messages = [_USER, {"role": "assistant", "content": said, "tool_calls": [call]}, result]
        return render([_SYSTEM | {"content": system}] * bool(system) + messages, [_TOOL])

    no_tools: list[Any] | None = None if render([_USER], None) else []
    called = render_call()
    renders_tools = _NOTE in render([_USER], [_TOOL]) and (not called or called != render_call("other"))
    own_form = next((form for form in FORMS.values() if any(sample in called for sample in form.samples)), None)
    late = render([_USER, {"role": "assistant", "content": _SAID}, _USER, _SYSTEM], no_tools)
    alternates = bool(render([_USER], no_tools)) and not render([_USER, _USER], no_tools)
    return Dialect(
        tool_form=own_form if renders_tools else HERMES,
        renders_tools=renders_tools,
        # Mistral Nemo's template forgets the system message while a tool's result is the last one.
        knows_system=_NOTE in render([_SYSTEM, _USER], no_tools) and (not called or _SAID in render_call(system=_SAID)),
        knows_developer=bool(re.search(r"""["']developer["']""", template.source))
        and _NOTE in render([_SYSTEM | {"role": "developer"}, _USER], no_tools),
        # A template that counts turns would count a system message too, or pass over it.
        late_system=not alternates and _NOTE in late.partition(_SAID)[2],
        alternates=alternates,
        short_ids=bool(called) and not render_call(call_id=f"call_{SAMPLE_ID}"),
        misplaces_text=_SAID in render_call(said=_SAID).partition(_RESULT)[2],
        reasoning=next((pair for pair in _REASONING_MARKERS if any(m in template.source for m in pair)), None),
        efforts=tuple(effort for effort in EFFORTS if render([_USER], no_tools, reasoning_effort=effort)),
        no_tools=no_tools,
    )
