"""A worker's life: listen, load, serve, drain."""

import asyncio
import logging
import socket
import sys
import time
from contextlib import suppress

from kvrelay.v1.worker_pb2_grpc import add_WorkerServiceServicer_to_server
from kvrelay_common.limits import HEARTBEAT_S, MAX_MESSAGE_BYTES
from kvrelay_common.network import Listener, split_address
from kvrelay_common.process import Announce, cancel, first_of
from kvrelay_worker.assembly import Parts, assemble
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.errors import ModelError
from kvrelay_worker.scheduler.thread import EngineThread
from kvrelay_worker.service import WorkerService
from kvrelay_worker.transfer.links import Links

log = logging.getLogger(__name__)

_DRAIN_S = 5.0


async def serve(config: WorkerConfig, stop: asyncio.Event, announce: Announce, parts: Parts | None = None) -> None:
    """Raises ModelError or ListenError if the worker cannot start."""
    parts = parts or Parts()
    # After each call into llama.cpp the engine thread has to win the GIL back. By default that can take 5 ms.
    sys.setswitchinterval(0.0005)
    # A coordinator wraps a client's largest request in a little more.
    listener = Listener(config.listen, ["kvrelay.v1.WorkerService"], 2 * MAX_MESSAGE_BYTES)
    worker_id = config.id or f"{socket.gethostname()}:{split_address(listener.address)[1]}"
    service, thread = WorkerService(config, worker_id, parts.encoder), EngineThread()
    add_WorkerServiceServicer_to_server(service, listener.server)  # type: ignore[arg-type]
    await listener.set_serving(False)
    await listener.server.start()
    announce({"listen": listener.address})

    async def start_and_watch() -> None:
        links = Links(config.zstd)
        runtime = service.runtime = await thread.start(lambda: assemble(config, parts, thread, links, service.dispatch))
        service.changed()
        await listener.set_serving(True)
        engine = runtime.engine
        log.info(
            "serving %s on %s as %s: %s, %d threads, %d slots, %d tokens",
            *(runtime.model_name, listener.address, config.role, ",".join(engine.weights.gpus) or "CPU"),
            *(config.threads, engine.slots, engine.pool_tokens),
        )
        while not runtime.scheduler.watchdog.is_hopeless(time.monotonic()):  # noqa: ASYNC110
            await asyncio.sleep(HEARTBEAT_S)
        raise ModelError("the engine has hung for good: exiting, so that this worker can be started again")

    running, stopping = asyncio.create_task(start_and_watch()), asyncio.create_task(stop.wait())
    try:
        for finished in await first_of(stopping, running, thread.ended):
            finished.result()
        await listener.set_serving(False)
        service.drain()
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_S):
                await service.idle()
                thread.stop()
                if service.runtime:
                    await thread.ended
    finally:
        await cancel(running, stopping)
        await listener.server.stop(None)
        if service.runtime:
            await service.runtime.links.close()
            service.runtime.cache.close(_DRAIN_S)
