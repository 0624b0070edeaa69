"""The routes, and the application that serves them."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvrelay.errors import ContextLengthError, ModelNotFoundError, UnavailableError
from kvrelay_common import metrics
from kvrelay_coordinator.api.http import errors, page, parameters
from kvrelay_coordinator.api.http.anthropic import request as messages_request
from kvrelay_coordinator.api.http.anthropic.answer import MessageAnswer
from kvrelay_coordinator.api.http.body import Uploads
from kvrelay_coordinator.api.http.exchange import Endpoint, Exchange, Handler, Stream, error_response, json_response
from kvrelay_coordinator.api.http.fields import Json
from kvrelay_coordinator.api.http.llama import tokens
from kvrelay_coordinator.api.http.openai import chat, completion, models
from kvrelay_coordinator.api.http.openai.answers import Answer
from kvrelay_coordinator.api.http.openai.shapes import ChatShape, TextShape
from kvrelay_coordinator.api.http.responses import request as responses_request
from kvrelay_coordinator.api.http.responses.answer import Refusal, ResponseAnswer
from kvrelay_coordinator.api.http.translation import Translation
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.relay import Generation, Relay


class _Reply(Stream, Protocol):
    async def whole(self) -> Json: ...


class _Handlers:
    def __init__(self, relay: Relay) -> None:
        self._relay, self._created = relay, int(time.time())

    def watched(self, api: str, handler: Callable[[Exchange, Record], Awaitable[Response | None]]) -> Handler:
        """The record starts before the body is read, so that a refusal has an id and a count too."""

        async def handle(exchange: Exchange) -> Response | None:
            with self._relay.observer.watch(api, exchange.request.headers.items()) as record:
                exchange.name(record.request_id)
                return await handler(exchange, record)

        return handle

    async def chat(self, exchange: Exchange, record: Record) -> Response | None:
        call = await exchange.read(chat.call)
        return await self._generate(exchange, record, call, partial(Answer, call, shape=ChatShape))

    async def complete(self, exchange: Exchange, record: Record) -> Response | None:
        call = await exchange.read(completion.call)
        return await self._generate(exchange, record, call, partial(Answer, call, shape=TextShape))

    async def message(self, exchange: Exchange, record: Record) -> Response | None:
        call = await exchange.read(messages_request.call)
        return await self._generate(exchange, record, call, partial(MessageAnswer, call))

    async def respond(self, exchange: Exchange, record: Record) -> Response | None:
        request = await exchange.read(responses_request.call)
        call = request.call
        try:
            return await self._generate(exchange, record, call, partial(ResponseAnswer, request))
        except ContextLengthError as error:
            if not call.stream or exchange.is_streaming:
                raise
            record.fail(error)
            # As at OpenAI. Codex knows that its context is full only from an event, not from a status.
            await exchange.stream(Refusal(request, error))
            return None

    async def _generate(
        self, exchange: Exchange, record: Record, call: parameters.Call, reply: Callable[[Generation], _Reply]
    ) -> Response | None:
        with parameters.renaming(call.names):
            async with self._relay.generate(call.request, record) as generation:
                exchange.upload.release()
                if not call.stream:
                    return json_response(await reply(generation).whole())
                await exchange.stream(reply(generation))
        return None

    async def count_message(self, exchange: Exchange) -> Response:
        return json_response({"input_tokens": await self._count(await exchange.read(messages_request.translate))})

    async def count_input(self, exchange: Exchange) -> Response:
        count = await self._count(await exchange.read(responses_request.translate))
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def _count(self, translation: Translation) -> int:
        request = translation.tokenizing()
        with parameters.renaming(translation.names):
            return len((await self._relay.tokenize(request)).tokens)

    async def tokenize(self, exchange: Exchange) -> Response:
        return json_response(await tokens.tokenize(self._relay, await exchange.read(dict)))

    async def detokenize(self, exchange: Exchange) -> Response:
        return json_response(await tokens.detokenize(self._relay, await exchange.read(dict)))

    async def list_models(self, exchange: Exchange) -> Response:
        listed = [models.describe(model, self._created) for model in self._relay.models()]
        return json_response({"object": "list", "data": listed, "has_more": False})

    async def get_model(self, exchange: Exchange) -> Response:
        name = exchange.request.path_params["name"]
        if not name:
            return await self.list_models(exchange)
        if (model := models.find(self._relay.models(), name)) is None:
            raise ModelNotFoundError(f"there is no model {name[:200]!r}: see /v1/models", field="model")
        return json_response(models.describe(model, self._created))

    async def health(self, exchange: Exchange) -> Response:
        return json_response({"status": "ok"})

    async def ready(self, exchange: Exchange) -> Response:
        if not self._relay.is_ready:
            raise UnavailableError("no worker is ready")
        return json_response({"status": "ok"})

    async def metrics(self, exchange: Exchange) -> Response:
        return Response(
            await metrics.exposition(self._relay.observer.metrics.registry), media_type=metrics.CONTENT_TYPE
        )

    async def live_view(self, exchange: Exchange) -> Response:
        return json_response(self._relay.live_view(), headers={"cache-control": "no-store"})


async def _page_file(name: str, exchange: Exchange) -> Response:
    return page.file_response(name)


async def _unrouted(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"][:200]
    if error.status_code == 405:
        return error_response(
            errors.WrongMethodError(f"{path} does not take {request.method}"), error.headers, path=path
        )
    advice = "the base URL ends in /v1 for OpenAI's clients, and has no path for Anthropic's"
    return error_response(errors.NoSuchRouteError(f"there is no route {path}: {advice}"), path=path)


def application(relay: Relay, under_way: set[Exchange]) -> Starlette:
    handlers = _Handlers(relay)
    table: list[tuple[str, str, Handler]] = [
        ("POST", "/v1/chat/completions", handlers.watched("chat", handlers.chat)),
        ("POST", "/v1/completions", handlers.watched("completions", handlers.complete)),
        ("POST", "/v1/responses", handlers.watched("responses", handlers.respond)),
        ("POST", "/v1/responses/input_tokens", handlers.count_input),
        ("POST", "/v1/messages", handlers.watched("messages", handlers.message)),
        ("POST", "/v1/messages/count_tokens", handlers.count_message),
        ("GET", "/v1/models", handlers.list_models),
        ("GET", "/v1/models/{name:path}", handlers.get_model),
        ("POST", "/tokenize", handlers.tokenize),
        ("POST", "/detokenize", handlers.detokenize),
        ("GET", "/health", handlers.health),
        ("GET", "/ready", handlers.ready),
        ("GET", "/metrics", handlers.metrics),
        ("GET", "/live/state", handlers.live_view),
        *(("GET", path, partial(_page_file, name)) for path, name in page.FILES.items()),
    ]
    uploads = Uploads()
    routes = [Route(path, Endpoint(handler, under_way, uploads), methods=[method]) for method, path, handler in table]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _unrouted})
    app.router.redirect_slashes = False  # few clients follow a redirect with their body
    return app
