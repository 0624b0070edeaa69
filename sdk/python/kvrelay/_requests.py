"""Turns the SDK's arguments into request messages. Messages and tools have the shapes that OpenAI's API gives them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb

Json = Mapping[str, Any]
Prompt = str | Sequence[int]
Prompts = Prompt | Sequence[Prompt]


class ChatOptions(TypedDict, total=False):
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


class GenerateOptions(ChatOptions, total=False):
    """None is the same as leaving an option out."""

    model: str | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_penalty: float | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    n: int | None
    json_schema: Json | str | None
    grammar: str | None
    regex: str | None
    cache_salt: str | None
    decode_worker: str | None
    prefill_worker: str | None
    window: int | None
    keep: int | None


_TOOL_CHOICES = {"auto": pb.TOOL_CHOICE_AUTO, "none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}
_CONSTRAINTS = ("json_schema", "grammar", "regex")
_WINDOW = {"window": "size", "keep": "keep"}


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """A value that protobuf or json will not take is the caller's mistake, and gets its field's name."""
    try:
        yield
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InvalidRequestError(f"{field} is not valid: {cause}", field=field) from None


def _json_text(value: Json | str) -> str:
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
    # Never a string: HTTP bodies come through here too, and must not name a file of the coordinator.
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
        arguments="" if arguments is None else _json_text(arguments),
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
        parameters_json="" if parameters is None else _json_text(parameters),
    )


def chat(options: ChatOptions) -> pb.Chat:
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
    for name in ("parallel_tool_calls", "reasoning_effort", "reasoning_budget", "continue_final_message"):
        with blaming(name):
            if (value := options.get(name)) is not None:
                setattr(result, name, value)
    with blaming("chat_template_kwargs"):
        result.template_kwargs_json = _json_text(options.get("chat_template_kwargs") or "")
    return result


def prompts(prompt: Prompts | None, options: ChatOptions) -> list[pb.Prompt]:
    if (prompt is None) == (options.get("messages") is None):
        raise InvalidRequestError("give either a prompt or messages", field="prompt")
    if prompt is None:
        return [pb.Prompt(chat=chat(options))]
    for name in ChatOptions.__annotations__:
        if options.get(name):
            raise InvalidRequestError(f"{name} needs messages, not a prompt", field=name)
    with blaming("prompt"):
        items: Sequence[Any] = prompt
        if isinstance(prompt, bytes) or any(isinstance(item, Mapping) for item in items[:1]):
            raise TypeError("it must be text or token ids; pass a chat as messages=")
        if isinstance(prompt, str) or not len(items) or not hasattr(items[0], "__len__"):
            items = [prompt]
        return [
            pb.Prompt(text=item) if isinstance(item, str) else pb.Prompt(tokens=pb.TokenIds(ids=item)) for item in items
        ]


def check_names(options: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    if unknown := options.keys() - known.keys():
        raise TypeError(f"unknown option {min(unknown)!r}")


def generate(prompt: Prompts | None, options: GenerateOptions) -> pb.GenerateRequest:
    check_names(options, GenerateOptions.__annotations__)
    request = pb.GenerateRequest(prompts=prompts(prompt, options))
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if len(constraints := [name for name in _CONSTRAINTS if name in given]) > 1:
        raise InvalidRequestError(f"give only one of {' and '.join(constraints)}", field=constraints[1])
    for name, value in given.items():
        with blaming(name):
            if name in _CONSTRAINTS:
                setattr(request.constraint, name, _json_text(value))
            elif name in pb.Sampling.DESCRIPTOR.fields_by_name:
                request.sampling.MergeFrom(pb.Sampling(**{name: value}))
            elif name in _WINDOW:
                setattr(request.window, _WINDOW[name], value)
            elif name == "stop":
                request.stop.extend([value] if isinstance(value, str) else value)
            elif name not in ChatOptions.__annotations__:
                setattr(request, name, value)
    return request


def tokenize(
    text: str | None, model: str | None, add_special: bool, parse_special: bool, options: ChatOptions
) -> pb.TokenizeRequest:
    check_names(options, ChatOptions.__annotations__)
    prompt = prompts(text, options)[0]
    request = pb.TokenizeRequest(prompt=prompt, add_special=add_special, parse_special=parse_special)
    with blaming("model"):
        request.model = model or ""
    return request


def detokenize(tokens: Sequence[int], model: str | None) -> pb.DetokenizeRequest:
    with blaming("tokens"):
        request = pb.DetokenizeRequest(tokens=tokens)
    with blaming("model"):
        request.model = model or ""
    return request


def save_state(prompt: Prompt | None, model: str | None, salt: str | None, options: ChatOptions) -> pb.SaveStateRequest:
    check_names(options, ChatOptions.__annotations__)
    if len(given := prompts(prompt, options)) > 1:
        raise InvalidRequestError("a state file holds one prompt", field="prompt")
    return pb.SaveStateRequest(model=model or "", prompt=given[0], cache_salt=salt or "")
