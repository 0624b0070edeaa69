"""How one choice looks in a chat and in a text completion, whole and as chunks."""

import codecs
from collections.abc import Container, Sequence
from typing import ClassVar, Protocol

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import custom_tools, logprobs
from kvrelay_coordinator.api.http.fields import Json


class Shape(Protocol):
    """Spells one choice, as one of the routes has it. Its deltas must come in order, or joined into one."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # What a stream says for each choice before anything else, and what a chunk with no text says.
    opening: Json | None
    nothing: ClassVar[Json]

    def whole(self, choice: pb.Delta) -> Json: ...

    def part(self, delta: pb.Delta) -> Json: ...

    def logprobs(self, delta: pb.Delta) -> Json | None: ...


class ChatShape:
    id_prefix: ClassVar[str] = "chatcmpl-"
    whole_object: ClassVar[str] = "chat.completion"
    chunk_object: ClassVar[str] = "chat.completion.chunk"
    nothing: ClassVar[Json] = {"delta": {}}

    def __init__(self, custom_names: Container[str], first_content: str | None) -> None:
        self.opening: Json | None = {"delta": {"role": "assistant", "content": first_content}}
        self._custom_names = custom_names
        self._held: list[pb.ToolCallDelta] = []

    def whole(self, choice: pb.Delta) -> Json:
        message = {"role": "assistant", "content": None if choice.tool_calls else "", **self.part(choice)["delta"]}
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"message": message | {"refusal": None}}

    def part(self, delta: pb.Delta) -> Json:
        part: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            part["reasoning_content"] = delta.reasoning
        calls: Sequence[pb.ToolCallDelta] = delta.tool_calls
        if self._held or any(call.name in self._custom_names for call in calls):
            # A custom tool's input is still inside JSON, so the calls from there on come whole, at the end.
            self._held += calls
            calls = self._held if delta.finish_reason else ()
        if calls:
            part["tool_calls"] = self._call_parts(calls)
        return {"delta": part}

    def _call_parts(self, pieces: Sequence[pb.ToolCallDelta]) -> list[Json]:
        """One entry for each call: OpenAI's SDK takes the entries of a choice's first list for separate calls."""
        calls: dict[int, list[pb.ToolCallDelta]] = {}
        for piece in pieces:
            calls.setdefault(piece.index, []).append(piece)
        return [self._call(call[0], "".join(piece.arguments for piece in call)) for call in calls.values()]

    def _call(self, first: pb.ToolCallDelta, arguments: str) -> Json:
        if not first.id:
            return {"index": first.index, "function": {"arguments": arguments}}
        if first.name in self._custom_names:
            kind, called = "custom", {"name": first.name, "input": custom_tools.input_of(arguments)}
        else:
            kind, called = "function", {"name": first.name, "arguments": arguments}
        return {"index": first.index, "id": first.id, "type": kind, kind: called}

    def logprobs(self, delta: pb.Delta) -> Json | None:
        return {"content": list(map(logprobs.as_logprobs, delta.logprobs)), "refusal": None} if delta.logprobs else None


class TextShape:
    id_prefix: ClassVar[str] = "cmpl-"
    whole_object: ClassVar[str] = "text_completion"
    chunk_object: ClassVar[str] = "text_completion"
    opening: Json | None = None
    nothing: ClassVar[Json] = {"text": ""}

    def __init__(self, echo: str | None, n_top: int | None) -> None:
        """`echo` is the prompt's text if it is to be repeated, and `n_top` the request's `logprobs`."""
        self._echo, self._unsent_echo, self._n_top = echo, echo or "", n_top
        self._prompt_decoder, self._decoder = (codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2))
        self._prompt_characters, self._characters = 0, len(self._unsent_echo)
        self._has_prompt_logprobs = False

    def whole(self, choice: pb.Delta) -> Json:
        return self.part(choice)

    def part(self, delta: pb.Delta) -> Json:
        text, self._unsent_echo = self._unsent_echo + delta.text, ""
        return {"text": text}

    def logprobs(self, delta: pb.Delta) -> Json | None:
        prompt = [] if self._echo is None else delta.prompt_logprobs
        if self._n_top is None or not (entries := [*prompt, *delta.logprobs]):
            return None
        offsets = [self._prompt_offset(entry.chosen) for entry in prompt]
        told: Json = {
            "tokens": [_spelling(entry.chosen) for entry in entries],
            "token_logprobs": [logprobs.value(entry.chosen) for entry in entries],
            "top_logprobs": [_alternatives(entry, self._n_top) for entry in entries],
            "text_offset": offsets + [self._offset(entry.chosen) for entry in delta.logprobs],
        }
        if prompt and not self._has_prompt_logprobs:
            self._has_prompt_logprobs = True
            told["token_logprobs"][0] = told["top_logprobs"][0] = None  # nothing predicts the first token
        return told

    def _prompt_offset(self, token: pb.Logprob) -> int:
        """Where a token of the prompt starts in its text, which lacks a BOS or a space that the tokenizer added."""
        offset, text = self._prompt_characters, self._prompt_decoder.decode(token.piece)
        for form in (text, text.removeprefix(" ")):
            if self._echo and self._echo.startswith(form, offset):
                self._prompt_characters += len(form)
                break
        return offset

    def _offset(self, token: pb.Logprob) -> int:
        """The offset of the character that holds the token's first byte."""
        if token.control or not token.piece:
            return self._characters
        self._characters += len(self._decoder.decode(token.piece[:1]))
        # That byte is part of a character to come, or of the last one: it may have ended a broken one before it.
        offset = self._characters if self._decoder.getstate()[0] else self._characters - 1
        self._characters += len(self._decoder.decode(token.piece[1:]))
        return offset


def _alternatives(entry: pb.TokenLogprobs, n_top: int) -> dict[str, float]:
    """The likeliest tokens and the chosen one, as at OpenAI. Of two that are spelled alike, the likelier stays."""
    values: dict[str, float] = {}
    for other in (*entry.top[:n_top], entry.chosen):
        values.setdefault(_spelling(other), logprobs.value(other))
    return values


def _spelling(logprob: pb.Logprob) -> str:
    try:
        return logprob.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.piece)
