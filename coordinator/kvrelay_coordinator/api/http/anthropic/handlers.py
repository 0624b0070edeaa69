"""The routes of Anthropic's Messages API."""

from starlette.responses import Response

from kvrelay_coordinator.api.http import generating
from kvrelay_coordinator.api.http.anthropic import request
from kvrelay_coordinator.api.http.anthropic.answer import MessageAnswer, MessageInterlude
from kvrelay_coordinator.api.http.exchange import Exchange, json_response
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.relay import Relay


async def answer(relay: Relay, exchange: Exchange, record: Record) -> Response | None:
    call = await exchange.read(request.call)
    async with generating.admitted(relay, exchange, record, call, MessageInterlude(call)) as generation:
        return await generating.send(exchange, call, MessageAnswer(call, generation))


async def count(relay: Relay, exchange: Exchange) -> Response:
    tokenized = await generating.tokenize(relay, await exchange.read(request.translate))
    return json_response({"input_tokens": len(tokenized.tokens)})
