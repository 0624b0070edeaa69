"""Turns response messages into the dataclasses of the same name."""

from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf.message import Message

from kvrelay import types
from kvrelay.v1 import inference_pb2 as pb

T = TypeVar("T")

FINISH_REASONS: dict[int, types.FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


def _plain(value: Any) -> Any:
    if isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, Message):
        return convert(getattr(types, value.DESCRIPTOR.name), value)
    return dict(value) if isinstance(value, Mapping) else [_plain(item) for item in value]


def convert(kind: type[T], message: Message) -> T:
    values = {}
    for name in kind.__annotations__:
        value = getattr(message, name)
        values[name] = None if isinstance(value, Message) and not message.HasField(name) else _plain(value)
    return kind(**values)


def delta(message: pb.Delta) -> types.Delta:
    """Spelled out, since it runs for every token."""
    return types.Delta(
        message.choice,
        list(message.tokens),
        message.text,
        message.reasoning,
        [convert(types.ToolCallDelta, call) for call in message.tool_calls],
        [
            types.TokenLogprobs(_logprob(entry.chosen), [_logprob(other) for other in entry.top])
            for entry in message.logprobs
        ],
        FINISH_REASONS.get(message.finish_reason, "stop") if message.finish_reason else None,
        convert(types.Trace, message.trace) if message.finish_reason else None,
        message.stop_sequence,
        message.reasoning_tokens,
    )


def _logprob(message: pb.Logprob) -> types.Logprob:
    return types.Logprob(message.token, message.piece, message.logprob, message.control)
