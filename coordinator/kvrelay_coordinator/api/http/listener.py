"""Runs uvicorn on the coordinator's event loop, and stops it within a bounded time."""

import asyncio
from collections.abc import Generator
from contextlib import contextmanager

import uvicorn

from kvrelay_common.network import bind, join_address, split_address
from kvrelay_common.security import Security
from kvrelay_coordinator.api.http.access import RequireKey
from kvrelay_coordinator.api.http.exchange import Exchange
from kvrelay_coordinator.api.http.origins import CheckOrigin
from kvrelay_coordinator.api.http.routes import application
from kvrelay_coordinator.api.http.upgrades import NoUpgradeProtocol
from kvrelay_coordinator.requests.relay import Relay

# Longer than clients and proxies keep an idle connection, or they would send on one that is just closing.
_KEEP_ALIVE_S = 120
_LAST_WORDS_S = 0.5


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Leaves signals alone, since the coordinator has its own handlers."""
        yield


class HttpListener:
    """Serves the HTTP routes on an address."""

    def __init__(self, address: str, relay: Relay, security: Security) -> None:
        """Raises ListenError, or serves from now on."""
        listening = bind(address)
        self.address = join_address(split_address(address)[0], listening.getsockname()[1])
        self._under_way: set[Exchange] = set()
        app = application(relay, self._under_way)
        is_closed = security.has_keys or security.metrics_keys
        guarded = RequireKey(app, security, relay.observer.metrics.keys) if is_closed else app
        config = uvicorn.Config(
            CheckOrigin(guarded, relay.config.cors_origins),
            http=NoUpgradeProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        config.load()
        config.ssl = security.http_tls()
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([listening]))

    async def stop(self, grace_s: float) -> None:
        """Stops serving. A request that outlasts the grace ends in an error."""
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=grace_s)
        for exchange in self._under_way:
            exchange.cut_off()
        await asyncio.wait([self._serving], timeout=_LAST_WORDS_S)
        # What is left are clients that do not read.
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await self._serving
