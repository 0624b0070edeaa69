"""Turns messages and tools, in the shapes that OpenAI's API gives them, into a Chat message."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb

Json = Mapping[str, Any]


class ChatOptions(TypedDict, total=False):
    """A chat, and how it is to be rendered."""

    messages: Sequence[Json] | None
    tools: Sequence[Json] | None
    # "auto", "none", "required", or {"type": "function", "function": {"name": ...}}.
    tool_choice: str | Json | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Json | None
    # "none", "minimal", "low", "medium", "high", "xhigh" or "max".
    reasoning_effort: str | None
    # In tokens; -1 is no limit.
    reasoning_budget: int | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    # The names of the tools that may be called, if not all.
    allowed_tools: Sequence[str] | None


_TOOL_CHOICES = {"auto": pb.TOOL_CHOICE_AUTO, "none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}
_COPIED = (
    "parallel_tool_calls",
    "reasoning_effort",
    "reasoning_budget",
    "continue_final_message",
    "add_generation_prompt",
)


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """A value that protobuf or json will not take is the caller's mistake, and gets its field's name."""
    try:
        yield
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InvalidRequestError(f"{field} is not valid: {cause}", field=field) from None


def json_text(value: Json | str) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)


def _text(owner: Json, name: str, *, required: bool = False) -> str:
    if (value := owner.get(name)) is None and required:
        raise KeyError(name)
    if not isinstance(value, str | None):
        raise TypeError(f"{name} must be a string")
    return value or ""


def _object(value: object, name: str) -> Json:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be an object")
    return value


def _objects(value: object, name: str) -> list[Json]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence | None):
        raise TypeError(f"{name} must be a list")
    return [_object(item, f"each entry of {name}") for item in value or ()]


def _image(image: object) -> bytes:
    # Never a string: a program may pass on messages that it got as JSON, and they must not name its files.
    if isinstance(image, Path):
        try:
            return image.read_bytes()
        except OSError as error:
            raise ValueError(f"cannot read {image}: {error.strerror}") from None
    if not isinstance(image, bytes | bytearray | memoryview):
        raise TypeError("image must be bytes or a pathlib.Path: a URL goes in a part of type image_url")
    return bytes(image)


def _part(part: Json) -> pb.ContentPart:
    match kind := _text(part, "type", required=True):
        case "text" | "refusal":
            return pb.ContentPart(text=_text(part, kind, required=True))
        case "tool_reference":
            return pb.ContentPart(tool_reference=_text(part, "name", required=True))
        case "image":
            return pb.ContentPart(image=_image(part[kind]))
        case "image_url":
            url = part[kind]
            return pb.ContentPart(
                image_url=url if isinstance(url, str) else _text(_object(url, kind), "url", required=True)
            )
    raise ValueError(f"content of type {kind[:40]!r} is not supported")


def _content(content: object) -> dict[str, Any]:
    """As a ChatMessage's fields."""
    if isinstance(content, str):
        return {"content": content}
    if not isinstance(content, Sequence | None):
        raise TypeError("content must be a string or a list of parts")
    parts = [_part(part) for part in _objects(content, "content")]
    if all(part.HasField("text") for part in parts):
        return {"content": "\n".join(part.text for part in parts)}
    return {"parts": parts}


def _call(call: Json) -> pb.ToolCall:
    function = _object(call["function"], "function")
    arguments = function.get("arguments")
    return pb.ToolCall(
        id=_text(call, "id"),
        name=_text(function, "name", required=True),
        arguments="" if arguments is None else json_text(arguments),
    )


def _message(message: Json) -> pb.ChatMessage:
    for name in ("function_call", "audio"):
        if message.get(name):
            raise ValueError(f"{name} is not supported")
    # Else a misspelt key would make an empty question, and get an answer.
    if "content" not in message and message.get("role") in ("system", "developer", "user"):
        raise KeyError("content")
    return pb.ChatMessage(
        role=_text(message, "role", required=True),
        **_content(message.get("content")),
        reasoning_content=_text(message, "reasoning_content") or _text(message, "reasoning"),
        tool_calls=map(_call, _objects(message.get("tool_calls"), "tool_calls")),
        tool_call_id=_text(message, "tool_call_id"),
        name=_text(message, "name"),
    )


def _tool(tool: Json) -> pb.Tool:
    if (kind := _text(tool, "type")) not in ("", "function"):
        raise ValueError(f"tools of type {kind[:40]!r} are not supported")
    function = _object(tool.get("function") or tool, "function")
    parameters = function.get("parameters")
    return pb.Tool(
        name=_text(function, "name", required=True),
        description=_text(function, "description"),
        parameters_json="" if parameters is None else json_text(parameters),
        strict=function.get("strict") or False,
        deferred=function.get("defer_loading") or False,
    )


def chat(options: ChatOptions) -> pb.Chat:
    """Raises InvalidRequestError, with the option's name, for a value that a Chat cannot hold."""
    result = pb.Chat()
    for index, message in enumerate(options.get("messages") or ()):
        with blaming(f"messages[{index}]"):
            result.messages.append(_message(message))
    for index, tool in enumerate(options.get("tools") or ()):
        with blaming(f"tools[{index}]"):
            result.tools.append(_tool(tool))
    with blaming("tool_choice"):
        if (choice := options.get("tool_choice")) is None:
            result.tool_choice = pb.TOOL_CHOICE_AUTO
        elif not isinstance(choice, str):
            result.tool_choice = pb.TOOL_CHOICE_REQUIRED
            result.tool_name = _text(_object(choice["function"], "function"), "name")
            if not result.tool_name:
                raise ValueError("the function has no name")
        elif choice in _TOOL_CHOICES:
            result.tool_choice = _TOOL_CHOICES[choice]
        else:
            raise ValueError(f"it must be one of {', '.join(_TOOL_CHOICES)}, or name a function")
    for name in _COPIED:
        with blaming(name):
            if (value := options.get(name)) is not None:
                setattr(result, name, value)
    with blaming("allowed_tools"):
        if isinstance(allowed := options.get("allowed_tools") or (), str):
            raise TypeError("it must be a list of names")
        result.allowed_tools.extend(allowed)
    with blaming("chat_template_kwargs"):
        result.template_kwargs_json = json_text(options.get("chat_template_kwargs") or "")
    return result
