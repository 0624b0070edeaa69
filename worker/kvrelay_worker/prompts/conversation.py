"""Checks a chat, and puts it into the shape that templates expect."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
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
    name: str
    description: str
    schema: dict[str, Any]
    # The request field that holds the schema.
    field: str

    def definition(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.schema}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Calling:
    """The calls that an answer may make."""

    tools: list[Tool]
    required: bool
    parallel: bool


def read_messages(chat: pb.Chat, pictures: Pictures, *, knows_developer: bool) -> list[Message]:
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
            "tool_calls": [_call(call, f"{field}.tool_calls[{i}]") for i, call in enumerate(given.tool_calls)],
            "tool_call_id": given.tool_call_id,
            # Clients name a result only by its call's id, and some templates print the tool's name.
            "name": given.name or (called.get(given.tool_call_id) if given.role == "tool" else None),
        }
        role = "system" if given.role == "developer" and not knows_developer else given.role
        content = _content(given, pictures, field)
        # Templates test whether a key is there, so an empty one must not be.
        messages.append({"role": role, "content": content} | {k: v for k, v in optional.items() if v})
    return messages


def _content(given: pb.ChatMessage, pictures: Pictures, field: str) -> str:
    if given.parts and given.content:
        raise InvalidRequestError(f"{field} has both content and parts", field=field)
    runs = [
        "".join(pictures.next_stand_in(field) for _ in parts) if shown else "\n".join(part.text for part in parts)
        for shown, parts in itertools.groupby(given.parts, is_image)
    ]
    return given.content or "".join(runs)


def take_answer_start(messages: list[Message]) -> str:
    """Removes the last message, which the answer is to continue."""
    if len(messages) < 2 or messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
        field = "continue_final_message"
        raise InvalidRequestError(
            f"{field} needs a reply of the assistant, without tool calls, at the end", field=field
        )
    return str(messages.pop()["content"])


def _call(call: pb.ToolCall, field: str) -> dict[str, Any]:
    if not call.name:
        raise InvalidRequestError(f"{field} has no name", field=f"{field}.name")
    arguments = limits.json_object(call.arguments.strip() or "{}", f"{field}.arguments")
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def read_tools(chat: pb.Chat) -> list[Tool]:
    if len(chat.tools) > limits.MAX_TOOLS:
        raise InvalidRequestError(f"a chat may have at most {limits.MAX_TOOLS} tools", field="tools")
    tools: dict[str, Tool] = {}
    for index, given in enumerate(chat.tools):
        name_field, field = f"tools[{index}].name", f"tools[{index}].parameters"
        if not _TOOL_NAME.fullmatch(given.name):
            raise InvalidRequestError("a tool's name is 1 to 128 letters, digits or any of _-.:/", field=name_field)
        if given.name in tools:
            raise InvalidRequestError(f"two tools are named {given.name}", field=name_field)
        limits.check_size(given.parameters_json, field)
        schema = limits.json_object(given.parameters_json or "{}", field) or {"type": "object", "properties": {}}
        if schema.get("type", "object") != "object":
            raise InvalidRequestError(f'{field} must have the type "object"', field=field)
        tools[given.name] = Tool(given.name, given.description, schema, field)
    return list(tools.values())


def read_calling(chat: pb.Chat, tools: list[Tool]) -> Calling | None:
    if chat.tool_choice not in pb.ToolChoice.values():
        raise InvalidRequestError(f"tool_choice {chat.tool_choice} is unknown", field="tool_choice")
    required = chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    if chat.tool_name:
        if not required:
            raise InvalidRequestError("a tool can be named only when a call is required", field="tool_choice")
        named = [tool for tool in tools if tool.name == chat.tool_name]
        if not named:
            raise InvalidRequestError(f"tool_choice names {chat.tool_name}, which is not in tools", field="tool_choice")
        return Calling(named, required=True, parallel=False)
    if required and not tools:
        raise InvalidRequestError("tool_choice requires a call, but there are no tools", field="tool_choice")
    if not tools or chat.tool_choice == pb.TOOL_CHOICE_NONE:
        return None
    return Calling(tools, required, parallel=chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"))


def read_kwargs(text: str, field: str = "chat_template_kwargs") -> dict[str, Any]:
    kwargs = limits.json_object(text or "{}", field)
    for name in _RESERVED:
        if name in kwargs:
            raise InvalidRequestError(f"{field} cannot set {name}", field=field)
    return kwargs
