"""OpenAI's /v1/embeddings, and llama-server's own form of it."""

import asyncio
import base64
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from pydantic_core import to_json
from starlette.responses import Response

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import prompts
from kvrelay_coordinator.api.http.exchange import Exchange
from kvrelay_coordinator.api.http.fields import MAX_OBJECTS, Body, Int32, Json, invalid
from kvrelay_coordinator.api.http.parameters import renaming
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.relay import Relay

# Spelling this many values takes a few milliseconds, after which the streams get a turn on the event loop.
_VALUES_PER_TURN = 1 << 15


class _Options(Body):
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Int32 | None = None
    embd_normalize: Int32 | None = None
    priority: Int32 | None = None


@dataclass(frozen=True)
class _Call:
    request: pb.EmbedRequest
    # The client's name for its inputs.
    field: str
    is_openai: bool
    in_base64: bool

    @property
    def names(self) -> dict[str, str]:
        each = {f"inputs[{index}]": f"{self.field}[{index}]" for index in range(len(self.request.inputs))}
        return {"inputs": self.field, "normalize": "embd_normalize", **each}


def _read(path: str, values: Json) -> _Call:
    field = "content" if values.get("input") is None and values.get("content") is not None else "input"
    options = _Options.read(values)
    if values.get(field) == []:
        raise invalid(field, "is empty")
    request = pb.EmbedRequest(
        model=options.model,
        inputs=prompts.read(values, field, MAX_OBJECTS),
        dimensions=options.dimensions,
        normalize=options.embd_normalize,
        priority=options.priority,
    )
    # /embeddings is llama-server's route, and also OpenAI's without /v1, whose clients always name a model.
    is_openai = path == "/v1/embeddings" or (path == "/embeddings" and field == "input" and bool(options.model))
    return _Call(request, field, is_openai, in_base64=options.encoding_format == "base64")


async def embed(relay: Relay, exchange: Exchange, record: Record) -> Response:
    call = await exchange.read(partial(_read, exchange.request.scope["path"]))
    with renaming(call.names):
        response = await relay.embed(call.request, record)
    if call.is_openai and (model := relay.model(response.model)) and model.pooling == "none":
        raise invalid("model", "has no pooling, so it gives a vector for each token: use /embedding, or set --pooling")
    entries, n_values = [], 0
    for index, embedding in enumerate(response.embeddings):
        entries.append(to_json(_entry(call, index, embedding, response.dimensions), inf_nan_mode="null"))
        if (n_values := n_values + len(embedding.values)) > _VALUES_PER_TURN:
            n_values = 0
            await asyncio.sleep(0)
    opening = b"["
    if call.is_openai:
        n_tokens = sum(embedding.n_tokens for embedding in response.embeddings)
        usage = {"prompt_tokens": n_tokens, "total_tokens": n_tokens}
        opening = to_json({"object": "list", "model": response.model, "usage": usage, "data": []}).removesuffix(b"]}")
    return Response(
        b"".join((opening, b",".join(entries), b"]}" if call.is_openai else b"]")), media_type="application/json"
    )


def _entry(call: _Call, index: int, embedding: pb.Embedding, dimensions: int) -> Json:
    values = embedding.values[:]
    if not call.is_openai:
        vectors = [values[start : start + dimensions] for start in range(0, len(values), dimensions)]
        return {"index": index, "embedding": vectors}
    vector = base64.b64encode(np.array(values, "<f4").tobytes()).decode() if call.in_base64 else values
    return {"object": "embedding", "index": index, "embedding": vector}
