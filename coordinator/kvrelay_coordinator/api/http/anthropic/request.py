"""Reads a request of Anthropic's Messages API."""

import base64

from kvrelay_coordinator.api.http.fields import Fields, invalid
from kvrelay_coordinator.api.http.openai import parameters, unsupported
from kvrelay_coordinator.api.http.shapes import Json
from kvrelay_coordinator.api.http.translation import Draft, text_part

# Claude Code starts its system prompt with such a block. It changes between requests, which would defeat the cache.
_BILLING_NOTE = "x-anthropic-billing-header:"
# What only Anthropic's servers can read or act on, in a conversation that began there.
_OPAQUE = ("redacted_thinking", "server_tool_use", "mcp_tool_use")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def call(body: Fields) -> parameters.Call:
    chat, config = draft(body), body.child("output_config")
    chat.names["stop"] = body.first("stop_sequences", "stop")
    if "format" in config:
        return chat.call(parameters.answer_schema(config, "format"), "output_config.format")
    return chat.call(parameters.answer_schema(body, "output_format"), "output_format")


def draft(body: Fields) -> Draft:
    unsupported.refuse(body, unsupported.IN_MESSAGES)
    body.require("messages", list)
    chat = Draft(body)
    system = [part for part in _parts(body.blocks("system")) if not _is_billing_note(part)]
    if any(part != text_part("") for part in system):
        chat.say("system", "system", system)
    _read_tools(chat, body)
    chat.set("reasoning_effort", body.child("output_config").get("effort", str), "output_config.effort")
    if not (messages := body.children("messages")):
        raise invalid("messages", "is empty")
    for message in messages:
        _read_message(chat, message)
    if chat.messages and chat.messages[-1]["role"] == "assistant":
        chat.set("continue_final_message", True, "messages")
    _read_thinking(chat, body)
    return chat


def _is_billing_note(part: Json) -> bool:
    return bool(part.get("text", "").startswith(_BILLING_NOTE) and "\n" not in part["text"].strip())


def _read_message(chat: Draft, message: Fields) -> None:
    if (role := message.require("role", str)) not in ("user", "assistant", "system"):
        raise message.unsupported("role")
    if "content" not in message:
        raise invalid(f"{message.path}.content", "is missing")
    config, said = message.child("output_config"), []
    chat.set("reasoning_effort", config.get("effort", str), f"{config.path}.effort")
    for block in message.blocks("content"):
        match role, block.require("type", str):
            case "assistant", "thinking":
                chat.reason(message.path, block.require("thinking", str))
            case "assistant", "tool_use":
                chat.call_tool(
                    block.path, block.require("id", str), block.require("name", str), block.require("input", dict)
                )
            case "assistant", kind if kind in _OPAQUE or kind.endswith("_tool_result"):
                pass
            case "user", "tool_result":
                # No template has a place for the flag.
                result = [text_part("Error:")] * block.flag("is_error") + _parts(block.blocks("content"))
                chat.say(block.path, "tool", result, tool_call_id=block.require("tool_use_id", str))
            case "system", "tool_addition" | "tool_removal":
                said.append(_tool_change(chat, block))
            case _:
                said += _parts([block])
    if said and role == "assistant":
        chat.reply(message.path)["content"] += said
    elif said:
        chat.say(message.path, role, said)


def _parts(blocks: list[Fields]) -> list[Json]:
    parts = []
    for block in blocks:
        match block.require("type", str):
            case "text":
                parts.append(text_part(block.require("text", str)))
            case "image":
                parts.append(_image(block.child("source")))
            case "document":
                parts += _labels(block, "title", "context") + _document(block.child("source"))
            case "search_result":
                parts += _labels(block, "title", "source") + _parts(block.blocks("content"))
            case "tool_reference":
                parts.append(text_part(f"The tool {block.require('tool_name', str)} is available."))
            case _:
                raise block.unsupported("type")
    return parts


def _labels(block: Fields, *names: str) -> list[Json]:
    return [text_part(block.require(name, str)) for name in names if name in block]


def _document(source: Fields) -> list[Json]:
    match source.require("type", str):
        case "text":
            return [text_part(source.require("data", str))]
        case "content":
            return _parts(source.blocks("content"))
    raise source.unsupported("type", "a document must be text")


def _image(source: Fields) -> Json:
    match source.require("type", str):
        case "url":
            return {"type": "image_url", "image_url": source.require("url", str)}
        case "base64":
            try:
                # The base64 command breaks its output into lines.
                data = base64.b64decode("".join(source.require("data", str).split()), validate=True)
            except ValueError as error:
                raise invalid(f"{source.path}.data", f"is not base64: {error}") from None
            return {"type": "image", "image": data}
    raise source.unsupported("type", "use base64 or url")


def _tool_change(chat: Draft, block: Fields) -> Json:
    """Said in words, since templates list tools only once, at the start."""
    tool = block.child("tool")
    if "definition" in tool:
        tool = tool.child("definition")
        _read_tool(chat, tool, replaces=True)
    state = "available" if block.raw("type") == "tool_addition" else "no longer available"
    return text_part(f"The tool {tool.require('name', str)} is {state}.")


def _read_tool(chat: Draft, tool: Fields, *, replaces: bool = False) -> None:
    if tool.get("type", str) in (None, "custom"):
        name, schema = tool.require("name", str), tool.require("input_schema", dict)
        chat.offer(tool.path, name, tool.get("description", str), schema, replaces=replaces)
    else:
        chat.leave_out(tool)


def _read_tools(chat: Draft, body: Fields) -> None:
    for tool in body.children("tools"):
        _read_tool(chat, tool)
    if "tool_choice" not in body:
        return
    choice = body.child("tool_choice")
    if (kind := choice.require("type", str)) == "tool":
        chat.options["tool_choice"] = {"function": {"name": choice.require("name", str)}}
    elif kind in _TOOL_CHOICES:
        chat.options["tool_choice"] = _TOOL_CHOICES[kind]
    else:
        raise choice.unsupported("type", "use auto, any, tool or none")
    chat.options["parallel_tool_calls"] = not choice.flag("disable_parallel_tool_use")


def _read_thinking(chat: Draft, body: Fields) -> None:
    """A request that does not ask for thinking gets none, since its client expects text in the first block."""
    thinking = body.child("thinking")
    match thinking.require("type", str) if "thinking" in body else None:
        case "enabled":
            chat.set("reasoning_budget", thinking.integer("budget_tokens"), "thinking.budget_tokens")
            usual = None if chat.options["reasoning_budget"] else "high"
        case "adaptive":
            usual = "high"
        case "disabled":
            chat.options["reasoning_effort"] = usual = None
            chat.options["reasoning_budget"] = 0
        case None:
            usual = None if chat.options["reasoning_budget"] else "none"
        case _:
            raise thinking.unsupported("type", "use enabled, adaptive or disabled")
    chat.options["reasoning_effort"] = chat.options["reasoning_effort"] or usual
