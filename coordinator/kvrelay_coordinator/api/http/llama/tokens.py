"""/tokenize and /detokenize. One body has the fields of both llama-server and vLLM, in each direction."""

from typing import Any

from kvrelay import _requests
from kvrelay_coordinator.api.http.fields import Fields, token_ids
from kvrelay_coordinator.api.http.openai import models, parameters
from kvrelay_coordinator.requests.relay import Relay


async def tokenize(relay: Relay, body: Fields) -> dict[str, Any]:
    name, model = body.first("content", "prompt", "messages"), body.get("model", str)
    text, options = (None, parameters.chat_options(body)) if name == "messages" else (body.require(name, str), None)
    # llama-server, which says "content", adds no BOS unless asked. vLLM, which says "prompt", does.
    add_special = body.flag(body.first("add_special", "add_special_tokens"), default=name == "prompt")
    with_pieces, with_strings = body.flag("with_pieces"), body.flag("return_token_strs")
    with parameters.renaming({"prompt": name}):
        request = _requests.tokenize(text, model, add_special, body.flag("parse_special", True), options or {})
        ids = list((await relay.tokenize(request)).tokens)
    result: dict[str, Any] = {"tokens": ids, "count": len(ids)}
    if served := models.find(relay.models(), model or ""):
        result["max_model_len"] = served.context_tokens
    if with_pieces or with_strings:
        pieces = (await relay.detokenize(_requests.detokenize(ids, model))).pieces
        if with_pieces:
            result["tokens"] = [{"id": id_, "piece": _text_or_bytes(p)} for id_, p in zip(ids, pieces, strict=True)]
        if with_strings:
            result["token_strs"] = [piece.decode(errors="backslashreplace") for piece in pieces]
    return result


async def detokenize(relay: Relay, body: Fields) -> dict[str, Any]:
    request = _requests.detokenize(token_ids(body.require("tokens", list), "tokens"), body.get("model", str))
    text = (await relay.detokenize(request)).text
    return {"content": text, "prompt": text}


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
