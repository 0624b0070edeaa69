"""Reads a request of OpenAI's Responses API. Nothing is stored, so each request brings its whole conversation."""

import base64
from dataclasses import dataclass

from kvrelay_coordinator.api.http.fields import Fields, invalid, typed
from kvrelay_coordinator.api.http.openai import parameters, unsupported
from kvrelay_coordinator.api.http.shapes import Json
from kvrelay_coordinator.api.http.translation import Draft, text_part

# A custom tool takes free text. To the model it is a function with this one parameter.
CUSTOM_PARAMETER = "input"
_SEAL = "kvrelay:"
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


@dataclass(frozen=True)
class ToolName:
    """A tool as its client knows it."""

    name: str
    namespace: str | None
    is_custom: bool

    @property
    def for_model(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


def sealed(reasoning: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. It is no secret: they got the text too."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


class ResponseRequest:
    def __init__(self, body: Fields) -> None:
        unsupported.refuse(body, unsupported.IN_RESPONSES)
        self.body, self.draft = body, Draft(body)
        # By the name that the model uses.
        self.tools: dict[str, ToolName] = {}
        chat, reasoning = self.draft, body.child("reasoning")
        chat.names |= {"messages": "input", "max_tokens": body.first("max_output_tokens", "max_tokens")}
        chat.set("reasoning_effort", reasoning.get("effort", str), "reasoning.effort")
        chat.options["parallel_tool_calls"] = body.get("parallel_tool_calls", bool)
        self.summarizes = reasoning.get("summary", str) not in (None, "none")
        include = [typed(name, str, "include") for name in body.get("include", list) or []]
        if "message.output_text.logprobs" in include:
            raise invalid("include", "cannot have logprobs: use /v1/chat/completions")
        self.seals = "reasoning.encrypted_content" in include
        self._allowed = self._read_tool_choice()
        self._read_tools(body)
        self._read_input()

    def call(self) -> parameters.Call:
        return self.draft.call(parameters.answer_schema(self.body.child("text"), "format"), "text.format")

    def _read_tool_choice(self) -> set[str] | None:
        """The tools that it allows, if not all."""
        options = self.draft.options
        if not isinstance(self.body.raw("tool_choice"), dict):
            options["tool_choice"] = self.body.get("tool_choice", str)
            return None
        choice = self.body.child("tool_choice")
        match choice.require("type", str):
            case "function" | "custom":
                options["tool_choice"] = {"function": {"name": _named(choice).for_model}}
                return None
            case "allowed_tools":
                options["tool_choice"] = choice.get("mode", str)
                return {_named(tool).for_model for tool in choice.children("tools") if "name" in tool}
        raise choice.unsupported("type", "kvrelay has no built-in tools")

    def _read_tools(self, owner: Fields, namespace: str | None = None) -> None:
        for tool in owner.children("tools"):
            kind = tool.require("type", str)
            if kind == "namespace" and namespace is None:
                self._read_tools(tool, tool.require("name", str))
            elif kind in ("function", "custom"):
                self._offer(tool, ToolName(tool.require("name", str), namespace, kind == "custom"))
            else:
                self.draft.leave_out(tool)

    def _offer(self, tool: Fields, name: ToolName) -> None:
        if self._allowed is None or not self._allowed.isdisjoint((name.for_model, name.namespace)):
            schema = _custom_schema(tool.child("format")) if name.is_custom else tool.get("parameters", dict)
            is_late = tool.path.startswith("input")
            self.draft.offer(tool.path, name.for_model, tool.get("description", str), schema, replaces=is_late)
            self.tools[name.for_model] = name

    def _read_input(self) -> None:
        body, chat = self.body, self.draft
        if instructions := body.get("instructions", str):
            chat.say("instructions", "system", [text_part(instructions)])
        if isinstance(text := body.raw("input"), str):
            chat.say("input", "user", [text_part(text)])
        elif "input" not in body and not instructions:
            raise invalid("input", "is missing" + ": messages go to /v1/chat/completions" * ("messages" in body))
        else:
            for item in body.children("input"):
                self._read_item(item)

    def _read_item(self, item: Fields) -> None:
        chat = self.draft
        match item.get("type", str) or "message":
            case "message":
                self._read_message(item)
            case "reasoning":
                chat.reason(item.path, _reasoning(item))
            case "function_call":
                chat.call_tool(
                    item.path, item.require("call_id", str), _named(item).for_model, item.require("arguments", str)
                )
            case "custom_tool_call":
                arguments = {CUSTOM_PARAMETER: item.require("input", str)}
                chat.call_tool(item.path, item.require("call_id", str), _named(item).for_model, arguments)
            case "function_call_output" | "custom_tool_call_output":
                chat.say(item.path, "tool", _parts(item, "output"), tool_call_id=item.require("call_id", str))
            case "additional_tools" | "tool_search_output":
                self._read_tools(item)
            case "item_reference":
                raise item.unsupported("type", "nothing is stored, so send the item itself, and set store to false")
            case kind if kind not in _HOSTED:
                raise item.unsupported("type")

    def _read_message(self, item: Fields) -> None:
        role, parts = item.require("role", str), _parts(item, "content")
        if role == "assistant":
            self.draft.reply(item.path)["content"] += parts
        elif role in ("user", "system", "developer"):
            self.draft.say(item.path, role, parts)
        else:
            raise item.unsupported("role")


def _named(owner: Fields) -> ToolName:
    return ToolName(owner.require("name", str), owner.get("namespace", str), is_custom=False)


def _custom_schema(form: Fields) -> Json:
    value = {"type": "string", "description": "The tool's whole input, as raw text."}
    if form.get("type", str) == "grammar":
        syntax, definition = form.require("syntax", str), form.require("definition", str)
        value["description"] += f" It must match this {syntax} grammar:\n{definition}"
        # A Lark grammar cannot be enforced inside the string of a call, whose escapes depend on the model.
        if syntax == "regex":
            value["pattern"] = f"^(?:{definition.removeprefix('^')})$"
    return {"type": "object", "properties": {CUSTOM_PARAMETER: value}, "required": [CUSTOM_PARAMETER]}


def _parts(item: Fields, name: str) -> list[Json]:
    if name not in item:
        raise invalid(f"{item.path}.{name}", "is missing")
    return list(map(_part, item.blocks(name)))


def _part(block: Fields) -> Json:
    match block.require("type", str):
        case "input_text" | "output_text" | "text":
            return text_part(block.require("text", str))
        case "refusal":
            return text_part(block.require("refusal", str))
        case "input_image":
            return {"type": "image_url", "image_url": block.require("image_url", str)}
    raise block.unsupported("type")


def _reasoning(item: Fields) -> str:
    if content := item.children("content"):
        return "".join(part.require("text", str) for part in content)
    if (seal := item.get("encrypted_content", str) or "").startswith(_SEAL):
        try:
            return base64.b64decode(seal.removeprefix(_SEAL), validate=True).decode()
        except ValueError:
            raise invalid(f"{item.path}.encrypted_content", "is damaged") from None
    return "\n\n".join(part.require("text", str) for part in item.children("summary"))
