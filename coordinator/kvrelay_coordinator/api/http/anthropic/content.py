"""The blocks of a message's content, and the tools, as Anthropic's Messages API has them."""

import base64

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import (
    Content,
    Flag,
    JsonText,
    Model,
    ObjectText,
    Typed,
    empty,
    invalid,
    not_supported,
    placed,
)
from kvrelay_coordinator.api.http.translation import Part, Translation, left_out

_NAMES = {"document": "A PDF or other document", "image": "An image"}


class Tool(Typed):
    """A tool that is built into Anthropic's models or servers, unless it is the client's own."""

    type: str = ""
    name: str | None = None


class OwnTool(Tool):
    kinds = (None, "custom")
    name: str
    description: str = ""
    input_schema: ObjectText
    strict: Flag = False
    defer_loading: Flag = False

    def message(self) -> pb.Tool:
        return pb.Tool(
            name=self.name,
            description=self.description,
            parameters_json=self.input_schema,
            strict=self.strict,
            deferred=self.defer_loading,
        )


class Block(Typed):
    """A block of a message."""

    type: str

    def parts(self, origin: str) -> list[Part]:
        """What the model is shown of it."""
        raise not_supported(f"{origin}.type", self.type)

    def in_result(self, origin: str) -> list[Part]:
        """As `parts`, but never an error: an agent would send the same result again with every turn."""
        try:
            return self.parts(origin)
        except InvalidRequestError:
            return [left_out(_NAMES.get(self.type, f"A block of type {self.type[:40]}"))]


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
        return [pb.ContentPart(tool_reference=self.tool_name)]


class Thinking(Block):
    kinds = ("thinking",)
    thinking: str


class ToolUse(Block):
    kinds = ("tool_use",)
    id: str
    name: str
    # A client may keep the text of a call that was cut off.
    input: JsonText = ""


class ToolResult(Block):
    kinds = ("tool_result",)
    tool_use_id: str
    is_error: bool = False
    status: object = None
    content: Content[Block] = empty()

    def result(self, origin: str) -> list[Part]:
        parts = [part for place, block in placed(f"{origin}.content", self.content) for part in block.in_result(place)]
        # No template has a place for the flag.
        return ["Error:", *parts] if self.is_error or self.status == "failed" else parts


class _ChangedTool(Model):
    name: str | None = None
    definition: Tool | None = None


class ToolChange(Block):
    kinds = ("tool_addition", "tool_removal")
    tool: _ChangedTool

    def apply(self, chat: Translation, origin: str) -> Part:
        """Returns what tells the model of the change."""
        definition, origin = self.tool.definition, f"{origin}.tool"
        if isinstance(definition, OwnTool) and self.type == "tool_addition":
            return chat.add(f"{origin}.definition", definition.message())
        if definition and not isinstance(definition, OwnTool):
            chat.leave_out(f"{origin}.definition", definition.type)
        name = _required(f"{origin}.name", definition.name if definition else self.tool.name)
        if self.type == "tool_addition":
            return pb.ContentPart(tool_reference=name)
        return f"The tool {name} is no longer available."
