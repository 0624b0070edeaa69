"""What every generating route does between reading its request and spelling its answer."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Protocol

from starlette.responses import Response

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api import defaults
from kvrelay_coordinator.api.http.exchange import Exchange, Stream, json_response
from kvrelay_coordinator.api.http.interlude import Interlude
from kvrelay_coordinator.api.http.parameters import Call, renaming
from kvrelay_coordinator.api.http.translation import Translation
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.relay import Generation, Relay
from kvrelay_coordinator.requests.waiting import reporting_loads


class Answer(Stream, Protocol):
    """A generation as one API spells it, streamed or whole."""

    async def whole(self) -> object: ...


def _drop_idle_n_keep(call: Call, default_window: int) -> None:
    """llama-server's clients send `n_keep` whether or not a context rotates, so without a window it is ignored."""
    window = call.request.window
    if call.names.get("keep") == "n_keep" and not (window.size if window.HasField("size") else default_window):
        window.ClearField("keep")


@asynccontextmanager
async def admitted(
    relay: Relay, exchange: Exchange, record: Record, call: Call, interlude: Interlude
) -> AsyncIterator[Generation]:
    """Runs a call for the length of the block. Errors name their fields as the client did."""
    defaults.fill_in(call.request, relay.config)
    _drop_idle_n_keep(call, relay.config.window)
    call.request.rebind = True
    with renaming(call.names), reporting_loads(partial(interlude.tell, exchange)):
        async with relay.generate(call.request, record) as generation:
            exchange.upload.release()
            yield generation


async def send(exchange: Exchange, call: Call, answer: Answer) -> Response | None:
    """Streams the answer, or returns it whole."""
    if not call.stream:
        return json_response(await answer.whole())
    await exchange.stream(answer)
    return None


async def tokenize(relay: Relay, chat: Translation, *, with_text: bool = False) -> pb.TokenizeResponse:
    request = chat.tokenizing()
    request.with_text = with_text
    with renaming(chat.names):
        return await relay.tokenize(request)
