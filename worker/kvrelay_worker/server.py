"""A worker's life: listen, load, serve, drain."""

import asyncio
import logging
import socket
import sys
import time
from contextlib import AsyncExitStack, suppress
from typing import Any

from kvrelay.errors import ConfigurationError
from kvrelay.v1.operator_pb2_grpc import add_LinkServiceServicer_to_server, add_OperatorServiceServicer_to_server
from kvrelay.v1.worker_pb2_grpc import add_WorkerServiceServicer_to_server
from kvrelay_common.limits import HEARTBEAT_S, MAX_MESSAGE_BYTES
from kvrelay_common.network import Listener, is_wildcard, split_address
from kvrelay_common.process import Announce, cancel, first_of
from kvrelay_common.security import Gate
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.errors import ModelError
from kvrelay_worker.rpc.operations import LinkService, OperatorService
from kvrelay_worker.rpc.service import WorkerService
from kvrelay_worker.scheduler.thread import EngineThread
from kvrelay_worker.startup.assembly import Parts, assemble
from kvrelay_worker.state.buffers import keep_freed_memory
from kvrelay_worker.transfer.links import Links

log = logging.getLogger(__name__)

_DRAIN_S = 5.0
_SERVICES = ("kvrelay.v1.WorkerService", "kvrelay.v1.OperatorService", "kvrelay.v1.LinkService")


async def serve(config: WorkerConfig, stop: asyncio.Event, announce: Announce, parts: Parts | None = None) -> None:
    """Raises ConfigurationError, ModelError or ListenError if the worker cannot start."""
    parts, security = parts or Parts(), config.security
    security.check_worker(config.listen)
    if config.metrics:
        security.check_metrics(config.metrics)
    if config.advertise and (is_wildcard(config.advertise) or not split_address(config.advertise)[1]):
        raise ConfigurationError(f"--advertise {config.advertise} is not an address that another host can call")
    # After each call into llama.cpp the engine thread has to win the GIL back. By default that can take 5 ms.
    sys.setswitchinterval(0.0005)
    keep_freed_memory()
    gate = Gate(lambda _, headers: security.admit_node(headers)) if security.node.token else None
    # A coordinator wraps a client's largest request in a little more.
    listener = Listener(config.listen, _SERVICES, 2 * MAX_MESSAGE_BYTES, tls=security.node_tls(), gate=gate)
    worker_id = config.id or f"{socket.gethostname()}:{split_address(listener.address)[1]}"
    service, thread = WorkerService(config, worker_id, parts.encoder, listener.set_serving), EngineThread()
    add_WorkerServiceServicer_to_server(service, listener.server)  # type: ignore[arg-type]
    add_OperatorServiceServicer_to_server(OperatorService(service), listener.server)  # type: ignore[arg-type]
    add_LinkServiceServicer_to_server(LinkService(service, security.node), listener.server)  # type: ignore[arg-type]
    addresses, http = {"listen": listener.address}, AsyncExitStack()
    if config.metrics:
        from kvrelay_worker.rpc.metrics_listener import listening

        addresses["metrics"] = await http.enter_async_context(listening(config.metrics, service, security))
        log.info("serving /metrics, /health and /ready on %s", addresses["metrics"])
    await listener.set_serving(False)
    await listener.server.start()
    announce(addresses)

    async def start_and_watch() -> None:
        links = Links(config.zstd, security.node, shared_at=listener.address if config.shared_memory else None)
        runtime = await thread.start(lambda: assemble(config, parts, thread, links, service.dispatch))
        await service.set_runtime(runtime)
        engine = runtime.engine
        log.info(
            "serving %s on %s as %s: %s, %d threads, %d slots, %d tokens",
            *(runtime.model_name, listener.address, config.role, ",".join(engine.weights.gpus) or "CPU"),
            *(config.threads, engine.slots, engine.pool_tokens),
        )
        while not runtime.scheduler.watchdog.is_hopeless(time.monotonic()):  # noqa: ASYNC110
            await asyncio.sleep(HEARTBEAT_S)
        raise ModelError("the engine has hung for good: exiting, so that this worker can be started again")

    tasks: list[asyncio.Task[Any]] = [asyncio.create_task(start_and_watch()), asyncio.create_task(stop.wait())]
    if config.etcd:
        from kvrelay_worker.startup.registration import register

        tasks.append(asyncio.create_task(register(config.etcd, service.instance, config.advertise or listener.address)))
    try:
        for finished in await first_of(*tasks, thread.ended):
            finished.result()
        service.stopping = True
        await service.set_draining(True)
        service.hand_back()
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_S):
                await service.drained()
                thread.stop()
                if service.runtime:
                    await thread.ended
    finally:
        await cancel(*tasks)
        await listener.server.stop(None)
        await http.aclose()
        if service.runtime:
            await service.runtime.links.close()
            service.runtime.cache.close(_DRAIN_S)
