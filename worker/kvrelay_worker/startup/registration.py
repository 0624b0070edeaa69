"""Lists a worker in etcd, at the address by which others can reach it."""

import asyncio
import ipaddress
import socket
from contextlib import suppress

from kvrelay_common.etcd import Registry
from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.network import is_wildcard, join_address, split_address


def _source_towards(host: str, port: int) -> str | None:
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as route:
                route.connect(target)  # sends nothing
                return str(route.getsockname()[0])
    return None


def _own_host(etcd: EtcdConfig) -> str:
    """The address from which this host reaches etcd. Of its many, that one is on the cluster's network."""
    members = [split_address(url.partition("://")[2]) for url in etcd.urls]
    hosts = [host for member in members if (host := _source_towards(*member))]
    if not hosts:
        raise OSError("there is no route to any member")
    return next((host for host in hosts if not ipaddress.ip_address(host).is_loopback), socket.gethostname())


async def register(etcd: EtcdConfig, instance: str, address: str) -> None:
    """Keeps the worker listed until it is cancelled. `address` is its advertised one, or the one it listens on."""

    async def find_address() -> str:
        if not is_wildcard(address):
            return address
        return join_address(await asyncio.to_thread(_own_host, etcd), split_address(address)[1])

    await Registry(etcd).register(instance, find_address)
