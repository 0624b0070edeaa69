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


def convert(kind: type[T], message: Message, **values: Any) -> T:
    """Fills a dataclass from the message's fields of the same names, except those in `values`."""
    for name in kind.__annotations__.keys() - values.keys():
        value = getattr(message, name)
        values[name] = None if isinstance(value, Message) and not message.HasField(name) else _plain(value)
    return kind(**values)


def delta(message: pb.Delta) -> types.Delta:
    """Does what `convert` would, but faster, since it runs for every token."""
    return types.Delta(
        message.choice,
        list(message.tokens),
        message.text,
        message.reasoning,
        [convert(types.ToolCallDelta, call) for call in message.tool_calls],
        list(map(_token_logprobs, message.logprobs)),
        FINISH_REASONS.get(message.finish_reason, "stop") if message.finish_reason else None,
        convert(types.Trace, message.trace) if message.finish_reason else None,
        message.stop_sequence,
        message.reasoning_tokens,
        list(map(_token_logprobs, message.prompt_logprobs)),
        message.mirostat_mu if message.HasField("mirostat_mu") else None,
    )


def _token_logprobs(message: pb.TokenLogprobs) -> types.TokenLogprobs:
    return types.TokenLogprobs(_logprob(message.chosen), list(map(_logprob, message.top)))


def _logprob(message: pb.Logprob) -> types.Logprob:
    return types.Logprob(message.token, message.piece, message.logprob, message.control)


def embeddings(message: pb.EmbedResponse) -> types.Embeddings:
    vectors = [list(embedding.values) for embedding in message.embeddings]
    n_tokens = sum(embedding.n_tokens for embedding in message.embeddings)
    return types.Embeddings(message.model, vectors, message.dimensions, n_tokens)


def description(message: pb.DescribeModelResponse) -> types.ModelDescription:
    defaults = {field.name: _plain(value) for field, value in message.defaults.ListFields()}
    return convert(types.ModelDescription, message, defaults=defaults)
