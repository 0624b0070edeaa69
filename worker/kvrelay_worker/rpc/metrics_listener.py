"""A worker's HTTP port: /metrics for those who may see it, and /health and /ready for any probe."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvrelay.errors import AuthenticationError
from kvrelay_common.metrics import CONTENT_TYPE, exposition
from kvrelay_common.network import bind, join_address, split_address
from kvrelay_common.security import Security
from kvrelay_worker.rpc.standing import Standing

log = logging.getLogger(__name__)
# The complaint about a malformed request quotes its headers, secrets included.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


def _application(standing: Standing, security: Security) -> web.Application:
    async def metrics(request: web.Request) -> web.Response:
        headers = [(name.lower(), value) for name, value in request.headers.items()]
        try:
            security.admit_worker_scraper(headers, certified=bool(request.get_extra_info("peercert")))
        except AuthenticationError as error:
            return web.json_response({"error": error.message}, status=401, headers={"www-authenticate": "Bearer"})
        return web.Response(body=await exposition(standing.metrics.registry), headers={"content-type": CONTENT_TYPE})

    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def ready(request: web.Request) -> web.Response:
        if (state := standing.report().status.state) != "ready":
            return web.json_response({"status": state}, status=503)
        return await health(request)

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/health", health), web.get("/ready", ready)])
    return app


@asynccontextmanager
async def listening(address: str, standing: Standing, security: Security) -> AsyncIterator[str]:
    """Gives the address that it got. Raises ListenError."""
    with bind(address) as bound:
        runner = web.AppRunner(_application(standing, security), access_log=None, logger=log, shutdown_timeout=0.5)
        await runner.setup()
        try:
            await web.SockSite(runner, bound, ssl_context=security.metrics_tls()).start()
            yield join_address(split_address(address)[0], bound.getsockname()[1])
        finally:
            await runner.cleanup()
