"""Reads prompts that are not chats: text, token ids, or a list of either."""

from typing import Any

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import Array, Body, Int32, Json, invalid
from kvrelay_coordinator.api.http.parameters import renaming
from kvrelay_coordinator.core.lifecycle.validation import MAX_CHOICES


class _Text(Body):
    prompt: str


class _Tokens(Body):
    prompt: Array[Int32]


def _prompt(given: Any) -> pb.Prompt:
    if isinstance(given, str):
        return pb.Prompt(text=_Text.read({"prompt": given}).prompt)
    return pb.Prompt(tokens=pb.TokenIds(ids=_Tokens.read({"prompt": given}).prompt))


def read(values: Json, field: str) -> list[pb.Prompt]:
    """The one or more prompts in a field of the body."""
    if (given := values.get(field)) is None:
        raise invalid(field, "is missing" + (": messages go to /v1/chat/completions" if "messages" in values else ""))
    if not isinstance(given, str | list):
        raise invalid(field, "must be a string, an array of token ids, or an array of either")
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    if several and len(given) > MAX_CHOICES:
        raise invalid(field, f"has more than {MAX_CHOICES} entries")
    with renaming({"prompt": field}):
        return list(map(_prompt, given if several else [given]))
