"""Reads prompts that are not chats: text, token ids, both mixed, or a list of those."""

import itertools
from contextlib import suppress
from typing import Any, Literal

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import Array, Body, Int32, Json, Model, Objects, invalid
from kvrelay_coordinator.api.http.parameters import renaming
from kvrelay_coordinator.core.lifecycle.validation import MAX_CHOICES, MAX_PIECES


class _Text(Body):
    prompt: str


class _Tokens(Body):
    prompt: Array[Int32]


class _TextPart(Model):
    type: Literal["text"]
    text: str


class _Parts(Body):
    prompt: Objects[_TextPart]


def _text(given: object) -> str:
    return _Text.read({"prompt": given}).prompt


def _tokens(given: object) -> pb.TokenIds:
    if isinstance(given, list) and set(map(type, given)) == {int}:  # far quicker for a long prompt
        with suppress(ValueError):
            return pb.TokenIds(ids=given)
    return pb.TokenIds(ids=_Tokens.read({"prompt": given}).prompt)


def _from_object(given: Json) -> pb.Prompt:
    """llama-server's two forms of a prompt that may have media."""
    if given.get("multimodal_data"):
        raise invalid("prompt", "cannot have multimodal_data: images go in a chat")
    if given.get("content") is not None:
        return pb.Prompt(text="".join(part.text for part in _Parts.read({"prompt": given["content"]}).prompt))
    if given.get("prompt_string") is None:
        raise invalid("prompt", "has an object with neither prompt_string nor content")
    return pb.Prompt(text=_text(given["prompt_string"]))


def _prompt(given: Any) -> pb.Prompt:
    if isinstance(given, str):
        return pb.Prompt(text=_text(given))
    if isinstance(given, dict):
        return _from_object(given)
    if not isinstance(given, list) or str not in set(map(type, given)):
        return pb.Prompt(tokens=_tokens(given))
    prompt = pb.Prompt()
    for kind, items in ((kind, list(run)) for kind, run in itertools.groupby(given, type)):
        if kind is str:
            prompt.mixed.pieces.extend(pb.PromptPiece(text=_text(item)) for item in items[: MAX_PIECES + 1])
        else:
            prompt.mixed.pieces.add(tokens=_tokens(items))
        if len(prompt.mixed.pieces) > MAX_PIECES:
            raise invalid("prompt", f"has more than {MAX_PIECES} texts and runs of token ids")
    return prompt


def read(values: Json, field: str, limit: int = MAX_CHOICES) -> list[pb.Prompt]:
    """The one or more prompts in a field of the body. An array that has a bare token id is one prompt."""
    if (given := values.get(field)) is None:
        raise invalid(field, "is missing" + (": messages go to /v1/chat/completions" if "messages" in values else ""))
    if not isinstance(given, str | list | dict):
        raise invalid(field, "must be a string, an array of token ids, or an array of either")
    several = isinstance(given, list) and given and set(map(type, given)) <= {str, list, dict}
    if several and len(given) > limit:
        raise invalid(field, f"has more than {limit} entries")
    with renaming({"prompt": field}):
        return list(map(_prompt, given if several else [given]))
