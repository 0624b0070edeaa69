"""A chat that is being translated from one of the APIs, and where in the client's body each of its parts came from."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import Body, Int32, Json, ObjectText, invalid, named, not_supported
from kvrelay_coordinator.api.http.parameters import Call, Parameters

# A piece of a message's content: text, or anything else.
Part = str | pb.ContentPart

_TOOL_CHOICES = {"auto": pb.TOOL_CHOICE_AUTO, "none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}


def left_out(what: str) -> str:
    """The line that stands for a block of a tool's result that no model here can read."""
    return f"[{what} was left out: this model cannot read it.]"


class _ChatOptions(Body):
    """What every API's chats may have, beyond that API's own fields."""

    model: str = ""
    chat_template_kwargs: ObjectText = ""
    add_generation_prompt: bool = True
    reasoning_effort: str = ""
    reasoning_budget: Int32 | None = named(
        "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"
    )


@dataclass
class Turn:
    """A message that may still grow."""

    role: str
    parts: list[Part] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[pb.ToolCall] = field(default_factory=list)
    call_id: str = ""
    name: str = ""

    def add_to(self, chat: pb.Chat) -> None:
        message = chat.messages.add(role=self.role, tool_calls=self.calls, tool_call_id=self.call_id, name=self.name)
        message.reasoning_content = "\n\n".join(self.reasoning)
        if len(texts := [part for part in self.parts if isinstance(part, str)]) == len(self.parts):
            message.content = "\n".join(texts)
        else:
            message.parts.extend(pb.ContentPart(text=part) if isinstance(part, str) else part for part in self.parts)


class Translation:
    """Collects a conversation's turns and tools. An `origin` is the place in the client's body that they came from."""

    def __init__(self, values: Json) -> None:
        self._values, options = values, _ChatOptions.read(values)
        self._model = options.model
        self.turns: list[Turn] = []
        self._tools: list[pb.Tool] = []
        self._tool_places: dict[str, int] = {}
        self._built_in: tuple[str, str] | None = None
        self._has_built_in_search = False
        self._allowed: Collection[str] | None = None
        self._opens_turn = options.add_generation_prompt
        # The names of the tools that take free text.
        self.custom_tools: set[str] = set()
        # The chat without its messages and tools.
        self.options = pb.Chat(
            tool_choice=pb.TOOL_CHOICE_AUTO,
            template_kwargs_json=options.chat_template_kwargs,
            reasoning_effort=options.reasoning_effort,
            reasoning_budget=options.reasoning_budget,
        )
        # From the relay's names for fields to the client's.
        self.names = _ChatOptions.names_in(values)

    def set(self, option: str, value: object, origin: str) -> None:
        """Sets a field of the chat, unless the value is None."""
        if value is not None:
            setattr(self.options, option, value)
            self.names[option] = origin

    def choose_tools(self, mode: str | None) -> None:
        if mode is not None and mode not in _TOOL_CHOICES:
            raise invalid("tool_choice", f"must be one of {', '.join(_TOOL_CHOICES)}, or name a function")
        self.options.tool_choice = _TOOL_CHOICES[mode or "auto"]

    def require_tool(self, name: str) -> None:
        if not name:
            raise invalid("tool_choice", "names no function")
        self.options.tool_choice, self.options.tool_name = pb.TOOL_CHOICE_REQUIRED, name

    def allow_tools(self, mode: str | None, names: Collection[str]) -> None:
        """Lets only these tools be called. The others stay in the prompt, so that its cached state still serves."""
        self.choose_tools(mode)
        self._allowed = names

    def say(self, origin: str, turn: Turn) -> Turn:
        self.names[f"messages[{len(self.turns)}]"] = origin
        self.turns.append(turn)
        return turn

    def reply(self, origin: str) -> Turn:
        """The assistant's current turn, which Messages and Responses send as several blocks or items."""
        if self.turns and self.turns[-1].role == "assistant":
            return self.turns[-1]
        return self.say(origin, Turn("assistant"))

    def reason(self, origin: str, text: str) -> None:
        if text:
            self.reply(origin).reasoning.append(text)

    def call_tool(self, origin: str, call_id: str, name: str, arguments: str) -> None:
        calls = self.reply(origin).calls
        ours = f"messages[{len(self.turns) - 1}].tool_calls[{len(calls)}]"
        self.names |= dict.fromkeys((f"{ours}.name", f"{ours}.arguments"), origin)
        calls.append(pb.ToolCall(id=call_id, name=name, arguments=arguments))

    def offer(self, origin: str, tool: pb.Tool, *, is_custom: bool = False, replaces: bool = False) -> None:
        """Lists a tool at the start, unless it is deferred. With `replaces`, an earlier one of its name goes."""
        end = len(self._tools)
        self._place(origin, tool, self._tool_places.get(tool.name, end) if replaces else end, is_custom=is_custom)

    def add(self, origin: str, tool: pb.Tool, *, is_custom: bool = False) -> pb.ContentPart:
        """Defines a tool along the conversation, and returns the part that shows it there.

        The prompt before that part stays as it was, unless the tool replaces one of its name that is listed already.
        """
        index = self._tool_places.get(tool.name, len(self._tools))
        tool.deferred = index == len(self._tools) or self._tools[index].deferred
        self._place(origin, tool, index, is_custom=is_custom)
        return pb.ContentPart(tool_reference=tool.name)

    def _place(self, origin: str, tool: pb.Tool, index: int, *, is_custom: bool) -> None:
        self._tool_places[tool.name] = index
        self.names[f"tools[{index}]"] = origin
        self._tools[index : index + 1] = [tool]
        (self.custom_tools.add if is_custom else self.custom_tools.discard)(tool.name)

    def leave_out(self, origin: str, kind: str) -> None:
        """Skips a tool that is built into another company's servers. Agents list one whether it is there or not."""
        self._built_in = (f"{origin}.type", kind)
        self._has_built_in_search |= kind.startswith("tool_search")

    def _prompt(self) -> pb.Prompt:
        if self._built_in and not self._tools:
            # The request is about that tool, and the model would only pretend to use it.
            raise not_supported(*self._built_in, "kvrelay has no built-in tools")
        if not self.turns:
            raise invalid(self.names.get("messages", "messages"), "is empty")
        prompt = pb.Prompt(chat=self.options)
        prompt.chat.tools.extend(self._tools)
        # vLLM's clients turn it off for a message that is to be continued, where it means nothing.
        if not (self._opens_turn or self.options.continue_final_message):
            prompt.chat.add_generation_prompt = False
        if self._allowed is not None:
            self._narrow(prompt.chat, self._allowed)
        self._list_unreachable(prompt.chat)
        for turn in self.turns:
            turn.add_to(prompt.chat)
        return prompt

    def _narrow(self, chat: pb.Chat, allowed: Collection[str]) -> None:
        chat.allowed_tools.extend(name for name in self._tool_places if name in allowed)
        if not chat.allowed_tools:
            if chat.tool_choice == pb.TOOL_CHOICE_REQUIRED:
                raise invalid("tool_choice", "requires a call, but allows none of the tools")
            chat.tool_choice = pb.TOOL_CHOICE_NONE

    def _list_unreachable(self, chat: pb.Chat) -> None:
        """Lists the deferred tools that the request asks for by name, or that no search of the client could find."""
        parts = (part for turn in self.turns for part in turn.parts)
        referenced = {part.tool_reference for part in parts if not isinstance(part, str)}
        hidden = [tool for tool in chat.tools if tool.deferred and tool.name not in referenced]
        can_search = len(hidden) < len(chat.tools) and not self._has_built_in_search
        wanted = {chat.tool_name, *chat.allowed_tools}
        for tool in hidden:
            tool.deferred = can_search and tool.name not in wanted

    def call(self, parameters: type[Parameters]) -> Call:
        """The request to answer the chat, with the rest of the body read as `parameters`."""
        made = parameters.call(self._values, [self._prompt()], self.names)
        return dataclasses.replace(made, custom_tools=self.custom_tools)

    def tokenizing(self) -> pb.TokenizeRequest:
        """The request for the chat's tokens."""
        return pb.TokenizeRequest(model=self._model, prompt=self._prompt())
