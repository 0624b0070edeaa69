"""Reads a request of Anthropic's Messages API."""

from typing import Literal

from kvrelay_coordinator.api.http import unsupported
from kvrelay_coordinator.api.http.anthropic.content import (
    Block,
    OwnTool,
    Thinking,
    Tool,
    ToolChange,
    ToolResult,
    ToolUse,
    parts_of,
)
from kvrelay_coordinator.api.http.fields import (
    Body,
    Content,
    Int32,
    Json,
    Model,
    Objects,
    empty,
    invalid,
    named,
    placed,
)
from kvrelay_coordinator.api.http.parameters import AnswerFormat, Call, Constraints, Parameters, Stops
from kvrelay_coordinator.api.http.translation import Part, Translation, Turn

# Claude Code starts its system prompt with such a block. It changes between requests, which would defeat the cache.
_BILLING_NOTE = "x-anthropic-billing-header:"
# What only Anthropic's servers can read or act on, in a conversation that began there.
_OPAQUE = ("redacted_thinking", "server_tool_use", "mcp_tool_use")


class _Effort(Model):
    effort: str | None = None


class _Format(Model):
    format: AnswerFormat | None = None


class _Message(Model):
    role: Literal["user", "assistant", "system"]
    content: Content[Block]
    output_config: _Effort = _Effort.model_construct()


class _ToolChoice(Model):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Model):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Int32 | None = None


class _Conversation(Body):
    messages: Objects[_Message]
    system: Content[Block] = empty()
    tools: Objects[Tool] = empty()
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Effort = _Effort.model_construct()


class _Parameters(Parameters):
    stop: Stops = named("stop_sequences", "stop", default=[])
    output_config: _Format = _Format.model_construct()
    output_format: AnswerFormat | None = None

    def constraints(self) -> Constraints:
        field = "output_config.format" if self.output_config.format else "output_format"
        form = self.output_config.format or self.output_format
        return (form.constraints(field, always_strict=True) if form else {}) | super().constraints()


def call(values: Json) -> Call:
    made = translate(values).call(_Parameters)
    made.request.progress = False
    return made


def translate(values: Json) -> Translation:
    """Reads the conversation and its tools."""
    unsupported.refuse(values, unsupported.IN_MESSAGES)
    body, chat = _Conversation.read(values), Translation(values)
    system = [part for part in parts_of("system", body.system) if not _is_billing_note(part)]
    if any(part != "" for part in system):
        chat.say("system", Turn("system", system))
    for origin, tool in placed("tools", body.tools):
        if isinstance(tool, OwnTool):
            chat.offer(origin, tool.message())
        else:
            chat.leave_out(origin, tool.type)
    if choice := body.tool_choice:
        if choice.type == "tool":
            chat.require_tool(choice.name)
        else:
            chat.choose_tools("required" if choice.type == "any" else choice.type)
        chat.options.parallel_tool_calls = not choice.disable_parallel_tool_use
    chat.set("reasoning_effort", body.output_config.effort, "output_config.effort")
    if not body.messages:
        raise invalid("messages", "is empty")
    for origin, message in placed("messages", body.messages):
        _read_message(chat, origin, message)
    if chat.turns and chat.turns[-1].role == "assistant" and not chat.turns[-1].calls:
        chat.set("continue_final_message", True, "messages")
    _read_thinking(chat, body.thinking)
    return chat


def _is_billing_note(part: Part) -> bool:
    return isinstance(part, str) and part.startswith(_BILLING_NOTE) and "\n" not in part.strip()


def _read_message(chat: Translation, origin: str, message: _Message) -> None:
    chat.set("reasoning_effort", message.output_config.effort, f"{origin}.output_config.effort")
    said: list[Part] = []
    # A client may put a file that a tool read beside the tool's result.
    has_result = any(isinstance(block, ToolResult) for block in message.content)
    for place, block in placed(f"{origin}.content", message.content):
        match message.role, block:
            case "assistant", Thinking(thinking=text):
                chat.reason(origin, text)
            case "assistant", ToolUse(id=call_id, name=name, input=arguments):
                chat.call_tool(place, call_id, name, arguments)
            case "assistant", _ if block.type in _OPAQUE or block.type.endswith("_tool_result"):
                pass
            case "user", ToolResult() as result:
                chat.say(place, Turn("tool", result.result(place), call_id=result.tool_use_id))
            case "system", ToolChange() as change:
                said.append(change.apply(chat, place))
            case _:
                said += block.in_result(place) if has_result else block.parts(place)
    if said and message.role == "assistant":
        chat.reply(origin).parts += said
    elif said:
        chat.say(origin, Turn(message.role, said))


def _read_thinking(chat: Translation, thinking: _Thinking | None) -> None:
    """Sets effort and budget. A request that does not ask for thinking gets none: its client expects text first."""
    options = chat.options
    if thinking is None:
        usual = "" if options.reasoning_budget else "none"
    elif thinking.type == "enabled":
        chat.set("reasoning_budget", thinking.budget_tokens, "thinking.budget_tokens")
        usual = "" if options.reasoning_budget else "high"
    elif thinking.type in ("disabled", "between_tools"):
        options.reasoning_effort, options.reasoning_budget, usual = "", 0, ""
    else:
        usual = "high"
    options.reasoning_effort = options.reasoning_effort or usual
