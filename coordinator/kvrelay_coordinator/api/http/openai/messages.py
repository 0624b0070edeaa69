"""The messages and tools of a chat completion."""

from typing import Annotated, Any

from pydantic import BeforeValidator, model_validator

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import custom_tools
from kvrelay_coordinator.api.http.fields import (
    Array,
    Flag,
    JsonText,
    Model,
    Objects,
    Typed,
    empty,
    named,
)
from kvrelay_coordinator.api.http.translation import Part, Translation, Turn, left_out


class _Part(Typed):
    type: str

    def part(self) -> Part:
        raise ValueError(f"cannot have a part of type {self.type[:40]!r}")

    def in_result(self) -> Part:
        """As `part`, but never an error: an agent would send the same result again with every turn."""
        try:
            return self.part()
        except ValueError:
            return left_out(f"A part of type {self.type[:40]}")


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


class _ToolReference(_Part):
    kinds = ("tool_reference",)
    name: str

    def part(self) -> Part:
        return pb.ContentPart(tool_reference=self.name)


class _Called(Model):
    name: str
    arguments: JsonText = ""


class _CalledWithText(Model):
    name: str
    input: str = ""


class _ToolCall(Model):
    id: str = ""
    function: _Called | None = None
    custom: _CalledWithText | None = None

    def message(self) -> pb.ToolCall:
        if self.function:
            return pb.ToolCall(id=self.id, name=self.function.name, arguments=self.function.arguments)
        if self.custom:
            return pb.ToolCall(
                id=self.id, name=self.custom.name, arguments=custom_tools.as_arguments(self.custom.input)
            )
        raise ValueError("has a tool call without a function")


class Message(Model):
    """An entry of `messages`. Its `add_to` raises ValueError for what cannot be translated."""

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

    def add_to(self, chat: Translation) -> None:
        calls = [call.message() for call in self.tool_calls]
        parts = [part.in_result() if self.role == "tool" else part.part() for part in self.content]
        chat.turns.append(Turn(self.role, parts, [self.reasoning_content], calls, self.tool_call_id, self.name))


class _Function(Model):
    """Its fields are those of the Tool message."""

    name: str
    description: str = ""
    parameters_json: JsonText = named("parameters", default="")
    strict: Flag = False
    deferred: Flag = named("defer_loading", default=False)


class _CustomFormat(Model):
    type: str = "text"
    grammar: custom_tools.InputFormat = custom_tools.InputFormat()


class _Custom(Model):
    name: str
    description: str = ""
    format: _CustomFormat = _CustomFormat()


class Tool(Typed):
    """An entry of `tools`. Its `add_to` raises ValueError unless a subclass knows its type."""

    type: str = "function"

    def add_to(self, chat: Translation) -> None:
        raise ValueError(f"has the type {self.type[:40]!r}, which is not supported")


class _FunctionTool(Tool):
    kinds = ("function", "", None)
    function: _Function

    @model_validator(mode="before")
    @classmethod
    def _wrap(cls, values: Any) -> Any:
        """Some clients leave out the level of `function`."""
        return values | {"function": values.get("function") or values}

    def add_to(self, chat: Translation) -> None:
        chat.offer("", pb.Tool(**dict(self.function)))


class _CustomTool(Tool):
    kinds = ("custom",)
    custom: _Custom

    def add_to(self, chat: Translation) -> None:
        form = self.custom.format.grammar.model_copy(update={"type": self.custom.format.type})
        chat.offer("", custom_tools.as_function(self.custom.name, self.custom.description, form), is_custom=True)


class _Name(Model):
    name: str


class _NamedTool(Model):
    function: _Name | None = named("function", "custom")


class _AllowedTools(Model):
    mode: str = "auto"
    tools: Objects[_NamedTool]


class ToolChoice(_NamedTool):
    """A `tool_choice` that is an object."""

    allowed_tools: _AllowedTools | None = None

    def apply(self, chat: Translation) -> None:
        if allowed := self.allowed_tools:
            chat.allow_tools(allowed.mode, {tool.function.name for tool in allowed.tools if tool.function})
        else:
            chat.require_tool(self.function.name if self.function else "")
