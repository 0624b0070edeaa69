"""A host's life: listen, offer its models, and stop its workers."""

import asyncio
import logging
import socket
import time
from collections.abc import Coroutine, Mapping
from contextlib import AsyncExitStack
from typing import Any

from kvrelay.errors import ConfigurationError
from kvrelay.v1.host_pb2_grpc import add_HostServiceServicer_to_server
from kvrelay.v1.operator_pb2_grpc import add_OperatorServiceServicer_to_server
from kvrelay_cli.host.config import HostConfig
from kvrelay_cli.host.folder import Folder
from kvrelay_cli.host.host import Host
from kvrelay_cli.host.launcher import Launcher
from kvrelay_cli.host.service import HostService, OperatorService
from kvrelay_common import hangups
from kvrelay_common.network import Listener, split_address
from kvrelay_common.process import Announce, cancel, first_of, keep_running
from kvrelay_common.security import Gate
from kvrelay_worker.config.node import NodeConfig

log = logging.getLogger(__name__)

_SERVICES = ("kvrelay.v1.HostService", "kvrelay.v1.OperatorService")


async def serve(
    config: HostConfig, folder: Folder, node_flags: Mapping[str, Any], stop: asyncio.Event, announce: Announce
) -> None:
    """Runs a host until `stop` is set. Raises ConfigurationError or ListenError if it cannot start."""
    security = config.security
    node = NodeConfig(listen=config.listen, advertise=config.advertise, metrics=config.metrics, security=security)
    node.check_addresses()
    try:
        listing = folder.scan(time.monotonic())
    except OSError as error:
        raise ConfigurationError(f"cannot read --models-dir {error.filename}: {error.strerror}") from None
    async with AsyncExitStack() as stack:
        gate = Gate(lambda _, headers: security.admit_node(headers))
        listener = Listener(config.listen, _SERVICES, tls=security.node_tls(), gate=gate)
        host_id = config.id or f"{socket.gethostname()}:{split_address(listener.address)[1]}"
        launcher = Launcher(config, host_id, node_flags)
        stack.push_async_callback(launcher.close)
        host = Host(config, host_id, folder, launcher)
        host.take_listing(listing)
        stack.enter_context(hangups.listening(host.pass_hangup_on))
        service = HostService(host)
        add_HostServiceServicer_to_server(service, listener.server)  # type: ignore[arg-type]
        operations = OperatorService(host, listener.set_serving, stop)
        add_OperatorServiceServicer_to_server(operations, listener.server)  # type: ignore[arg-type]
        await listener.set_serving(True)
        await listener.server.start()
        stack.push_async_callback(listener.stop, None)
        work: list[Coroutine[Any, Any, object]] = [stop.wait(), keep_running("keeping time", host.keep_time)]
        work.append(keep_running("following the folder", host.follow_folder))
        work.append(keep_running("following the credentials", host.follow_credentials))
        if config.etcd:
            from kvrelay_worker.startup.registration import register

            work.append(register(config.etcd, service.instance, config.advertise or listener.address))
        tasks = [asyncio.create_task(coroutine) for coroutine in work]
        stack.push_async_callback(cancel, *tasks)
        stack.push_async_callback(host.close)
        stack.push_async_callback(listener.set_serving, False)
        if not listing.offers:
            log.warning("there is no GGUF file in %s yet", folder.path)
        log.info("serving %s on %s, with these ports for workers: %s", folder.path, listener.address, launcher.ports)
        announce({"listen": listener.address})
        for finished in await first_of(*tasks):
            finished.result()
