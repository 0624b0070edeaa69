"""Addresses, and gRPC channels and servers with the options that a cluster needs."""

import asyncio
import functools
import ipaddress
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar, cast

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay._credentials import Credentials
from kvrelay.errors import KvrelayError, to_rpc_status
from kvrelay_common.channels import RenewingChannel
from kvrelay_common.health import Health
from kvrelay_common.limits import MAX_MESSAGE_BYTES
from kvrelay_common.tracebacks import forget_frames

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

# Names a worker's process, in the initial metadata of its reports.
INSTANCE_HEADER = "kvrelay-instance"
# A little over the time limit for one connection attempt, whose failure says more than a deadline does.
PROBE_S = 5.0


class ListenError(Exception):
    """A server cannot have its address. The message is for the operator."""


def split_address(address: str) -> tuple[str, int]:
    """Reads host:port. Raises ValueError."""
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535 or (":" in host and not bracketed):
        raise ValueError(f"{address!r} is not host:port (an IPv6 host goes in brackets)")
    return host[1:-1] if bracketed else host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def ip_of(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """The IP address in host:port, or None if the host is a name."""
    try:
        return ipaddress.ip_address(split_address(address)[0])
    except ValueError:
        return None


def is_wildcard(address: str) -> bool:
    return (ip := ip_of(address)) is not None and ip.is_unspecified


def is_loopback(address: str) -> bool:
    """Whether only this machine can reach the address. Raises ListenError for a name that does not resolve."""
    return all(ipaddress.ip_address(target[0]).is_loopback for *_, target in _targets(address))


def with_host(address: str, host: str) -> str:
    """For `open_channel`: an address, with the DNS name that led to it, which its certificate has to be for."""
    return f"{host}@{address}" if host else address


def without_host(address: str) -> str:
    return address.rpartition("@")[2]


def _targets(address: str) -> list[Any]:
    try:
        return socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ListenError(f"cannot listen on {address}: {getattr(error, 'strerror', error)}") from None


def bind(address: str) -> socket.socket:
    """Opens a listening socket. Raises ListenError."""
    family, *_, target = _targets(address)[0]
    both = family == socket.AF_INET6 and is_wildcard(address) and socket.has_dualstack_ipv6()  # as gRPC does
    try:
        return socket.create_server(target, family=family, backlog=1024, dualstack_ipv6=both)
    except OSError as error:
        cause = (error.strerror or str(error)).split(" (while")[0]
        raise ListenError(f"cannot listen on {address}: {cause}") from None


def _options(message_bytes: int) -> list[tuple[str, int]]:
    return [
        ("grpc.max_send_message_length", -1),
        ("grpc.max_receive_message_length", message_bytes),
        # Pings notice a peer that went silent. They are answered outside Python, so a busy process is not silent.
        ("grpc.keepalive_time_ms", 2000),
        ("grpc.keepalive_timeout_ms", 8000),
        ("grpc.http2.ping_timeout_ms", 8000),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def open_channel(address: str, credentials: Credentials | None = None) -> grpc.aio.Channel:
    """Opens a channel to another node, which reconnects quickly, follows reloads and never goes through a proxy."""
    options = [
        *_options(-1),
        ("grpc.enable_http_proxy", 0),
        # A new channel then means a new connection, free of an old one's backoff.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.min_reconnect_backoff_ms", 4000),  # despite its name, the time limit for one connection attempt
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        # Transparent retries would keep every sent frame in memory.
        ("grpc.enable_retries", 0),
    ]
    host, _, address = address.rpartition("@")
    if credentials and (credentials.tls or credentials.headers):
        return cast(grpc.aio.Channel, RenewingChannel(credentials, f"dns:///{address}", options, host))
    return grpc.aio.insecure_channel(f"dns:///{address}", options)


def describe_failure(error: grpc.aio.AioRpcError) -> str:
    """A failed call's status and cause, in one short line."""
    details = (error.details() or "").removeprefix("failed to connect to all addresses; last error: ")
    return f"{error.code().name}: {details.removeprefix('UNKNOWN: ').removeprefix('UNAVAILABLE: ')}"[:300]


def typed_errors(handler: Handler) -> Handler:
    """For a servicer's method: a KvrelayError ends the call with its status."""

    @functools.wraps(handler)
    async def guarded(service: object, request: object, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        try:
            return await handler(service, request, context)
        except KvrelayError as error:
            status = to_rpc_status(error)
            forget_frames(error)
        except (grpc.aio.InternalError, asyncio.InvalidStateError):
            return None  # a write to a peer that has left: there is nobody to tell
        del request  # gRPC keeps the exception that an abort raises, and so this frame, in a reference cycle
        return await context.abort(*status)

    return cast(Handler, guarded)


class Listener:
    """A gRPC server with health checking and reflection."""

    def __init__(
        self,
        address: str,
        services: Sequence[str],
        message_bytes: int = MAX_MESSAGE_BYTES,
        *,
        tls: grpc.ServerCredentials | None = None,
        gate: grpc.aio.ServerInterceptor | None = None,
    ) -> None:
        options = [
            *_options(message_bytes),
            ("grpc.so_reuseport", 0),  # else two servers share a port in silence
            ("grpc.http2.min_ping_interval_without_data_ms", 500),
            ("grpc.http2.max_ping_strikes", 0),
            ("grpc.keepalive_permit_without_calls", 1),
        ]
        self.server = grpc.aio.server(options=options, interceptors=[gate] if gate else None)
        self._health = Health(services)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server)
        bind(address).close()  # gRPC's own error does not name the cause
        try:
            port = self.server.add_secure_port(address, tls) if tls else self.server.add_insecure_port(address)
        except RuntimeError:
            raise ListenError(f"cannot listen on {address}") from None
        self.address = join_address(split_address(address)[0], port)

    async def set_serving(self, serving: bool) -> None:
        """Sets what health checks answer."""
        self._health.set_serving(serving)

    async def stop(self, grace_s: float | None) -> None:
        """Ends health watches at once, and gives other calls `grace_s` to finish."""
        await self._health.close()
        await self.server.stop(grace_s)
