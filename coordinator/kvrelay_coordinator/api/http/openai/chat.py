"""Reads a request for a chat completion."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import unsupported
from kvrelay_coordinator.api.http.fields import (
    Array,
    Body,
    Int32,
    Json,
    JsonText,
    Model,
    Objects,
    Typed,
    empty,
    invalid,
    named,
)
from kvrelay_coordinator.api.http.parameters import Call, Parameters
from kvrelay_coordinator.api.http.translation import Part, Translation, Turn


class _Part(Typed):
    type: str

    def part(self) -> Part:
        raise ValueError(f"cannot have a part of type {self.type[:40]!r}")


class _Text(_Part):
    kinds = ("text",)
    text: str

    def part(self) -> Part:
        return self.text


class _Refusal(_Part):
    kinds = ("refusal",)
    refusal: str

    def part(self) -> Part:
        return self.refusal


class _Image(_Part):
    kinds = ("image_url",)
    image_url: Annotated[str, BeforeValidator(lambda url: url.get("url") if isinstance(url, dict) else url)]

    def part(self) -> Part:
        return pb.ContentPart(image_url=self.image_url)


class _Called(Model):
    name: str
    arguments: JsonText = ""


class _ToolCall(Model):
    id: str = ""
    function: _Called


class _Message(Model):
    role: str
    content: Annotated[
        Array[_Part],
        BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
    ] = empty()
    reasoning_content: str = ""
    tool_calls: Array[_ToolCall] = empty()
    tool_call_id: str = ""
    name: str = ""

    @model_validator(mode="before")
    @classmethod
    def _check(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for name in ("function_call", "audio"):
            if values.get(name):
                raise ValueError(f"has {name}, which is not supported")
        # Else a misspelt key would make an empty question, and get an answer.
        if "content" not in values and values.get("role") in ("system", "developer", "user"):
            raise ValueError("has no content")
        return values | {"reasoning_content": values.get("reasoning_content") or values.get("reasoning")}

    def turn(self) -> Turn:
        calls = [pb.ToolCall(id=call.id, **dict(call.function)) for call in self.tool_calls]
        parts = [part.part() for part in self.content]
        return Turn(self.role, parts, [self.reasoning_content], calls, self.tool_call_id, self.name)


class _Function(Model):
    """Its fields are those of the Tool message."""

    name: str
    description: str = ""
    parameters_json: JsonText = named("parameters", default="")


class _Tool(Model):
    type: Literal["function", ""] = "function"
    function: _Function

    @model_validator(mode="before")
    @classmethod
    def _wrap(cls, values: Any) -> Any:
        """Some clients leave out the level of `function`."""
        return values | {"function": values.get("function") or values} if isinstance(values, dict) else values


class _Named(Model):
    name: str


class _ToolChoice(Model):
    function: _Named


class _Chat(Body):
    blamed_whole = r"(messages|tools)\[\d+\]|tool_choice"

    messages: Objects[_Message]
    tools: Objects[_Tool] = empty()
    parallel_tool_calls: bool | None = None
    continue_final_message: bool = False
    tool_choice: _ToolChoice | None = None


class _Logprobs(Body):
    logprobs: bool = False
    top_logprobs: Int32 = 0


def translate(values: Json) -> Translation:
    """Reads the conversation and its tools."""
    mode = values["tool_choice"] if isinstance(values.get("tool_choice"), str) else None
    body, chat = _Chat.read(values if mode is None else values | {"tool_choice": None}), Translation(values)
    unsupported.refuse(values, unsupported.IN_CONTINUED_CHATS if body.continue_final_message else unsupported.IN_CHATS)
    for index, message in enumerate(body.messages):
        try:
            chat.turns.append(message.turn())
        except ValueError as error:
            raise invalid(f"messages[{index}]", str(error)) from None
    for tool in body.tools:
        chat.offer("", pb.Tool(**dict(tool.function)))
    chat.choose_tools(mode)
    if body.tool_choice:
        chat.require_tool(body.tool_choice.function.name)
    chat.set("parallel_tool_calls", body.parallel_tool_calls, "parallel_tool_calls")
    chat.options.continue_final_message = body.continue_final_message
    return chat


def call(values: Json) -> Call:
    asked, chat = _Logprobs.read(values), translate(values)
    if asked.top_logprobs and not asked.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    chat.names["logprobs"] = "top_logprobs"
    made = chat.call(Parameters)
    if asked.logprobs:
        made.request.logprobs = asked.top_logprobs
    return made
