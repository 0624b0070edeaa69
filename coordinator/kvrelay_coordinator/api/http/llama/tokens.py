"""/tokenize and /detokenize. One body has the fields of both llama-server and vLLM, in each direction."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial

from pydantic import AliasChoices, Field
from starlette.responses import Response

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.exchange import Exchange, encode, json_response
from kvrelay_coordinator.api.http.fields import Array, Body, Int32, Json, named
from kvrelay_coordinator.api.http.openai import chat
from kvrelay_coordinator.api.http.parameters import renaming
from kvrelay_coordinator.requests.relay import Relay
from kvrelay_coordinator.requests.slices import in_slices


class _Text(Body):
    prompt: str = Field(validation_alias=AliasChoices("content", "prompt"))


class _Tokenize(Body):
    model: str = ""
    add_special: bool | None = named("add_special", "add_special_tokens")
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False


class _Detokenize(Body):
    model: str = ""
    tokens: Array[Int32]


def _read(values: Json, *, prefill_assistant: bool) -> tuple[pb.TokenizeRequest, _Tokenize, dict[str, str]]:
    """The request, what the answer is to have, and the client's names for fields."""
    body, names = _Tokenize.read(values), _Text.names_in(values)
    if values.get(names["prompt"]) is None and values.get("messages") is not None:
        request, names = (
            chat.translate(values, prefill_assistant=prefill_assistant).tokenizing(),
            {"prompt": "messages"},
        )
    else:
        request = pb.TokenizeRequest(model=body.model, prompt=pb.Prompt(text=_Text.read(values).prompt))
    # llama-server, which says "content", adds no BOS unless asked. vLLM, which says "prompt", does.
    request.add_special = names["prompt"] == "prompt" if body.add_special is None else body.add_special
    request.parse_special = body.parse_special
    return request, body, names


async def tokenize(relay: Relay, exchange: Exchange) -> Response | None:
    request, body, names = await exchange.read(partial(_read, prefill_assistant=relay.config.prefill_assistant))
    with renaming(names):
        ids = (await relay.tokenize(request)).tokens
    rest: Json = {"count": len(ids)}
    if served := relay.model(body.model):
        rest["max_model_len"] = served.context_tokens
    # By field of the answer: each token's JSON, or None for its id.
    lists: dict[str, Mapping[int, str] | None] = {"tokens": None}
    if body.with_pieces or body.return_token_strs:
        pieces = await _pieces(relay, body.model, ids)
        if body.with_pieces:
            lists["tokens"] = await _spelled(pieces, lambda id_, piece: {"id": id_, "piece": _text_or_bytes(piece)})
        if body.return_token_strs:
            lists["token_strs"] = await _spelled(pieces, lambda _, piece: piece.decode(errors="backslashreplace"))
    await exchange.send_json(_answer(ids, lists, rest))
    return None


async def _pieces(relay: Relay, model: str, ids: Sequence[int]) -> list[tuple[int, bytes]]:
    """Each distinct token with its piece."""
    distinct: set[int] = set()
    async for part in in_slices(ids):
        distinct.update(part)
    request = pb.DetokenizeRequest(model=model, tokens=distinct)
    return list(zip(request.tokens, (await relay.detokenize(request)).pieces, strict=True))


async def _spelled(pieces: Sequence[tuple[int, bytes]], value: Callable[[int, bytes], object]) -> dict[int, str]:
    return {id_: encode(value(id_, piece)) async for part in in_slices(pieces) for id_, piece in part}


async def _answer(ids: Sequence[int], lists: Mapping[str, Mapping[int, str] | None], rest: Json) -> AsyncIterator[str]:
    """The answer's JSON, in parts, since it can have hundreds of megabytes."""
    text = encode(rest).removesuffix("}")
    for name, spellings in lists.items():
        text, comma = f'{text},"{name}":[', ""
        async for part in in_slices(ids):
            yield text + comma + ",".join(map(str if spellings is None else spellings.__getitem__, part))
            text, comma = "", ","
        text += "]"
    yield text + "}"


async def detokenize(relay: Relay, exchange: Exchange) -> Response:
    request = await exchange.read(lambda values: pb.DetokenizeRequest(**dict(_Detokenize.read(values))))
    text = (await relay.detokenize(request)).text
    return json_response({"content": text, "prompt": text})


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
