"""Writes a generation as a message of Anthropic's Messages API, whole or as its events."""

import json
import math
from collections.abc import AsyncGenerator, Iterator

import xxhash

from kvrelay.errors import KvrelayError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import errors
from kvrelay_coordinator.api.http.blocks import Block, Blocks
from kvrelay_coordinator.api.http.exchange import named_event
from kvrelay_coordinator.api.http.fields import Json
from kvrelay_coordinator.api.http.interlude import Interlude
from kvrelay_coordinator.api.http.parameters import Call
from kvrelay_coordinator.requests.relay import Generation

_PING = named_event({"type": "ping"})
# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageInterlude(Interlude):
    """Messages has no event for progress, and its clients take a ping before `message_start`."""

    def ping(self) -> str:
        return _PING

    def failure(self, error: KvrelayError) -> str:
        return named_event(errors.anthropic_body(error))


class MessageAnswer:
    """The answer to one request: `whole` is its body, and `events` its stream."""

    def __init__(self, call: Call, generation: Generation) -> None:
        self._call, self._started, self._blocks = call, generation.started, Blocks(generation)

    async def whole(self) -> Json:
        await self._blocks.finish(self)
        return self._message() | self._ending() | {"kvrelay": self._blocks.trace()}

    async def events(self) -> AsyncGenerator[str, None]:
        yield named_event({"type": "message_start", "message": self._message()})
        async for events in self._blocks.told_by(self):
            yield "".join(map(named_event, events))
        last = {
            "type": "message_delta",
            "delta": self._ending(),
            "usage": self._usage(),
            "kvrelay": self._blocks.trace(),
        }
        yield named_event(last) + named_event({"type": "message_stop"})

    def ping(self) -> str:
        return _PING

    def failure(self, error: KvrelayError) -> str:
        return named_event(errors.anthropic_body(error))

    def progressed(self, report: Json) -> Iterator[Json]:
        """Messages has no event for it."""
        return iter(())

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grew(self, block: Block, piece: str) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        yield _delta(block, {"type": kind, field: piece})

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": _signature(block)})
        yield {"type": "content_block_stop", "index": block.index}

    def _message(self) -> Json:
        return {
            "id": f"msg_{self._started.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._started.model,
            "content": list(map(_content, self._blocks.blocks)),
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        last, request = self._blocks.last, self._call.request
        if last.finish_reason == pb.FINISH_REASON_TOOL_CALLS:
            reason = "tool_use"
        elif last.stop_sequence:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_sequence}
        elif last.finish_reason == pb.FINISH_REASON_LENGTH:
            reason = "max_tokens" if self._blocks.n_tokens == request.max_tokens else "model_context_window_exceeded"
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        blocks = self._blocks
        # Clients take a last `input_tokens` of zero for "as in message_start", and would count the prompt twice.
        cached = min(blocks.cached_tokens, blocks.prompt_tokens - 1)
        return {
            "input_tokens": blocks.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": blocks.n_tokens,
            "output_tokens_details": {"thinking_tokens": blocks.reasoning_tokens},
        }


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _signature(block)}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}


def _signature(block: Block) -> str:
    """A hash of the text. Nothing checks it, but clients drop a thinking block that has none."""
    return xxhash.xxh3_128_hexdigest(block.text.encode()) if block.text else ""


def _input(arguments: str) -> object:
    """A call's arguments as an object, which is empty if the call is not complete."""
    try:
        return json.loads(arguments, parse_float=lambda text: float(text) if math.isfinite(float(text)) else text)
    except (ValueError, RecursionError):
        return {}
