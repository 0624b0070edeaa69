"""Says what listens at an address that was taken for a coordinator's gRPC port. It sends no secret to find out."""

import http.client
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, cast

import click
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay import CredentialOptions
from kvrelay._credentials import SECRET_OPTIONS, Credentials
from kvrelay._session import CHANNEL_OPTIONS
from kvrelay.errors import AuthenticationError, KvrelayError, UnavailableError
from kvrelay_common.network import split_address

_PROBE_S = 3.0
# What a call to the wrong port ends in. The first is for a method that the server does not have.
_SYMPTOMS = (KvrelayError, AuthenticationError, UnavailableError)
_COORDINATOR = "a coordinator's gRPC port"
_BY_SERVICE = {
    "kvrelay.v1.InferenceService": _COORDINATOR,
    "kvrelay.v1.WorkerService": "a worker's port",
    "kvrelay.v1.HostService": "a host's port",
}
_NODE = "a port that asks for a node's certificate, as a worker's or a host's does"


def _grpc_port(address: str, credentials: Credentials) -> str | None:
    """Health checks need no key, and know only the server's own services."""
    with closing(credentials.open(grpc, address, CHANNEL_OPTIONS)) as channel:
        health: Any = health_pb2_grpc.HealthStub(channel)
        for service, port in _BY_SERVICE.items():
            try:
                health.Check(health_pb2.HealthCheckRequest(service=service), _PROBE_S)
                return port
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise TimeoutError from None
                if error.code() is not grpc.StatusCode.NOT_FOUND:
                    break
    return None


def _unverified() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _speaks_http(address: str) -> bool:
    host, port = split_address(address)
    secure = http.client.HTTPSConnection(host, port, timeout=_PROBE_S, context=_unverified())
    for connection in (http.client.HTTPConnection(host, port, timeout=_PROBE_S), secure):
        with suppress(ConnectionError, ssl.SSLError, http.client.HTTPException), closing(connection):
            connection.request("GET", "/health")
            connection.getresponse().close()
            return True
    return False


def _asks_for_certificate(address: str) -> bool:
    """Under TLS 1.3 a server refuses a caller without a certificate only after the handshake, at the first read."""
    context = _unverified()
    context.set_alpn_protocols(["h2"])
    with socket.create_connection(split_address(address), _PROBE_S) as plain, context.wrap_socket(plain) as secure:
        try:
            return not secure.recv(1)
        except (ssl.SSLError, ConnectionError):
            return True


def port_at(address: str, credentials: Credentials) -> str | None:
    """What kind of port it is, or None if nothing there answers in a known way."""
    with suppress(OSError, UnicodeError):
        if port := _grpc_port(address, credentials) or (credentials.tls and _grpc_port(address, Credentials())):
            return port
        if _speaks_http(address):
            return "an HTTP port"
        if not credentials.cert and _asks_for_certificate(address):
            return _NODE
    return None


@contextmanager
def naming_wrong_ports(
    addresses: Sequence[str], options: CredentialOptions, *, nodes_too: bool = False
) -> Iterator[None]:
    """Replaces a call's error if no address is a coordinator's, or with `nodes_too` a worker's or a host's."""
    try:
        yield
    except KvrelayError as error:
        if type(error) not in _SYMPTOMS:
            raise
        public = cast(CredentialOptions, {name: options.get(name) for name in options.keys() - SECRET_OPTIONS})
        maybe_right = {None, _COORDINATOR, *((*_BY_SERVICE.values(), _NODE) if nodes_too else ())}
        causes = []
        for address in addresses:
            if (port := port_at(address, Credentials(**public))) in maybe_right:
                raise
            causes.append(f"{address} is {port}")
        wanted = "the worker's --listen address, or " if nodes_too else ""
        raise click.ClickException(f"{'; '.join(causes)}: give {wanted}a coordinator's --grpc address") from None
