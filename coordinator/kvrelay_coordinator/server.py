"""A coordinator's life: listen, serve, and give running streams a moment to finish."""

import asyncio
import logging
from contextlib import AsyncExitStack

from kvrelay.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server
from kvrelay.v1.models_pb2_grpc import add_ModelServiceServicer_to_server
from kvrelay.v1.operator_pb2_grpc import add_OperatorServiceServicer_to_server, add_RequestServiceServicer_to_server
from kvrelay_common.memory import keep_freed_memory
from kvrelay_common.network import Listener
from kvrelay_common.process import Announce, cancel, first_of
from kvrelay_coordinator.api.grpc.inference import InferenceService, gate
from kvrelay_coordinator.api.grpc.models import ModelService
from kvrelay_coordinator.api.grpc.operations import OperatorService
from kvrelay_coordinator.api.grpc.requests import RequestService
from kvrelay_coordinator.api.http.listener import HttpListener
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.fleet import membership
from kvrelay_coordinator.fleet.fleet import Fleet
from kvrelay_coordinator.observe.otel import start_spans
from kvrelay_coordinator.requests.relay import Relay

log = logging.getLogger(__name__)

# Freed memory that is kept for the next requests.
_KEPT_HEAP_BYTES = 8 << 20
_SERVICES = tuple(f"kvrelay.v1.{name}Service" for name in ("Inference", "Operator", "Request", "Model"))


async def _report_health(listener: Listener, fleet: Fleet, relay: Relay) -> None:
    while True:
        await listener.set_serving(serving := relay.is_ready)
        while relay.is_ready == serving:
            await fleet.changed()


def _grpc_listeners(config: CoordinatorConfig, relay: Relay) -> dict[str, Listener]:
    security = config.security
    front_gate = gate(security, relay.observer.metrics.keys)
    listeners = {"grpc": Listener(config.grpc, _SERVICES, tls=security.front_tls(), gate=front_gate)}
    if config.operator_grpc:
        # gRPC's Python server asks every caller of a port for a certificate, or none, so this takes a second port.
        listeners["operator_grpc"] = Listener(config.operator_grpc, _SERVICES, tls=security.node_tls())
    return listeners


async def _all_ready(fleet: Fleet) -> None:
    while not all(view.ready for view in fleet.views):
        await fleet.changed()


async def serve(
    config: CoordinatorConfig, stop: asyncio.Event, announce: Announce, workers: membership.WorkerList | None = None
) -> None:
    """Runs a coordinator until `stop` is set. Raises ConfigurationError or ListenError if it cannot start.

    `workers` takes the place of the config's list, for a caller that may change it.
    """
    config.check()
    keep_freed_memory(_KEPT_HEAP_BYTES)
    async with AsyncExitStack() as stack:
        fleet = Fleet(
            config.worker_timeout,
            config.security.node,
            strict_models=config.strict_models,
            default_model=config.default_model,
            expect_models=config.expect_models,
        )
        stack.push_async_callback(fleet.close)
        sources = membership.follow(fleet, workers or membership.WorkerList(config.workers), config.etcd)
        stack.push_async_callback(cancel, *sources)
        if spans := start_spans():
            stack.push_async_callback(spans.close)
        relay = Relay(config, fleet, spans)
        stack.push_async_callback(relay.close)
        listeners = _grpc_listeners(config, relay)
        fronts: list[Listener | HttpListener] = []
        stack.push_async_callback(lambda: asyncio.gather(*(front.stop(config.shutdown_grace) for front in fronts)))
        stack.callback(relay.stopping, config.shutdown_grace)  # runs just before the fronts stop
        for listener in listeners.values():
            add_InferenceServiceServicer_to_server(InferenceService(relay), listener.server)  # type: ignore[arg-type]
            add_OperatorServiceServicer_to_server(OperatorService(fleet), listener.server)  # type: ignore[arg-type]
            add_RequestServiceServicer_to_server(RequestService(relay), listener.server)  # type: ignore[arg-type]
            add_ModelServiceServicer_to_server(ModelService(fleet.supply), listener.server)  # type: ignore[arg-type]
            stack.push_async_callback(cancel, asyncio.create_task(_report_health(listener, fleet, relay)))
            await listener.server.start()
            fronts.append(listener)
        addresses = {name: listener.address for name, listener in listeners.items()}
        if config.http:
            fronts.append(http := HttpListener(config.http, relay, config.security))
            addresses["http"] = http.address
        log.info("serving %s", ", ".join(f"{front} on {address}" for front, address in addresses.items()))
        stopping = asyncio.create_task(stop.wait())
        stack.push_async_callback(cancel, stopping)
        if config.announce_when_ready:
            stack.push_async_callback(cancel, ready := asyncio.create_task(_all_ready(fleet)))
            await first_of(ready, stopping)
        announce(addresses)
        for finished in await first_of(stopping, *sources):  # a source ends only by a bug, which must not pass unseen
            finished.result()
