"""Decides which web pages may call the API.

A browser lets any page send a plain-text POST to any address, and only hides the answer. So it is not enough to leave
out the CORS headers: another site's request has to be refused.
"""

import ipaddress
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.errors import PermissionDeniedError
from kvrelay_coordinator.api.http import page, rate_limits
from kvrelay_coordinator.api.http.exchange import error_response

_EVERYONE, _OWN_PAGE_ONLY = "*", "localhost"
# On Windows, these frameworks give a desktop app an origin that looks like a site's.
_APP_HOSTS = ("tauri.localhost", "wails.localhost")
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


class CheckOrigin:
    """Refuses the pages of other sites, and gives CORS headers to those that --cors-origins lists."""

    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        self._app = app
        self._listed = [origin.lower().rstrip("/") for origin in origins]
        self._with_cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=("GET", "POST", "DELETE", "OPTIONS"),
            allow_headers=["*"],
            allow_credentials=True,
            expose_headers=(
                "x-request-id",
                "request-id",
                "retry-after",
                "retry-after-ms",
                "x-should-retry",
                *rate_limits.HEADERS,
            ),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = headers.get("origin", "").lower()
        if _EVERYONE in self._listed or (origin != _OWN_PAGE_ONLY and origin in self._listed):
            app = self._with_cors if origin else self._app
        elif "access-control-request-method" not in headers and self._is_no_other_site(scope, headers, origin):
            app = self._app
        else:
            caller = f"a page of {origin[:200]}" if origin else "another site"
            error = PermissionDeniedError(f"{caller} may not call this server: see the coordinator's --cors-origins")
            app = error_response(error, path=scope["path"])
        await app(scope, receive, send)

    def _is_no_other_site(self, scope: Scope, headers: Headers, origin: str) -> bool:
        host, site = headers.get("host", "").lower(), headers.get("sec-fetch-site")
        scheme, _, origin_host = origin.partition("://")
        # A site can point its own name at this machine, and then its page has the same origin as ours.
        may_be_rebound = _is_local((scope.get("server") or ("",))[0]) and not _is_local(_name(host))
        if self._listed == [_OWN_PAGE_ONLY]:
            is_link = scope["path"] in page.FILES and headers.get("sec-fetch-mode") == "navigate"
            is_own = origin_host == host if origin else is_link or site not in ("cross-site", "same-site")
            return is_own and not may_be_rebound
        # A browser names the origin of every POST, and no GET does any work.
        if not origin or (origin != "null" and scheme not in ("http", "https")) or origin_host in _APP_HOSTS:
            return True
        if self._listed:
            return origin_host == host and not may_be_rebound
        is_proxied = any(name in headers for name in _PROXY_HEADERS)
        # No page of another site can send these without a preflight, which only a proxy in front can have allowed.
        has_key = "x-api-key" in headers or headers.get("authorization", "").lower().startswith("bearer ")
        if may_be_rebound and not is_proxied and host.endswith(f":{scope['server'][1]}"):
            return False
        if has_key or (is_proxied and headers.get("content-type", "").startswith("application/json")):
            return True
        return site == "same-origin" or origin_host in (host, headers.get("x-forwarded-host", host).lower())


def _name(host: str) -> str:
    """A Host header without its port and brackets."""
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return name == "localhost"
    return address.is_loopback or address.is_unspecified
