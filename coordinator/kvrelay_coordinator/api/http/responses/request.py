"""Reads a request of OpenAI's Responses API. Nothing is stored, so each request brings its whole conversation."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import custom_tools, unsupported
from kvrelay_coordinator.api.http.fields import (
    Array,
    Body,
    Int32,
    Json,
    Model,
    Objects,
    empty,
    invalid,
    json_text,
    named,
    not_supported,
    placed,
)
from kvrelay_coordinator.api.http.parameters import AnswerFormat, Call, Constraints, Parameters
from kvrelay_coordinator.api.http.responses import items
from kvrelay_coordinator.api.http.translation import Translation, Turn

# What OpenAI's own tools did, in a conversation that began there.
_HOSTED = (
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "tool_search_call",
    "web_search_call",
)
# What a response repeats of its request, with the value for what that left out.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class _MaybeNamed(items.ToolName):
    name: str = ""


class _ToolChoice(_MaybeNamed):
    type: str
    mode: str | None = None
    tools: Objects[_MaybeNamed] = empty()


class _Reasoning(Model):
    effort: str | None = None
    summary: str = "none"


class _Conversation(Body):
    instructions: str = ""
    input: Annotated[
        Objects[items.Item],
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    ] = empty()
    tools: Objects[items.Tool] = empty()
    tool_choice: Annotated[
        _ToolChoice, BeforeValidator(lambda given: {"type": "mode", "mode": given} if isinstance(given, str) else given)
    ] = _ToolChoice.model_construct(type="mode")
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning = _Reasoning.model_construct()
    include: Array[str] = empty()


class _Text(Model):
    format: AnswerFormat | None = None


class _Parameters(Parameters):
    max_tokens: Int32 | None = named("max_output_tokens", "max_tokens")
    text: _Text = _Text.model_construct()

    def constraints(self) -> Constraints:
        return (self.text.format.constraints("text.format") if self.text.format else {}) | super().constraints()


@dataclass(frozen=True)
class ResponseCall:
    """A call, and what else of its request the response depends on."""

    call: Call
    echoed: Json
    # By the name that the model uses.
    tools: dict[str, items.ToolName]
    summarizes: bool
    seals: bool


class _Reader:
    """Translates a conversation, and notes what the client calls each tool."""

    def __init__(self, values: Json) -> None:
        unsupported.refuse(values, unsupported.IN_RESPONSES)
        self.body, self.chat = body, chat = _Conversation.read(values), Translation(values)
        self.tools: dict[str, items.ToolName] = {}
        self._has_begun = False
        if "message.output_text.logprobs" in body.include:
            raise invalid("include", "cannot have logprobs: use /v1/chat/completions")
        if values.get("input") is None and not body.instructions:
            raise invalid(
                "input", "is missing" + (": messages go to /v1/chat/completions" if "messages" in values else "")
            )
        chat.names["messages"] = "input"
        chat.set("reasoning_effort", body.reasoning.effort, "reasoning.effort")
        chat.set("parallel_tool_calls", body.parallel_tool_calls, "parallel_tool_calls")
        self._read_tools("tools", body.tools)
        if body.instructions:
            chat.say("instructions", Turn("system", [body.instructions]))
        for origin, item in placed("input", body.input):
            self._read_item("input" if isinstance(values["input"], str) else origin, item)
        self._read_tool_choice(body.tool_choice)

    def _read_tool_choice(self, choice: _ToolChoice) -> None:
        if choice.type in ("function", "custom"):
            self.chat.require_tool(choice.for_model if choice.name else "")
        elif choice.type == "allowed_tools":
            given = {tool.for_model for tool in choice.tools}
            self.chat.allow_tools(
                choice.mode, {name for name, tool in self.tools.items() if {name, tool.namespace} & given}
            )
        elif choice.type == "mode":
            self.chat.choose_tools(choice.mode)
        else:
            raise not_supported("tool_choice.type", choice.type, "kvrelay has no built-in tools")

    def _read_tools(self, field: str, tools: list[items.Tool], namespace: str | None = None) -> None:
        for origin, tool in placed(field, tools):
            if isinstance(tool, items.Namespace) and namespace is None:
                self._read_tools(f"{origin}.tools", tool.tools, tool.name)
            elif isinstance(tool, items.FunctionTool | items.CustomTool):
                self._offer(origin, tool, items.ToolName(name=tool.name, namespace=namespace))
            else:
                self.chat.leave_out(origin, tool.type)

    def _offer(self, origin: str, tool: items.FunctionTool | items.CustomTool, name: items.ToolName) -> None:
        chat, is_custom = self.chat, isinstance(tool, items.CustomTool)
        self.tools[name.for_model] = name
        if isinstance(tool, items.CustomTool):
            offered = custom_tools.as_function(name.for_model, tool.description, tool.format)
        else:
            offered = pb.Tool(
                name=name.for_model, description=tool.description, parameters_json=tool.parameters, strict=tool.strict
            )
        if not origin.startswith("input"):
            offered.deferred = tool.defer_loading
            chat.offer(origin, offered, is_custom=is_custom)
        elif self._has_begun:
            reference = chat.add(origin, offered, is_custom=is_custom)
            turn = chat.turns[-1] if chat.turns[-1].role == "system" else chat.say(origin, Turn("system"))
            turn.parts.append(reference)
        else:
            chat.offer(origin, offered, is_custom=is_custom, replaces=True)

    def _read_item(self, origin: str, item: items.Item) -> None:
        chat = self.chat
        # Tools that come before the first question or answer are listed at the start, as those in `tools` are.
        self._has_begun |= bool(chat.turns) and chat.turns[-1].role not in ("system", "developer")
        match item:
            case items.Message():
                parts = [block.part(place) for place, block in placed(f"{origin}.content", item.content)]
                turn = chat.reply(origin) if item.role == "assistant" else chat.say(origin, Turn(item.role))
                turn.parts += parts
            case items.Reasoning():
                chat.reason(origin, item.text(origin))
            case items.FunctionCall():
                chat.call_tool(origin, item.call_id, item.for_model, item.arguments)
            case items.CustomCall():
                chat.call_tool(origin, item.call_id, item.for_model, custom_tools.as_arguments(item.input))
            case items.Output():
                parts = [block.in_result(place) for place, block in placed(f"{origin}.output", item.output)]
                chat.say(origin, Turn("tool", parts, call_id=item.call_id))
            case items.MoreTools():
                self._read_tools(f"{origin}.tools", item.tools)
            case _ if item.type == "item_reference":
                advice = "nothing is stored, so send the item itself, and set store to false"
                raise not_supported(f"{origin}.type", item.type, advice)
            case _ if item.type not in _HOSTED:
                raise not_supported(f"{origin}.type", item.type)


def translate(values: Json) -> Translation:
    """Reads the conversation and its tools."""
    return _Reader(values).chat


def call(values: Json) -> ResponseCall:
    reader = _Reader(values)
    made = reader.chat.call(_Parameters)
    echoed = {name: usual if values.get(name) is None else values[name] for name, usual in _ECHOED.items()}
    for name, value in echoed.items():
        try:
            json_text(value)
        except ValueError:
            raise invalid(name, "has a number that is not finite") from None
    summarizes, seals = reader.body.reasoning.summary != "none", "reasoning.encrypted_content" in reader.body.include
    return ResponseCall(made, echoed, reader.tools, summarizes=summarizes, seals=seals)
