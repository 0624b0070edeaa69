"""How a request was served, as the `kvrelay` field of its answer tells it."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import Json


def _plain(value: Any) -> Any:
    """Unlike protobuf's own JSON, this keeps zeros, and keeps 64-bit counts as numbers."""
    if isinstance(value, Message):
        fields = ((field.name, field.has_presence) for field in value.DESCRIPTOR.fields)
        return {
            name: None if optional and not value.HasField(name) else _plain(getattr(value, name))
            for name, optional in fields
        }
    return value if isinstance(value, str | int | float) else list(map(_plain, value))


def describe(started: pb.Started, traces: Sequence[pb.Trace]) -> Json:
    """The first choice's trace and the seed, with every trace under `choices` if there are several."""
    plain: list[Json] = _plain(traces)
    return plain[0] | {"seed": started.seed} | ({"choices": plain} if len(plain) > 1 else {})
