"""Lets a request through only with an API key, whatever its route, unless its path is listed as open."""

from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.errors import AuthenticationError, PermissionDeniedError
from kvrelay_common.security import Security
from kvrelay_coordinator.api.http import page, rate_limits
from kvrelay_coordinator.api.http.exchange import Exchange, error_response
from kvrelay_coordinator.observe.key_metrics import KeyMetrics, Refusal
from kvrelay_coordinator.observe.record import REQUEST_ID_HEADER, client_request_id
from kvrelay_coordinator.requests.relay import Relay

# What probes and browsers fetch without a key. None of these may show a user's text.
OPEN_PATHS = frozenset({"/health", "/v1/health", "/ready", *page.FILES})


def on_behalf(relay: Relay, exchange: Exchange) -> Relay:
    """The relay for whoever makes a request. The response will tell of that key's limits."""
    request = exchange.request
    host = request.client.host if request.client else ""
    theirs = relay.serving(relay.config.security.identify(request.headers.items(), host))
    exchange.late_headers = lambda: rate_limits.headers(theirs.standings())
    return theirs


class RequireKey:
    """An application in front of another. A browser's preflight has no key, but is answered before it gets here."""

    def __init__(self, app: ASGIApp, security: Security, metrics: KeyMetrics) -> None:
        self._app, self._security, self._metrics = app, security, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"]]
        app = self._app
        try:
            if scope["path"] == "/metrics":
                self._security.admit_front_scraper(headers)
            elif scope["path"] not in OPEN_PATHS:
                self._security.admit_client(headers)
        except (AuthenticationError, PermissionDeniedError) as error:
            self._metrics.refused(self._security.identify(headers, "").key, Refusal(error.code))
            told = {"www-authenticate": "Bearer"}
            if given := client_request_id(headers):
                told[REQUEST_ID_HEADER] = given
            app = error_response(error, told, path=scope["path"])
        await app(scope, receive, send)
