"""The routes, and the application that serves them."""

import re
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from starlette.responses import Response
from starlette.routing import Route, Router

from kvrelay.errors import UnavailableError
from kvrelay_common import metrics
from kvrelay_coordinator.api.http import errors, page
from kvrelay_coordinator.api.http.access import on_behalf
from kvrelay_coordinator.api.http.anthropic import handlers as anthropic
from kvrelay_coordinator.api.http.body import Uploads
from kvrelay_coordinator.api.http.exchange import Endpoint, Exchange, Handler, error_response, json_response
from kvrelay_coordinator.api.http.llama import handlers as llama
from kvrelay_coordinator.api.http.llama import router, tokens
from kvrelay_coordinator.api.http.openai import handlers as openai
from kvrelay_coordinator.api.http.responses import handlers as responses
from kvrelay_coordinator.api.http.retrieval import embeddings, rerank
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.relay import Relay

_Handler = Callable[[Relay, Exchange], Awaitable[Response | None]]


def _recorded(api: str, handler: Callable[[Relay, Exchange, Record], Awaitable[Response | None]]) -> _Handler:
    """Keeps a record of each request. It starts before the body is read, so a refusal has an id and a count too."""

    async def handle(relay: Relay, exchange: Exchange) -> Response | None:
        with relay.watch(api, exchange.request.headers.items()) as record:
            exchange.name(record.request_id)
            return await handler(relay, exchange, record)

    return handle


async def _health(relay: Relay, exchange: Exchange) -> Response:
    return json_response({"status": "ok"})


async def _ready(relay: Relay, exchange: Exchange) -> Response:
    if not relay.is_ready:
        raise UnavailableError("no worker is ready")
    return json_response({"status": "ok"})


async def _metrics(relay: Relay, exchange: Exchange) -> Response:
    return Response(await metrics.exposition(relay.observer.metrics.registry), media_type=metrics.CONTENT_TYPE)


async def _live_view(relay: Relay, exchange: Exchange) -> Response:
    return json_response(relay.live_view(), headers={"cache-control": "no-store"})


async def _page_file(relay: Relay, exchange: Exchange) -> Response:
    return page.file_response(page.FILES[exchange.request.scope["path"]])


def _both(path: str) -> tuple[str, str]:
    """An OpenAI route, with and without /v1."""
    return f"/v1{path}", path


_ROUTES: list[tuple[str, Collection[str], _Handler]] = [
    ("POST", _both("/chat/completions"), _recorded("chat", openai.answer_chat)),
    ("POST", _both("/chat/completions/input_tokens"), openai.count_chat),
    ("POST", ["/v1/completions"], _recorded("completions", openai.complete)),
    ("GET", _both("/models"), openai.list_models),
    ("POST", ["/models/load"], router.load),
    ("POST", ["/models/unload"], router.unload),
    ("GET", _both("/models/{name:path}"), openai.get_model),
    ("POST", _both("/responses"), _recorded("responses", responses.answer)),
    ("POST", _both("/responses/input_tokens"), responses.count),
    ("POST", ["/v1/messages"], _recorded("messages", anthropic.answer)),
    ("POST", ["/v1/messages/count_tokens"], anthropic.count),
    ("POST", [*_both("/embeddings"), "/embedding"], _recorded("embeddings", embeddings.embed)),
    ("POST", [*_both("/rerank"), *_both("/reranking")], _recorded("rerank", rerank.rerank)),
    ("POST", ["/completion"], _recorded("completions", llama.complete)),
    ("POST", ["/completions"], _recorded("completions", llama.complete_either_way)),
    ("POST", ["/infill"], _recorded("infill", llama.infill)),
    ("POST", ["/apply-template"], llama.apply_template),
    ("POST", ["/tokenize"], tokens.tokenize),
    ("POST", ["/detokenize"], tokens.detokenize),
    ("GET", ["/props"], llama.props),
    ("GET", ["/slots"], llama.slots),
    ("GET", _both("/health"), _health),
    ("GET", ["/ready"], _ready),
    ("GET", ["/metrics"], _metrics),
    ("GET", ["/live/state"], _live_view),
    ("GET", page.FILES, _page_file),
]
_API_PATHS = [path for _, paths, _ in _ROUTES for path in paths if path not in page.FILES]


def _advice(path: str) -> str:
    """What is wrong with a path, if it is a route's path behind a wrong base URL or with a stray slash."""
    tidy = re.sub("/+", "/", path).rstrip("/")
    if tidy in _API_PATHS:
        return f": write it as {tidy}"
    for known in sorted(_API_PATHS, key=len, reverse=True):
        base = tidy.removesuffix(known)
        has_too_much = base != tidy and (known.startswith("/v1/") or base == "/v1" or base in _API_PATHS)
        if has_too_much or f"/v1{tidy}" == known:
            return f": the route is {known}, so check the client's base URL"
    return ""


async def _unknown_route(exchange: Exchange) -> Response:
    path = exchange.request.scope["path"][:200]
    raise errors.NoSuchRouteError(f"unknown route {path}{_advice(path)}")


def _only(method: str, relay: Relay, handler: _Handler) -> Handler:
    allowed = ("GET", "HEAD") if method == "GET" else (method,)

    async def handle(exchange: Exchange) -> Response | None:
        if exchange.request.method in allowed:
            return await handler(on_behalf(relay, exchange), exchange)
        path = exchange.request.scope["path"][:200]
        wrong_method = errors.WrongMethodError(f"{path} does not take {exchange.request.method}")
        return error_response(wrong_method, {"allow": ", ".join(allowed)}, path=path)

    return handle


def application(relay: Relay, under_way: set[Exchange]) -> Router:
    """Serves every route. The exchanges that are running are in `under_way`.

    It is a bare router, since an exchange deals with its own errors, and every token would pass through middleware.
    """
    endpoint = partial(Endpoint, under_way=under_way, uploads=Uploads())
    routes = [
        Route(path, endpoint(_only(method, relay, handler))) for method, paths, handler in _ROUTES for path in paths
    ]
    # Few clients follow a redirect with their body.
    return Router(routes, redirect_slashes=False, default=endpoint(_unknown_route))
