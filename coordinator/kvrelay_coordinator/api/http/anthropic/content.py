"""The blocks of a message's content, and the tools, as Anthropic's Messages API has them."""

import base64

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import Content, Model, ObjectText, Typed, empty, invalid, not_supported, placed
from kvrelay_coordinator.api.http.translation import Part, Translation


class Tool(Typed):
    """A tool that is built into Anthropic's models or servers, unless it is the client's own."""

    type: str = ""
    name: str | None = None

    def add_to(self, chat: Translation, origin: str, *, replaces: bool = False) -> None:
        chat.leave_out(origin, self.type)


class _OwnTool(Tool):
    kinds = (None, "custom")
    name: str
    description: str = ""
    input_schema: ObjectText

    def add_to(self, chat: Translation, origin: str, *, replaces: bool = False) -> None:
        tool = pb.Tool(name=self.name, description=self.description, parameters_json=self.input_schema)
        chat.offer(origin, tool, replaces=replaces)


class Block(Typed):
    """A block of a message."""

    type: str

    def parts(self, origin: str) -> list[Part]:
        """What the model is shown of it."""
        raise not_supported(f"{origin}.type", self.type)


def parts_of(origin: str, blocks: list[Block]) -> list[Part]:
    return [part for place, block in placed(origin, blocks) for part in block.parts(place)]


def _labels(*labels: str | None) -> list[Part]:
    return [label for label in labels if label is not None]


class _Text(Block):
    kinds = ("text",)
    text: str

    def parts(self, origin: str) -> list[Part]:
        return [self.text]


class _Source(Model):
    type: str
    data: str | None = None
    url: str | None = None
    content: Content[Block] = empty()


def _required(origin: str, value: str | None) -> str:
    if value is None:
        raise invalid(origin, "is missing")
    return value


class _Image(Block):
    kinds = ("image",)
    source: _Source

    def parts(self, origin: str) -> list[Part]:
        if self.source.type == "url":
            return [pb.ContentPart(image_url=_required(f"{origin}.source.url", self.source.url))]
        if self.source.type != "base64":
            raise not_supported(f"{origin}.source.type", self.source.type, "use base64 or url")
        # The base64 command breaks its output into lines.
        data = "".join(_required(f"{origin}.source.data", self.source.data).split())
        try:
            return [pb.ContentPart(image=base64.b64decode(data, validate=True))]
        except ValueError as error:
            raise invalid(f"{origin}.source.data", f"is not base64: {error}") from None


class _Document(Block):
    kinds = ("document",)
    title: str | None = None
    context: str | None = None
    source: _Source

    def parts(self, origin: str) -> list[Part]:
        labels = _labels(self.title, self.context)
        if self.source.type == "text":
            return [*labels, _required(f"{origin}.source.data", self.source.data)]
        if self.source.type == "content":
            return labels + parts_of(f"{origin}.source.content", self.source.content)
        raise not_supported(f"{origin}.source.type", self.source.type, "a document must be text")


class _SearchResult(Block):
    kinds = ("search_result",)
    title: str | None = None
    source: str | None = None
    content: Content[Block] = empty()

    def parts(self, origin: str) -> list[Part]:
        return _labels(self.title, self.source) + parts_of(f"{origin}.content", self.content)


class _ToolReference(Block):
    kinds = ("tool_reference",)
    tool_name: str

    def parts(self, origin: str) -> list[Part]:
        return [f"The tool {self.tool_name} is available."]


class Thinking(Block):
    kinds = ("thinking",)
    thinking: str


class ToolUse(Block):
    kinds = ("tool_use",)
    id: str
    name: str
    input: ObjectText


class ToolResult(Block):
    kinds = ("tool_result",)
    tool_use_id: str
    is_error: bool = False
    content: Content[Block] = empty()

    def result(self, origin: str) -> list[Part]:
        parts = parts_of(f"{origin}.content", self.content)
        # No template has a place for the flag.
        return ["Error:", *parts] if self.is_error else parts


class _ChangedTool(Model):
    name: str | None = None
    definition: Tool | None = None


class ToolChange(Block):
    kinds = ("tool_addition", "tool_removal")
    tool: _ChangedTool

    def apply(self, chat: Translation, origin: str) -> Part:
        """Returns the change in words, since templates list tools only once, at the start."""
        name, definition = self.tool.name, self.tool.definition
        if definition:
            definition.add_to(chat, f"{origin}.tool.definition", replaces=True)
            name = definition.name
        state = "available" if self.type == "tool_addition" else "no longer available"
        return f"The tool {_required(f'{origin}.tool.name', name)} is {state}."
