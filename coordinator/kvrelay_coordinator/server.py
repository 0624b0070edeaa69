"""A coordinator's life: listen, serve, and give running streams a moment to finish."""

import asyncio
import logging
from contextlib import AsyncExitStack

import grpc

from kvrelay.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server
from kvrelay_common.network import Listener
from kvrelay_common.process import Announce, cancel
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.fleet import Fleet
from kvrelay_coordinator.grpc_front import InferenceService
from kvrelay_coordinator.http.listener import HttpListener
from kvrelay_coordinator.relay import Relay

log = logging.getLogger(__name__)

GRACE_S = 2.0


async def _report_health(listener: Listener, fleet: Fleet, relay: Relay) -> None:
    while True:
        await listener.set_serving(serving := relay.is_ready)
        while relay.is_ready == serving:
            await fleet.changed()


async def serve(config: CoordinatorConfig, stop: asyncio.Event, announce: Announce) -> None:
    """Raises ListenError if the coordinator cannot start."""
    async with AsyncExitStack() as stack:
        listener = Listener(config.grpc, ["kvrelay.v1.InferenceService"])
        fleet = Fleet(config.workers, config.worker_timeout)
        stack.push_async_callback(fleet.close)
        relay = Relay(config, fleet)
        stack.push_async_callback(relay.close)
        add_InferenceServiceServicer_to_server(InferenceService(relay), listener.server)  # type: ignore[arg-type]
        stack.push_async_callback(cancel, asyncio.create_task(_report_health(listener, fleet, relay)))
        await listener.server.start()
        fronts: list[grpc.aio.Server | HttpListener] = [listener.server]
        stack.push_async_callback(lambda: asyncio.gather(*(front.stop(GRACE_S) for front in fronts)))
        addresses = {"grpc": listener.address}
        if config.http:
            fronts.append(http := HttpListener(config.http, relay))
            addresses["http"] = http.address
        log.info("serving %s", ", ".join(f"{front} on {address}" for front, address in addresses.items()))
        announce(addresses)
        await stop.wait()
