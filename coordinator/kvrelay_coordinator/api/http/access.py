"""Lets a request through only with an API key, whatever its route, unless its path is listed as open."""

from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.errors import AuthenticationError, PermissionDeniedError
from kvrelay_common.security import Security
from kvrelay_coordinator.api.http import page
from kvrelay_coordinator.api.http.exchange import error_response

# What probes and browsers fetch without a key. None of these may show a user's text.
OPEN_PATHS = frozenset({"/health", "/v1/health", "/ready", *page.FILES})


class RequireKey:
    """An application in front of another. A browser's preflight has no key, but is answered before it gets here."""

    def __init__(self, app: ASGIApp, security: Security) -> None:
        self._app, self._security = app, security

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"]]
        app = self._app
        try:
            if scope["path"] == "/metrics":
                self._security.admit_front_scraper(headers)
            elif scope["path"] not in OPEN_PATHS:
                self._security.admit_client(headers)
        except (AuthenticationError, PermissionDeniedError) as error:
            app = error_response(error, {"www-authenticate": "Bearer"}, path=scope["path"])
        await app(scope, receive, send)
