"""The items of a conversation, and the tools, as OpenAI's Responses API has them."""

import base64
from typing import Literal

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.custom_tools import InputFormat
from kvrelay_coordinator.api.http.fields import (
    Content,
    Flag,
    Model,
    Objects,
    ObjectText,
    Typed,
    empty,
    invalid,
    not_supported,
)
from kvrelay_coordinator.api.http.translation import Part, left_out

_SEAL = "kvrelay:"


def sealed(reasoning: str) -> str:
    """Encodes reasoning for `encrypted_content`, which is all that some clients send back. It is no secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


class ToolName(Model):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None

    @property
    def for_model(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class Tool(Typed):
    """A tool that is built into OpenAI's servers, unless a subclass knows its type."""

    type: str
    defer_loading: Flag = False


class FunctionTool(Tool):
    kinds = ("function",)
    name: str
    description: str = ""
    parameters: ObjectText = ""
    strict: Flag = False


class CustomTool(Tool):
    kinds = ("custom",)
    name: str
    description: str = ""
    format: InputFormat = InputFormat.model_construct()


class Namespace(Tool):
    kinds = ("namespace",)
    name: str
    tools: Objects[Tool] = empty()


class Block(Typed):
    """A block of a message, or of a tool's output."""

    type: str

    def part(self, origin: str) -> Part:
        raise not_supported(f"{origin}.type", self.type)

    def in_result(self, origin: str) -> Part:
        """As `part`, but never an error: an agent would send the same result again with every turn."""
        try:
            return self.part(origin)
        except InvalidRequestError:
            return left_out(f"A block of type {self.type[:40]}")


class _Text(Block):
    kinds = ("input_text", "output_text", "text")
    text: str

    def part(self, origin: str) -> Part:
        return self.text


class _Refusal(Block):
    kinds = ("refusal",)
    refusal: str

    def part(self, origin: str) -> Part:
        return self.refusal


class _Image(Block):
    kinds = ("input_image",)
    image_url: str | None = None

    def part(self, origin: str) -> Part:
        if self.image_url is None:
            raise invalid(f"{origin}.image_url", "is missing")
        return pb.ContentPart(image_url=self.image_url)


class Item(Typed):
    """An entry of `input`."""

    type: str = ""


class Message(Item):
    kinds = ("message", "", None)
    role: Literal["user", "assistant", "system", "developer"]
    content: Content[Block]


class _Thought(Model):
    text: str


class Reasoning(Item):
    kinds = ("reasoning",)
    content: Objects[_Thought] = empty()
    encrypted_content: str = ""
    summary: Objects[_Thought] = empty()

    def text(self, origin: str) -> str:
        """The fullest form that the client sent back."""
        if self.content:
            return "".join(part.text for part in self.content)
        if not self.encrypted_content.startswith(_SEAL):
            return "\n\n".join(part.text for part in self.summary)
        try:
            return base64.b64decode(self.encrypted_content.removeprefix(_SEAL), validate=True).decode()
        except ValueError:
            raise invalid(f"{origin}.encrypted_content", "is damaged") from None


class FunctionCall(Item, ToolName):
    kinds = ("function_call",)
    call_id: str
    arguments: str = ""


class CustomCall(Item, ToolName):
    kinds = ("custom_tool_call",)
    call_id: str
    input: str = ""


class Output(Item):
    kinds = ("function_call_output", "custom_tool_call_output")
    call_id: str
    output: Content[Block]


class MoreTools(Item):
    kinds = ("additional_tools", "tool_search_output")
    tools: Objects[Tool] = empty()
