"""Reads a request for a chat completion."""

from kvrelay_coordinator.api.http import unsupported
from kvrelay_coordinator.api.http.fields import (
    Body,
    Int32,
    Json,
    Objects,
    empty,
    invalid,
    placed,
)
from kvrelay_coordinator.api.http.openai.messages import Message, Tool, ToolChoice
from kvrelay_coordinator.api.http.parameters import Call, Parameters
from kvrelay_coordinator.api.http.translation import Translation, Turn


class _Chat(Body):
    blamed_whole = r"(messages|tools)\[\d+\]|tool_choice"

    messages: Objects[Message]
    tools: Objects[Tool] = empty()
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    tool_choice: ToolChoice | None = None


class _Logprobs(Body):
    logprobs: bool = False
    top_logprobs: Int32 = 0


def translate(values: Json, *, prefill_assistant: bool = False) -> Translation:
    """Reads the conversation and its tools. With `prefill_assistant`, a last message of the assistant is continued."""
    unsupported.refuse(values, unsupported.IN_CHATS)
    mode = values["tool_choice"] if isinstance(values.get("tool_choice"), str) else None
    body, chat = _Chat.read(values if mode is None else values | {"tool_choice": None}), Translation(values)
    entries: list[tuple[str, Message | Tool]] = [*placed("messages", body.messages), *placed("tools", body.tools)]
    for origin, entry in entries:
        try:
            entry.add_to(chat)
        except ValueError as error:
            raise invalid(origin, str(error)) from None
    chat.choose_tools(mode)
    if body.tool_choice:
        body.tool_choice.apply(chat)
    chat.set("parallel_tool_calls", body.parallel_tool_calls, "parallel_tool_calls")
    if body.continue_final_message is None and prefill_assistant and values.get("add_generation_prompt") is not False:
        chat.set("continue_final_message", _ends_with_prefill(chat.turns), "messages")
    else:
        chat.options.continue_final_message = bool(body.continue_final_message)
    return chat


def _ends_with_prefill(turns: list[Turn]) -> bool:
    if len(turns) < 2 or turns[-1].role != "assistant" or turns[-1].calls:
        return False
    if turns[-2].role == "assistant":
        raise invalid("messages", "ends with two messages of the assistant, and only one can be continued")
    return True


def call(values: Json, *, prefill_assistant: bool = False) -> Call:
    asked, chat = _Logprobs.read(values), translate(values, prefill_assistant=prefill_assistant)
    if asked.top_logprobs and not asked.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    if asked.logprobs:
        chat.names["logprobs"] = "top_logprobs"
    made = chat.call(Parameters)
    if asked.logprobs:
        made.request.logprobs = asked.top_logprobs or made.request.logprobs
    return made
