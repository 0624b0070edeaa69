"""/tokenize and /detokenize. One body has the fields of both llama-server and vLLM, in each direction."""

from functools import partial

from pydantic import AliasChoices, Field
from starlette.responses import Response

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.exchange import Exchange, json_response
from kvrelay_coordinator.api.http.fields import Array, Body, Int32, Json, named
from kvrelay_coordinator.api.http.openai import chat
from kvrelay_coordinator.api.http.parameters import renaming
from kvrelay_coordinator.requests.relay import Relay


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


async def tokenize(relay: Relay, exchange: Exchange) -> Response:
    request, body, names = await exchange.read(partial(_read, prefill_assistant=relay.config.prefill_assistant))
    with renaming(names):
        ids = list((await relay.tokenize(request)).tokens)
    result: Json = {"tokens": ids, "count": len(ids)}
    if served := relay.model(body.model):
        result["max_model_len"] = served.context_tokens
    if body.with_pieces or body.return_token_strs:
        pieces = (await relay.detokenize(pb.DetokenizeRequest(model=body.model, tokens=ids))).pieces
        if body.with_pieces:
            result["tokens"] = [{"id": id_, "piece": _text_or_bytes(p)} for id_, p in zip(ids, pieces, strict=True)]
        if body.return_token_strs:
            result["token_strs"] = [piece.decode(errors="backslashreplace") for piece in pieces]
    return json_response(result)


async def detokenize(relay: Relay, exchange: Exchange) -> Response:
    request = await exchange.read(lambda values: pb.DetokenizeRequest(**dict(_Detokenize.read(values))))
    text = (await relay.detokenize(request)).text
    return json_response({"content": text, "prompt": text})


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
