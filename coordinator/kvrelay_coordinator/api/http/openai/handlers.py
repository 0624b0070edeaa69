"""OpenAI's routes for chats, completions and models."""

import time
from functools import partial

from starlette.responses import Response

from kvrelay.errors import ModelNotFoundError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import generating
from kvrelay_coordinator.api.http.exchange import Exchange, json_response
from kvrelay_coordinator.api.http.openai import chat, completion, models
from kvrelay_coordinator.api.http.openai.answers import Answer, OpenAiInterlude
from kvrelay_coordinator.api.http.openai.shapes import ChatShape, TextShape
from kvrelay_coordinator.api.http.parameters import Call
from kvrelay_coordinator.api.http.translation import Translation
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.relay import Relay

_STARTED_UNIX_S = int(time.time())


async def answer_chat(relay: Relay, exchange: Exchange, record: Record) -> Response | None:
    call = await exchange.read(partial(chat.call, prefill_assistant=relay.config.prefill_assistant))
    interlude = OpenAiInterlude(call, ChatShape, record.request_id)
    async with generating.admitted(relay, exchange, record, call, interlude) as generation:
        # A stream opens with empty content at OpenAI, and with null at llama-server, whose route has no /v1.
        first_content = "" if exchange.request.scope["path"].startswith("/v1/") else None
        shapes = [ChatShape(call.custom_tools, first_content) for _ in range(call.n_choices)]
        return await generating.send(exchange, call, Answer(call, generation, shapes))


async def read_chat(relay: Relay, exchange: Exchange) -> Translation:
    return await exchange.read(partial(chat.translate, prefill_assistant=relay.config.prefill_assistant))


async def count_chat(relay: Relay, exchange: Exchange) -> Response:
    tokenized = await generating.tokenize(relay, await read_chat(relay, exchange))
    return json_response({"object": "response.input_tokens", "input_tokens": len(tokenized.tokens)})


async def complete(relay: Relay, exchange: Exchange, record: Record) -> Response | None:
    return await answer_completion(relay, exchange, record, await exchange.read(completion.call))


async def answer_completion(relay: Relay, exchange: Exchange, record: Record, call: Call) -> Response | None:
    interlude = OpenAiInterlude(call, TextShape, record.request_id)
    async with generating.admitted(relay, exchange, record, call, interlude) as generation:
        request = call.request
        echoes = [await _text(relay, generation.started.model, p) if call.echo else None for p in request.prompts]
        n_top = request.logprobs if request.HasField("logprobs") else None
        shapes = [TextShape(echo, n_top) for echo in echoes for _ in range(call.choices_per_prompt)]
        return await generating.send(exchange, call, Answer(call, generation, shapes))


async def _text(relay: Relay, model: str, prompt: pb.Prompt) -> str:
    """A prompt as `echo` repeats it."""
    if prompt.HasField("text"):
        return prompt.text
    tokens = prompt.tokens.ids or (await relay.tokenize(pb.TokenizeRequest(model=model, prompt=prompt))).tokens
    return (await relay.detokenize(pb.DetokenizeRequest(model=model, tokens=tokens))).text


async def list_models(relay: Relay, exchange: Exchange) -> Response:
    return json_response(models.listing(relay.models(), _STARTED_UNIX_S))


async def get_model(relay: Relay, exchange: Exchange) -> Response:
    if not (name := exchange.request.path_params["name"]):
        return await list_models(relay, exchange)
    if (model := relay.model(name)) is None:
        raise ModelNotFoundError(f"there is no model {name[:200]!r} yet: see /v1/models", field="model")
    return json_response(models.describe(model, _STARTED_UNIX_S))
