"""A chat that is being translated from another API, and where in the client's body each of its parts came from."""

from typing import Any, cast

from kvrelay import ChatOptions, _requests
from kvrelay_coordinator.api.http.fields import Fields, invalid
from kvrelay_coordinator.api.http.openai import parameters
from kvrelay_coordinator.api.http.shapes import Json
from kvrelay_coordinator.requests.relay import Relay


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


class Draft:
    def __init__(self, body: Fields) -> None:
        self._body = body
        self.messages: list[Json] = []
        self.tools: list[Json] = []
        # The SDK's chat options, but for messages and tools.
        self.options = parameters.template_options(body)
        # From the names of Relay to those of the client.
        self.names = {"reasoning_budget": parameters.budget_name(body)}
        self._tool_places: dict[str, int] = {}
        self._built_in: Fields | None = None

    def set(self, option: str, value: object, field: str) -> None:
        if value is not None:
            self.options[option], self.names[option] = value, field

    def say(self, origin: str, role: str, parts: list[Json], **more: str) -> Json:
        self.names[f"messages[{len(self.messages)}]"] = origin
        self.messages.append({"role": role, "content": parts, **more})
        return self.messages[-1]

    def reply(self, origin: str) -> Json:
        """The assistant's current message, which these APIs send as several blocks or items."""
        if self.messages and self.messages[-1]["role"] == "assistant":
            return self.messages[-1]
        return self.say(origin, "assistant", [])

    def reason(self, origin: str, text: str) -> None:
        if text:
            reply = self.reply(origin)
            reply["reasoning_content"] = "\n\n".join(filter(None, (reply.get("reasoning_content"), text)))

    def call_tool(self, origin: str, call_id: str, name: str, arguments: str | Json) -> None:
        calls = self.reply(origin).setdefault("tool_calls", [])
        field = f"messages[{len(self.messages) - 1}].tool_calls[{len(calls)}]"
        self.names |= dict.fromkeys((f"{field}.name", f"{field}.arguments"), origin)
        calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def offer(self, origin: str, name: str, description: str | None, schema: Json | None, *, replaces: bool) -> None:
        """A tool that is defined along the conversation `replaces` an earlier one of its name."""
        index = self._tool_places[name] = self._tool_places.get(name, len(self.tools)) if replaces else len(self.tools)
        self.names[f"tools[{index}]"] = origin
        self.tools[index : index + 1] = [{"name": name, "description": description, "parameters": schema}]

    def leave_out(self, tool: Fields) -> None:
        """A tool that is built into another company's models or servers. Agents list one whether it is there or not."""
        self._built_in = tool

    def _chat(self) -> dict[str, Any]:
        if self._built_in and not self.tools:
            # The request is about that tool, and the model would only pretend to use it.
            raise self._built_in.unsupported("type", "kvrelay has no built-in tools")
        if not self.messages:
            raise invalid(self.names.get("messages", "messages"), "is empty")
        return {**self.options, "messages": self.messages, "tools": self.tools}

    def call(self, schema: Json | None, schema_field: str) -> parameters.Call:
        names = self.names | {"json_schema": schema_field}
        call = parameters.call(self._body, None, self._chat() | {"json_schema": schema}, names)
        call.request.progress = False
        return call

    async def count_tokens(self, relay: Relay) -> int:
        chat, model = cast(ChatOptions, self._chat()), self._body.get("model", str)
        with parameters.renaming(self.names):
            return len((await relay.tokenize(_requests.tokenize(None, model, True, True, chat))).tokens)
