"""A chat template behind one interface: it takes messages in OpenAI's shape, whichever shape its author had in mind."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from kvrelay_worker.engine import builtin_templates
from kvrelay_worker.prompts.sandbox import Program, TemplateError
from kvrelay_worker.prompts.unrendered_calls import with_calls_written

__all__ = ["Template", "TemplateError"]

_DATES = {"date_string": "%d %b %Y", "datetime": "%b %d %Y", "current_date": "%Y-%m-%d"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
# TranslateGemma reads these from a message's one part. Here they are variables.
_LANGUAGES = ("source_lang_code", "target_lang_code")
_OFF_UNLESS_SET = re.compile(r"\bif not enable_thinking\b(?! is)")
_HAS_DEFAULT = re.compile(r"\benable_thinking\s*(is (not )?(un)?defined|\|\s*default)")

_PROBE = "probe-content"
_USER = {"role": "user", "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "Any", "parameters": _PARAMETERS}}


@dataclass(frozen=True)
class _Spelling:
    """The shape in which a template reads a message."""

    # Some vision models' templates loop over a message's parts, and so print nothing of a string.
    roles_with_parts: tuple[str, ...] = ()
    arguments_as_text: bool = False
    # A message that has only calls must have None for its content.
    null_content: bool = False
    reasoning_key: str = _REASONING_KEYS[0]
    # Every reply must have that key, if only with an empty text.
    always_reasoning: bool = False


class Template:
    """Renders chats. `source` is Jinja, or the name of one of llama.cpp's built-in formats."""

    def __init__(self, source: str, constants: Mapping[str, str]) -> None:
        self.source = source
        self._program = None if source in builtin_templates.names() else Program(source)
        self._defaults: dict[str, Any] = {**constants, "add_generation_prompt": True}
        # llama-server always sets this switch, and so QwQ's and DeepSeek-R1's templates take its absence for "off".
        if _OFF_UNLESS_SET.search(source) and not _HAS_DEFAULT.search(source):
            self._defaults["enable_thinking"] = True
        self._languages = [name for name in _LANGUAGES if name in source]
        self._spelling = _Spelling()
        self._learn_spelling()

    def render(self, variables: Mapping[str, Any]) -> str:
        """The text for `messages` and `tools`. It opens the assistant's turn, unless `add_generation_prompt` is off."""
        return self._render(variables, self._spelling)

    @property
    def takes_parts(self) -> bool:
        return bool(self._spelling.roles_with_parts)

    @property
    def takes_arguments_as_text(self) -> bool:
        return self._spelling.arguments_as_text

    def _render(self, variables: Mapping[str, Any], spelling: _Spelling) -> str:
        if self._program is None:
            turns = [(message["role"], message["content"] or "") for message in variables["messages"]]
            opens_answer = variables.get("add_generation_prompt", True)
            return builtin_templates.render(self.source, turns, opens_answer=opens_answer)
        now = datetime.now()
        values = dict(self._defaults)
        values.update((name, now.strftime(form)) for name, form in _DATES.items() if name in self.source)
        if "functions" in self._program.inputs:  # FireFunction's name for the tools, which it wants as text
            functions = [tool["function"] for tool in variables.get("tools") or ()]
            values["functions"] = json.dumps(functions, ensure_ascii=False, indent=2)
        values.update(variables)
        values["messages"] = with_calls_written(self.source, values["messages"])
        if spelling != _Spelling():
            part = {"type": "text"} | {name: values.get(name, "en") for name in self._languages}
            values["messages"] = [_spelled(message, spelling, part) for message in values["messages"]]
        return self._program.run(values)

    def _learn_spelling(self) -> None:
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "probe", "arguments": {"key": _PROBE}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "Done", "name": "probe", "tool_call_id": call["id"]}
        answer = {"role": "assistant", "content": "Hi"}

        everyone = ("system", "developer", "user", "assistant", "tool")
        self._settle([[_USER | {"content": _PROBE}]], [], [{"roles_with_parts": ("user",)}])
        if self._spelling.roles_with_parts:
            self._spelling = replace(self._spelling, roles_with_parts=everyone)
            self._settle([[_USER, answer | {"content": _PROBE}, _USER]], [], [{"roles_with_parts": ("user",)}])
        self._settle([[_USER, answer | {"content": _PROBE}, _USER]], [], [{"always_reasoning": True}])
        as_text, null = {"arguments_as_text": True}, {"null_content": True}
        self._settle([[_USER, calling, result]], [_TOOL], [as_text, null, as_text | null])
        thought = {"reasoning_content": _PROBE}
        silent_call = calling | {"tool_calls": [call | {"function": {"name": "probe", "arguments": {"key": "a"}}}]}
        chats: list[list[Any]] = [[_USER, silent_call | thought, result], [_USER, answer | thought]]
        self._settle(chats, [_TOOL], [{"reasoning_key": key} for key in _REASONING_KEYS[1:] if key in self.source])

    def _settle(self, chats: Sequence[list[Any]], tools: list[Any], changes: Sequence[dict[str, Any]]) -> None:
        """Unless the probe's text shows in one of the chats already, takes the first change with which it does."""
        for change in ({}, *changes):
            spelling = replace(self._spelling, **change)
            if any(self._shows_probe(messages, tools, spelling) for messages in chats):
                self._spelling = spelling
                return

    def _shows_probe(self, messages: list[Any], tools: list[Any], spelling: _Spelling) -> bool:
        variables = {"messages": messages, "tools": tools, "add_generation_prompt": messages[-1]["role"] != "assistant"}
        try:
            text = self._render(variables, spelling)
        except TemplateError:
            return False
        # A template that expects text prints a dict as Python does.
        return _PROBE in text and repr({"key": _PROBE}) not in text


def _spelled(message: dict[str, Any], spelling: _Spelling, part: dict[str, Any]) -> dict[str, Any]:
    message = dict(message)
    if "reasoning_content" in message or (spelling.always_reasoning and message["role"] == "assistant"):
        message[spelling.reasoning_key] = message.pop("reasoning_content", "")
    if spelling.arguments_as_text and "tool_calls" in message:
        message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
    if spelling.null_content and "tool_calls" in message and not message["content"]:
        message["content"] = None
    elif message["role"] in spelling.roles_with_parts:
        message["content"] = [part | {"text": message["content"]}]
    return message


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
