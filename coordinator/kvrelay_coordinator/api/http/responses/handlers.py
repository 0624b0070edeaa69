"""The routes of OpenAI's Responses API."""

from starlette.responses import Response

from kvrelay.errors import ContextLengthError
from kvrelay_common.tracebacks import forget_frames
from kvrelay_coordinator.api.http import generating
from kvrelay_coordinator.api.http.exchange import Exchange, json_response
from kvrelay_coordinator.api.http.responses import request
from kvrelay_coordinator.api.http.responses.answer import Envelope, ResponseAnswer
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.relay import Relay


async def answer(relay: Relay, exchange: Exchange, record: Record) -> Response | None:
    asked = await exchange.read(request.call)
    envelope = Envelope(asked, record.request_id)
    try:
        async with generating.admitted(relay, exchange, record, asked.call, envelope) as generation:
            return await generating.send(exchange, asked.call, ResponseAnswer(asked, envelope, generation))
    except ContextLengthError as error:
        if not asked.call.stream or exchange.is_streaming:
            raise
        record.fail(error)
        forget_frames(error)
        # As at OpenAI. Codex knows that its context is full only from an event, not from a status.
        await exchange.begin(envelope, envelope.opening() + envelope.failure(error))
        return None


async def count(relay: Relay, exchange: Exchange) -> Response:
    tokenized = await generating.tokenize(relay, await exchange.read(request.translate))
    return json_response({"object": "response.input_tokens", "input_tokens": len(tokenized.tokens)})
