"""Checks a chat, and puts it into the shape that templates expect."""

import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.answer_forms import id_for_template
from kvrelay_common.chats import is_image
from kvrelay_worker.prompts import limits
from kvrelay_worker.prompts.pictures import Pictures

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
# Such a name needs no escaping in any tool form.
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass(frozen=True)
class Tool:
    """A tool that a chat declares."""

    name: str
    description: str
    schema: dict[str, Any]
    # The request field that holds the schema.
    field: str
    # The schema as the client wrote it.
    source: str = ""
    # Refuse the request rather than loosen the schema.
    strict: bool = False
    # For a tool that takes free text: what its one parameter, "input", must match.
    input: pb.Constraint | None = None

    def definition(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.schema}
        return {"type": "function", "function": function}

    def as_line(self) -> str:
        """The definition as one line of JSON, for where a template has no place for it."""
        return json.dumps(self.definition()["function"], ensure_ascii=False)


@dataclass(frozen=True)
class Calling:
    """The calls that an answer may make."""

    tools: list[Tool]
    required: bool
    parallel: bool


@dataclass(frozen=True)
class Conversation:
    """A chat that has been checked."""

    messages: list[Message]
    # The tools that are shown before the messages. A deferred one is defined in the message that first refers to it.
    listed: list[Tool]
    calling: Calling | None
    # The text that the answer goes on from, which is no longer among the messages; None if the answer starts afresh.
    answer_start: str | None


def read_chat(chat: pb.Chat, pictures: Pictures) -> Conversation:
    tools = _read_tools(chat)
    deferred = {given.name for given in chat.tools if given.deferred}
    unreferenced = {name: tools[name] for name in deferred}
    messages = _read_messages(chat, pictures, unreferenced)
    # A tool that is called or asked for has to be shown, even if nothing refers to it.
    needed = {chat.tool_name, *chat.allowed_tools, *(call.name for given in chat.messages for call in given.tool_calls)}
    if chat.tool_choice == pb.TOOL_CHOICE_REQUIRED and len(unreferenced) == len(tools):
        needed.update(tools)
    shown = {name: tool for name, tool in tools.items() if name not in unreferenced or name in needed}
    listed = [tool for name, tool in shown.items() if name not in deferred or name in unreferenced]
    answer_start = _take_answer_start(messages) if chat.continue_final_message else None
    return Conversation(messages, listed, _read_calling(chat, shown), answer_start)


def _read_messages(chat: pb.Chat, pictures: Pictures, unreferenced: dict[str, Tool]) -> list[Message]:
    """Removes from `unreferenced` each tool that a message refers to."""
    if not 1 <= len(chat.messages) <= limits.MAX_MESSAGES:
        raise InvalidRequestError(f"a chat needs from 1 to {limits.MAX_MESSAGES} messages", field="messages")
    messages: list[Message] = []
    called: dict[str, str] = {}
    for index, given in enumerate(chat.messages):
        field = f"messages[{index}]"
        if given.role not in _ROLES:
            raise InvalidRequestError(f"{field}.role must be one of {', '.join(_ROLES)}", field=f"{field}.role")
        if given.tool_calls and given.role != "assistant":
            raise InvalidRequestError("only an assistant message may have tool calls", field=f"{field}.tool_calls")
        called.update((call.id, call.name) for call in given.tool_calls)
        optional = {
            "reasoning_content": given.reasoning_content,
            "tool_calls": [_call(call) for call in given.tool_calls],
            "tool_call_id": id_for_template(given.tool_call_id),
            # Clients name a result only by its call's id, and some templates print the tool's name.
            "name": given.name or (called.get(given.tool_call_id) if given.role == "tool" else None),
        }
        content = _content(given, pictures, unreferenced, field)
        # Templates test whether a key is there, so an empty one must not be.
        messages.append({"role": given.role, "content": content} | {k: v for k, v in optional.items() if v})
    return messages


def _content(given: pb.ChatMessage, pictures: Pictures, unreferenced: dict[str, Tool], field: str) -> str:
    if not given.parts:
        return given.content
    if given.content:
        raise InvalidRequestError(f"{field} has both content and parts", field=field)

    def text(part: pb.ContentPart) -> str:
        if not part.HasField("tool_reference"):
            return part.text
        if tool := unreferenced.pop(part.tool_reference, None):
            return f"The tool {tool.name} is available. Call it like any other tool:\n{tool.as_line()}"
        return f"The tool {part.tool_reference} is available."

    runs: list[str] = []
    for are_images, parts in itertools.groupby(given.parts, is_image):
        if are_images:
            runs += (pictures.next_stand_in(field, in_tool_result=given.role == "tool") for _ in parts)
        else:
            runs.append("\n".join(map(text, parts)))
    return "".join(runs)


def _take_answer_start(messages: list[Message]) -> str:
    """Removes the last message, which the answer is to continue."""
    if len(messages) < 2 or messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
        field = "continue_final_message"
        raise InvalidRequestError(
            f"{field} needs a reply of the assistant, without tool calls, at the end", field=field
        )
    return str(messages.pop()["content"])


def _call(call: pb.ToolCall) -> dict[str, Any]:
    """An earlier call. Whatever a model wrote is taken back, so arguments that were cut off are shown as text."""
    try:
        arguments = limits.json_object(call.arguments.strip() or "{}", "arguments")
    except InvalidRequestError:
        arguments = {"invalid_json": call.arguments}
    function = {"name": call.name or "unknown", "arguments": arguments}
    return {"id": id_for_template(call.id), "type": "function", "function": function}


def _read_tools(chat: pb.Chat) -> dict[str, Tool]:
    if len(chat.tools) > limits.MAX_TOOLS:
        raise InvalidRequestError(f"a chat may have at most {limits.MAX_TOOLS} tools", field="tools")
    tools: dict[str, Tool] = {}
    for index, given in enumerate(chat.tools):
        name_field, field = f"tools[{index}].name", f"tools[{index}].parameters"
        if not _TOOL_NAME.fullmatch(given.name):
            raise InvalidRequestError("a tool's name is 1 to 128 letters, digits or any of _-.:/", field=name_field)
        if given.name in tools:
            raise InvalidRequestError(f"two tools are named {given.name}", field=name_field)
        source = given.parameters_json
        limits.check_size(source, field)
        schema = limits.json_object(source or "{}", field) or {"type": "object", "properties": {}}
        kinds = schema.get("type") or "object"
        if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
            raise InvalidRequestError(f'{field} must have the type "object"', field=field)
        input_format = given.input_format if given.HasField("input_format") else None
        tools[given.name] = Tool(given.name, given.description, schema, field, source, given.strict, input_format)
    return tools


def _read_calling(chat: pb.Chat, tools: Mapping[str, Tool]) -> Calling | None:
    if chat.tool_choice not in pb.ToolChoice.values():
        raise InvalidRequestError(f"tool_choice {chat.tool_choice} is unknown", field="tool_choice")
    required = chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    if chat.tool_name and not required:
        raise InvalidRequestError("a tool can be named only when a call is required", field="tool_choice")
    named = [chat.tool_name] if chat.tool_name else list(chat.allowed_tools)
    for name in named:
        if name not in tools:
            raise InvalidRequestError(f"tool_choice names {name[:200]}, which is not in tools", field="tool_choice")
    if required and not tools:
        raise InvalidRequestError("tool_choice requires a call, but there are no tools", field="tool_choice")
    if not tools or chat.tool_choice == pb.TOOL_CHOICE_NONE:
        return None
    allowed = set(named or tools)
    parallel = not chat.tool_name and (chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"))
    return Calling([tool for name, tool in tools.items() if name in allowed], required, parallel)


def read_kwargs(text: str, field: str = "chat_template_kwargs") -> dict[str, Any]:
    """Extra variables for a template, from their JSON."""
    kwargs = limits.json_object(text or "{}", field)
    for name in _RESERVED:
        if name in kwargs:
            raise InvalidRequestError(f"{field} cannot set {name}", field=field)
    return kwargs
