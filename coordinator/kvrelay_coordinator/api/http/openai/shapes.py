"""How one choice looks in a chat and in a text completion, whole and as chunks."""

import codecs
from collections.abc import Sequence
from typing import ClassVar, Protocol

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import Json

# JSON has no infinity. This is what OpenAI writes for a token that cannot occur.
_LEAST_LOGPROB = -9999.0


class Shape(Protocol):
    """Spells one choice, as one of the routes has it. `whole` takes all its deltas, joined."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # What a stream says for each choice before anything else, and what a chunk with no text says.
    opening: ClassVar[Json | None]
    nothing: ClassVar[Json]

    def whole(self, choice: pb.Delta) -> Json: ...

    def part(self, delta: pb.Delta) -> Json: ...

    def logprobs(self, entries: Sequence[pb.TokenLogprobs]) -> Json:
        """Takes the choice's tokens in order."""


def _value(logprob: pb.Logprob) -> float:
    return logprob.logprob if logprob.logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


class ChatShape:
    id_prefix: ClassVar[str] = "chatcmpl-"
    whole_object: ClassVar[str] = "chat.completion"
    chunk_object: ClassVar[str] = "chat.completion.chunk"
    opening: ClassVar[Json | None] = {"delta": {"role": "assistant", "content": ""}}
    nothing: ClassVar[Json] = {"delta": {}}

    def whole(self, choice: pb.Delta) -> Json:
        message = {"role": "assistant", "content": None if choice.tool_calls else "", **self.part(choice)["delta"]}
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"message": message | {"refusal": None}}

    def part(self, delta: pb.Delta) -> Json:
        part: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            part["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            part["tool_calls"] = _call_parts(delta.tool_calls)
        return {"delta": part}

    def logprobs(self, entries: Sequence[pb.TokenLogprobs]) -> Json:
        content = [_entry(entry.chosen) | {"top_logprobs": list(map(_entry, entry.top))} for entry in entries]
        return {"content": content, "refusal": None}


def _call_parts(calls: Sequence[pb.ToolCallDelta]) -> list[Json]:
    """One entry for each call: OpenAI's SDK takes the entries of a choice's first list for separate calls."""
    parts: dict[int, Json] = {}
    for call in calls:
        part = parts.setdefault(call.index, {"index": call.index, "function": {"arguments": []}})
        if call.id:
            part |= {"id": call.id, "type": "function"}
            part["function"]["name"] = call.name
        part["function"]["arguments"].append(call.arguments)
    for part in parts.values():
        part["function"]["arguments"] = "".join(part["function"]["arguments"])
    return list(parts.values())


def _entry(logprob: pb.Logprob) -> Json:
    return {
        "id": logprob.token,
        "token": logprob.piece.decode(errors="backslashreplace"),
        "logprob": _value(logprob),
        "bytes": [] if logprob.control else list(logprob.piece),
    }


class TextShape:
    id_prefix: ClassVar[str] = "cmpl-"
    whole_object: ClassVar[str] = "text_completion"
    chunk_object: ClassVar[str] = "text_completion"
    opening: ClassVar[Json | None] = None
    nothing: ClassVar[Json] = {"text": ""}

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = 0

    def whole(self, choice: pb.Delta) -> Json:
        return {"text": choice.text}

    def part(self, delta: pb.Delta) -> Json:
        return {"text": delta.text}

    def logprobs(self, entries: Sequence[pb.TokenLogprobs]) -> Json:
        return {
            "tokens": [_spelling(entry.chosen) for entry in entries],
            "token_logprobs": [_value(entry.chosen) for entry in entries],
            "top_logprobs": [_alternatives(entry) for entry in entries],
            "text_offset": [self._offset(entry.chosen) for entry in entries],
        }

    def _offset(self, token: pb.Logprob) -> int:
        """The offset of the character that holds the token's first byte."""
        if token.control or not token.piece:
            return self._characters
        self._characters += len(self._decoder.decode(token.piece[:1]))
        # That byte is part of a character to come, or of the last one: it may have ended a broken one before it.
        offset = self._characters if self._decoder.getstate()[0] else self._characters - 1
        self._characters += len(self._decoder.decode(token.piece[1:]))
        return offset


def _alternatives(entry: pb.TokenLogprobs) -> dict[str, float]:
    """The likeliest tokens and the chosen one, as at OpenAI. Of two that are spelled alike, the likelier stays."""
    values: dict[str, float] = {}
    for other in (*entry.top, entry.chosen):
        values.setdefault(_spelling(other), _value(other))
    return values


def _spelling(logprob: pb.Logprob) -> str:
    try:
        return logprob.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.piece)
