"""Tells the fleet who its workers are: fixed addresses, the addresses behind DNS names, and those in etcd."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.logs import fields
from kvrelay_common.network import ip_of, join_address, split_address
from kvrelay_common.process import cancel, keep_running
from kvrelay_coordinator.fleet.fleet import Fleet

log = logging.getLogger(__name__)

_RESOLVE_S = 1.0


def _resolve(name: str) -> list[str]:
    host, port = split_address(name)
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return sorted({join_address(str(target[0]), port) for *_, target in found})


def _one_family(addresses: list[str], fleet: Fleet) -> list[str]:
    """Keeps the IPv4 or the IPv6 addresses, since a host with both is one worker. All stay until one answers."""
    ipv6 = [address for address in addresses if address.startswith("[")]
    ipv4 = [address for address in addresses if address not in ipv6]
    return next((family for family in (ipv4, ipv6) if any(map(fleet.answers, family))), addresses)


async def _follow_name(fleet: Fleet, name: str) -> NoReturn:
    addresses, failing = list[str](), False
    while True:
        try:
            addresses, failing = _one_family(await asyncio.to_thread(_resolve, name), fleet), False
        except (OSError, UnicodeError) as error:
            if not failing:
                log.warning("cannot resolve %s: %s", name, error)
            failing = True
            # A resolver that is down says nothing about the workers, and one that has lost the name may be wrong.
            if getattr(error, "errno", None) != socket.EAI_AGAIN:
                addresses = list(filter(fleet.answers, addresses))
        # With no address, the name itself stands in `status` as an unreachable worker.
        fleet.set_members(name, addresses or [name], host=split_address(name)[0])
        await asyncio.sleep(_RESOLVE_S)


async def _follow_etcd(fleet: Fleet, config: EtcdConfig) -> NoReturn:
    from kvrelay_common.etcd import Registry

    # A worker whose lease has run out may have lost only etcd, so it stays for as long as it answers.
    await Registry(config).follow(lambda addresses: fleet.set_members("--etcd", addresses, keep_answering=True))


class WorkerList:
    """The addresses and names of --workers, which a reload may replace."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self.addresses = tuple(addresses)
        self.replaced = asyncio.Event()

    def replace(self, addresses: Sequence[str]) -> None:
        added = [address for address in addresses if address not in self.addresses]
        removed = [address for address in self.addresses if address not in addresses]
        if added or removed:
            log.info("the list of workers has changed", extra=fields(added=",".join(added), removed=",".join(removed)))
            self.addresses = tuple(addresses)
            self.replaced.set()


async def _follow_list(fleet: Fleet, workers: WorkerList) -> NoReturn:
    """Keeps a task for each name in the list. A worker that leaves the list finishes what it has."""
    followers: dict[str, asyncio.Task[NoReturn]] = {}
    try:
        while True:
            workers.replaced.clear()
            names = {address for address in workers.addresses if ip_of(address) is None}
            _set_fixed(fleet, workers)
            for name in names - followers.keys():
                following = keep_running(f"resolving {name}", partial(_follow_name, fleet, name))
                followers[name] = asyncio.create_task(following)
            for name in followers.keys() - names:
                await cancel(followers.pop(name))
                fleet.set_members(name, [])
            await workers.replaced.wait()
    finally:
        await cancel(*followers.values())


def _set_fixed(fleet: Fleet, workers: WorkerList) -> None:
    fleet.set_members("--workers", [address for address in workers.addresses if ip_of(address) is not None])


def follow(fleet: Fleet, workers: WorkerList, etcd: EtcdConfig | None) -> list[asyncio.Task[NoReturn]]:
    """Adds the fixed addresses, and starts a task for each source. The caller cancels the tasks."""
    _set_fixed(fleet, workers)
    work = [_follow_list(fleet, workers)]
    if etcd:
        work.append(_follow_etcd(fleet, etcd))
    return list(map(asyncio.create_task, work))
