"""The routes, and the application that serves them."""

import time
from contextlib import aclosing

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvrelay.errors import ModelNotFoundError, UnavailableError
from kvrelay_coordinator.http import errors, models, parameters, tokens
from kvrelay_coordinator.http.answers import Answer
from kvrelay_coordinator.http.exchange import Endpoint, Exchange, Handler, error_response, json_response
from kvrelay_coordinator.http.shapes import ChatShape, Shape, TextShape
from kvrelay_coordinator.relay import Relay


class _Handlers:
    def __init__(self, relay: Relay) -> None:
        self._relay, self._created = relay, int(time.time())

    async def chat(self, exchange: Exchange) -> Response | None:
        return await self._generate(exchange, parameters.chat(await exchange.body()), ChatShape)

    async def complete(self, exchange: Exchange) -> Response | None:
        return await self._generate(exchange, parameters.completion(await exchange.body()), TextShape)

    async def _generate(self, exchange: Exchange, call: parameters.Call, shape: type[Shape]) -> Response | None:
        with parameters.renaming(call.names):
            async with self._relay.generate(call.request) as generation:
                answer = Answer(call, generation, shape)
                if not call.stream:
                    return json_response(await answer.whole())
                await exchange.start_stream()
                async with aclosing(answer.events()) as events:
                    async for text in events:
                        await exchange.write(text)
        return None

    async def tokenize(self, exchange: Exchange) -> Response:
        return json_response(await tokens.tokenize(self._relay, await exchange.body()))

    async def detokenize(self, exchange: Exchange) -> Response:
        return json_response(await tokens.detokenize(self._relay, await exchange.body()))

    async def list_models(self, exchange: Exchange) -> Response:
        listed = [models.describe(model, self._created) for model in self._relay.models()]
        return json_response({"object": "list", "data": listed})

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


async def _unrouted(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"][:200]
    if error.status_code == 405:
        return error_response(errors.WrongMethodError(f"{path} does not take {request.method}"), error.headers)
    return error_response(errors.NoSuchRouteError(f"there is no route {path}: the base URL ends in /v1"))


def application(relay: Relay, under_way: set[Exchange]) -> Starlette:
    handlers = _Handlers(relay)
    table: list[tuple[str, str, Handler]] = [
        ("POST", "/v1/chat/completions", handlers.chat),
        ("POST", "/v1/completions", handlers.complete),
        ("GET", "/v1/models", handlers.list_models),
        ("GET", "/v1/models/{name:path}", handlers.get_model),
        ("POST", "/tokenize", handlers.tokenize),
        ("POST", "/detokenize", handlers.detokenize),
        ("GET", "/health", handlers.health),
        ("GET", "/ready", handlers.ready),
    ]
    routes = [Route(path, Endpoint(handler, under_way), methods=[method]) for method, path, handler in table]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _unrouted})
    app.router.redirect_slashes = False  # few clients follow a redirect with their body
    return app
