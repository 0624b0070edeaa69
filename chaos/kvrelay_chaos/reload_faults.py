"""Reloads, good and bad. Each fault checks its own effect: a good file must come into use, and a bad one must not."""

import asyncio
import random
import signal
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from kvrelay import AsyncClient
from kvrelay._credentials import CERT_FILE, KEY_FILE, Credentials
from kvrelay.errors import AuthenticationError, KvrelayError
from kvrelay_chaos import blows
from kvrelay_chaos.blows import Blow, Kind, Lane
from kvrelay_chaos.cluster import Cluster
from kvrelay_chaos.rig import CoordinatorNode, Node
from kvrelay_chaos.server_files import CONFIG_FILE, KEYS_FILE, ServerFiles, new_secret, rename_over
from kvrelay_common import certificates
from kvrelay_common.network import split_address

_APPLIED, _REFUSED = "reloaded after ", "refused to reload after "
_CALL_S = 5.0


def _files(cluster: Cluster) -> ServerFiles:
    assert cluster.files
    return cluster.files


async def _takes_key(cluster: Cluster, node: CoordinatorNode, key: str) -> bool | None:
    """None if it cannot be asked now."""
    if not cluster.is_up(node):
        return None
    try:
        async with AsyncClient(node.address, **_files(cluster).holder_of(key)) as sdk:
            await sdk.status(timeout=_CALL_S)
    except AuthenticationError:
        return False
    except (KvrelayError, TimeoutError):
        return None
    return True


async def _expect_keys(cluster: Cluster, node: CoordinatorNode, taken: str, refused: str) -> None:
    async def is_so() -> bool:
        return [await _takes_key(cluster, node, key) for key in (taken, refused)] == [True, False]

    await blows.expect(cluster, is_so, f"{node.name} does not go by the keys of its last good file")


async def _shown_certificate(cluster: Cluster, node: Node) -> bytes | None:
    """What a new connection is shown, in DER. None if there is none now."""
    if not cluster.is_up(node):
        return None
    context = Credentials(**cluster.operator).context
    assert context
    context.set_alpn_protocols(["h2"])
    try:
        async with asyncio.timeout(_CALL_S):
            _, writer = await asyncio.open_connection(*split_address(node.address), ssl=context)
    except OSError:
        return None
    connection = writer.get_extra_info("ssl_object")
    shown: bytes | None = connection.getpeercert(binary_form=True) if connection else None
    writer.transport.abort()
    return shown


async def _expect_certificate(cluster: Cluster, node: Node, pem: str) -> None:
    async def is_shown() -> bool:
        return await _shown_certificate(cluster, node) == ssl.PEM_cert_to_DER_cert(pem)

    await blows.expect(cluster, is_shown, f"{node.name} does not show the certificate of its last good files")


def _listed(cluster: Cluster, node: CoordinatorNode) -> dict[str, str]:
    """The address by which a coordinator calls each worker and host."""
    return {link.target: link.proxy.address for link in cluster.links if link.source == node.name}


async def _expect_listed(cluster: Cluster, node: CoordinatorNode, address: str, *, listed: bool) -> None:
    async def is_so() -> bool:
        if not (status := await cluster.status_of(node)):
            return False
        states = {each.address: each.state for each in status.workers} | {h.address: h.state for h in status.hosts}
        return address in states if listed else states.get(address, "draining") == "draining"

    await blows.expect(cluster, is_so, f"{node.name} does not go by the workers of its last good file")


def _hang_up(cluster: Cluster, node: Node) -> None:
    if cluster.is_up(node):
        node.child.process.send_signal(signal.SIGHUP)


def _perhaps_hang_up(cluster: Cluster, node: Node, rng: random.Random) -> None:
    """Half of the time, a server has to notice a change by itself."""
    if rng.random() < 0.5:
        _hang_up(cluster, node)


async def _logs(cluster: Cluster, node: Node, words: str, cause: Callable[[], None]) -> bool:
    """Calls `cause`, and waits for the words in the server's log. False if the server starts afresh first."""
    process, offset = node.child.process, node.log_bytes
    cause()

    async def has_news() -> bool:
        news = node.log(offset)
        return words in news or process.poll() is not None or (node in cluster.workers and ": serving " in news)

    await blows.expect(cluster, has_news, f"{node.name} never logged {words!r}")
    return words in node.log(offset)


@asynccontextmanager
async def _spoiled(
    cluster: Cluster, node: Node, path: Path, content: bytes | None, rng: random.Random
) -> AsyncIterator[bool]:
    """Within the block a file is bad, or with None is gone. Gives whether the server has refused it."""
    good = await asyncio.to_thread(path.read_bytes)

    def spoil() -> None:
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content)
        _perhaps_hang_up(cluster, node, rng)

    try:
        yield await _logs(cluster, node, _REFUSED, spoil)
        await asyncio.sleep(rng.uniform(0, 1.0))
    finally:
        rename_over(path, good)


async def _hangup(cluster: Cluster, rng: random.Random) -> Blow:
    node = rng.choice(cluster.nodes)
    landed = cluster.is_up(node) and await _logs(cluster, node, f"{_APPLIED}SIGHUP", lambda: _hang_up(cluster, node))
    return Blow(node.name, landed)


async def _change_keys(cluster: Cluster, rng: random.Random) -> Blow:
    files, node = _files(cluster), rng.choice(cluster.coordinators)
    old = files.guest_keys[node.name]
    files.renew_guest_key(node.name)
    _perhaps_hang_up(cluster, node, rng)
    await _expect_keys(cluster, node, files.guest_keys[node.name], old)
    return Blow(node.name)


async def _break_keys(cluster: Cluster, rng: random.Random) -> Blow:
    files, node, new = _files(cluster), rng.choice(cluster.coordinators), new_secret()
    sound = files.keys_text(new).encode()
    content = rng.choice([None, b"", sound[:-5], sound + b"max-runing = 1\n", sound + b'priority = "high"\n'])
    async with _spoiled(cluster, node, files.path(node.name, KEYS_FILE), content, rng) as landed:
        await _expect_keys(cluster, node, files.guest_keys[node.name], new)
    return Blow(node.name, landed)


async def _change_workers(cluster: Cluster, rng: random.Random) -> Blow:
    """A worker or a host leaves one coordinator's list, and joins it again."""
    files, node = _files(cluster), rng.choice(cluster.coordinators)
    member: Node = rng.choice([*cluster.workers, *cluster.hosts[1:]])
    addresses = _listed(cluster, node)
    for listed in (False, True):
        files.list_workers(node.name, [address for name, address in addresses.items() if listed or name != member.name])
        _perhaps_hang_up(cluster, node, rng)
        await _expect_listed(cluster, node, addresses[member.name], listed=listed)
        await asyncio.sleep(0 if listed else rng.uniform(0, 1.0))
    return Blow(f"{node.name}>{member.name}")


async def _break_workers(cluster: Cluster, rng: random.Random) -> Blow:
    node = rng.choice(cluster.coordinators)
    first, *_, last = _listed(cluster, node).values()
    content = rng.choice([None, b"", f'workers = ["{first}"'.encode(), f'workers = ["{first}"]\nrout = 1'.encode()])
    async with _spoiled(cluster, node, _files(cluster).path(node.name, CONFIG_FILE), content, rng) as landed:
        await _expect_listed(cluster, node, last, listed=True)
    return Blow(node.name, landed)


async def _renew_certificate(cluster: Cluster, rng: random.Random) -> Blow:
    files, node = _files(cluster), rng.choice(cluster.nodes)
    files.renew_certificate(node.name)
    _perhaps_hang_up(cluster, node, rng)
    await _expect_certificate(cluster, node, files.path(node.name, CERT_FILE).read_text())
    return Blow(node.name)


async def _break_certificate(cluster: Cluster, rng: random.Random) -> Blow:
    """The certificate or its key is missing, empty, cut short, or another's."""
    files, node = _files(cluster), rng.choice(cluster.nodes)
    foreign = certificates.issue(certificates.new_authority(), [node.name], 1)
    file, other = rng.choice([(CERT_FILE, foreign.cert_pem), (KEY_FILE, foreign.key_pem)])
    content, pem = rng.choice([None, b"", other[:100], other]), files.path(node.name, CERT_FILE).read_text()
    async with _spoiled(cluster, node, files.path(node.name, file), content, rng) as landed:
        await _expect_certificate(cluster, node, pem)
    return Blow(node.name, landed)


def _kind(strike: Callable[[Cluster, random.Random], Awaitable[Blow]], *stills: Lane) -> Kind:
    return Kind("reload", strike, "reloads", stills)


KINDS: dict[str, Kind] = {
    "hangup": _kind(_hangup),
    "keys_changed": _kind(_change_keys),
    "workers_changed": _kind(_change_workers),
    "certificate_renewed": _kind(_renew_certificate),
    # No server can start on a bad file, so none may be killed meanwhile.
    "keys_broken": _kind(_break_keys, "process"),
    "workers_broken": _kind(_break_workers, "process"),
    "certificate_broken": _kind(_break_certificate, "process", "host"),
}
