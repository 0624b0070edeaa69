"""Every kind of fault. A kind is one entry in KINDS: a coroutine that does harm, waits, undoes it and says what it did.

Faults of one lane never overlap, so each may undo all that it finds. The lanes run side by side.
"""

import asyncio
import functools
import os
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import grpc

from kvrelay import AsyncClient
from kvrelay.errors import ClusterStartError, InvalidRequestError, KvrelayError, UnavailableError
from kvrelay.v1 import operator_pb2 as opb
from kvrelay.v1.operator_pb2_grpc import OperatorServiceStub
from kvrelay_chaos import accidents, blows, host_faults, lender_faults, reload_faults
from kvrelay_chaos.blows import CRAWL_STEP_S, Blow, a_coordinator, around_timeout_s, midstream, names
from kvrelay_chaos.blows import Kind as Kind
from kvrelay_chaos.blows import Lane as Lane
from kvrelay_chaos.blows import Victims as Victims
from kvrelay_chaos.cluster import Cluster, Link, LinkKind
from kvrelay_chaos.engine_faults import ENGINE_FAULTS, SUBTLE_FAULTS
from kvrelay_chaos.frame_faults import FRAME_FAULTS, GROSS_FAULTS, LOGITS_FAULTS
from kvrelay_chaos.proxy import Direction
from kvrelay_chaos.rig import WorkerNode
from kvrelay_chaos.settings import Settings

# Longer than gRPC's keepalive takes to give a connection up.
_LONG_PARTITION_S = 11.0
_LONGEST_PAUSE_S, _LONGEST_DRAIN_S = 7.0, 3.0
# In the line that a worker logs once it serves.
_LOADED = " as decode: "
_TINY_ARMED_S, _REAL_ARMED_S = 2.0, 15.0


def _a_worker(cluster: Cluster, rng: random.Random) -> Sequence[WorkerNode]:
    # Only a decode worker's loss breaks a stream that is under way.
    return [rng.choice([*cluster.workers, *cluster.decode])]


async def _pause_coordinator(cluster: Cluster, rng: random.Random) -> Blow:
    """For well over the time after which it gives up on a silent worker, and less than its peers wait for it."""
    (node,) = a_coordinator(cluster, rng)
    node.freeze()
    try:
        await asyncio.sleep(min(2.5 * cluster.settings.worker_timeout, _LONGEST_PAUSE_S))
    finally:
        node.thaw()
    return Blow(node.name)


async def _spoil_weights(truncate: bool, cluster: Cluster, rng: random.Random) -> Blow:
    worker = cluster.decode[-1]
    if cluster.expendable_file is None:
        return Blow(worker.name, landed=False)
    loads = worker.log().count(_LOADED)
    with accidents.spoiled_weights(cluster.expendable_file, truncate=truncate):
        await asyncio.sleep(rng.uniform(0.05, 2.0))
    deadline_s = time.monotonic() + cluster.settings.patience
    while worker.log().count(_LOADED) == loads:
        if not worker.alive or time.monotonic() > deadline_s:
            raise ClusterStartError(f"{worker.name} did not load its weights afresh:\n{worker.log()[-2000:]}")
        await asyncio.sleep(0.1)
    return Blow(worker.name, disabled=[worker])


async def _break_engine(cluster: Cluster, rng: random.Random) -> Blow:
    """Every step fails until the worker has rebuilt its context."""
    worker = rng.choice(cluster.decode)
    worker.faults.hold("broken", "until_rebuilt")
    await asyncio.sleep(1.0)
    landed = not worker.faults.held("broken")
    worker.faults.release("broken")  # or it could strike later, together with a state fault
    return Blow(worker.name, landed)


async def _move_streams(damaged: bool, cluster: Cluster, rng: random.Random) -> Blow:
    """Drains a decode worker and lets it take work again. If `damaged`, the first state that it sends is."""
    worker = rng.choice(cluster.decode)
    tickets = [worker.faults.arm(rng.choice([*FRAME_FAULTS, *LOGITS_FAULTS]), section=0)] if damaged else []
    worker.faults.hold("slow", CRAWL_STEP_S)  # or its answers would end before they could move
    async with cluster.open_channel(worker) as channel:
        operator = OperatorServiceStub(channel)
        try:
            landed = (await operator.Drain(opb.DrainRequest(), timeout=_LONGEST_DRAIN_S)).moved > 0
        except grpc.aio.AioRpcError:  # a partition keeps a call of its open
            landed = True
        finally:
            worker.faults.release("slow")
            for ticket in tickets:
                worker.faults.disarm(ticket)
        await operator.Undrain(opb.UndrainRequest(), timeout=cluster.settings.patience)
    return Blow(worker.name, landed, disabled=[worker])


async def _send_hostile_prompt(cluster: Cluster, rng: random.Random) -> Blow:
    """It must be refused. What it does to others shows in their answers, and in any server's death."""
    name, options = accidents.hostile_request(rng)
    try:
        async with AsyncClient(cluster.addresses, connect_timeout=15, **cluster.client(0)) as sdk:
            await sdk.generate(**options, timeout=cluster.settings.patience)
    except InvalidRequestError:
        return Blow(name)
    except UnavailableError:  # another lane's fault was in its way
        pass
    except KvrelayError as error:
        cluster.incident("hostile", f"a prompt of {name} ended in {error.code}: {error.message}")
    else:
        cluster.incident("hostile", f"a prompt of {name} was answered")
    return Blow(name, landed=False)


async def _hold(condition: str, value: object, cluster: Cluster, rng: random.Random) -> Blow:
    (worker,) = _a_worker(cluster, rng)
    worker.faults.hold(condition, value)
    try:
        await asyncio.sleep(around_timeout_s(cluster, rng))
    finally:
        worker.faults.release(condition)
    return Blow(worker.name, disabled=[worker] if condition == "hang" else [])


def _a_link(kind: LinkKind, cluster: Cluster, rng: random.Random) -> Link:
    targets = [
        *cluster.coordinators,
        *cluster.decode,
        *([*cluster.prefill, *cluster.hosts] if kind == "control" else ()),
    ]
    named = {node.name for node in targets}
    return rng.choice([link for link in cluster.links if link.kind == kind and link.target in named])


async def _reset(kind: LinkKind, cluster: Cluster, rng: random.Random) -> Blow:
    link = _a_link(kind, cluster, rng)
    return Blow(f"{link.source}>{link.target}", landed=link.proxy.reset() > 0)


async def _degrade(how: str, kind: LinkKind, cluster: Cluster, rng: random.Random) -> Blow:
    link = _a_link(kind, cluster, rng)
    proxy, length_s = link.proxy, rng.uniform(0.5, 2.0)
    direction: Direction = "both"
    if how == "partition":
        direction = "up" if rng.random() < 0.5 else "down"
        length_s = _LONG_PARTITION_S if rng.random() < 0.15 else around_timeout_s(cluster, rng)
    before_bytes = proxy.offered_bytes(direction)
    if how == "partition":
        proxy.partition(direction)
    elif how == "delay":
        proxy.delay(rng.uniform(0.02, 0.3))
    else:
        proxy.cap(rng.uniform(1, 10) * (100e3 if kind == "state" else 5e3))
    try:
        await asyncio.sleep(length_s)
        landed = proxy.offered_bytes(direction) > before_bytes
    finally:
        proxy.heal()
    return Blow(f"{link.source}>{link.target}" + ("" if direction == "both" else f" {direction}"), landed)


async def _arm(fault: str, roles: Sequence[str], cluster: Cluster, rng: random.Random) -> Blow:
    """Arms every worker of one role, since the planner may leave any one of them idle. The first to strike ends it."""
    role, section = rng.choice(roles), rng.randrange(3)
    workers = [worker for worker in cluster.workers if worker.options["role"] == role]
    tickets = {worker: worker.faults.arm(fault, section=section) for worker in workers}
    armed_s, limit_s = time.monotonic(), _REAL_ARMED_S if cluster.settings.model else _TINY_ARMED_S

    def struck() -> list[WorkerNode]:
        return [worker for worker, ticket in tickets.items() if worker.faults.has_landed(ticket)]

    try:
        while not struck() and time.monotonic() - armed_s < limit_s:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    finally:
        for worker, ticket in tickets.items():
            worker.faults.disarm(ticket)
    return Blow(names(struck() or workers), bool(struck()), time.monotonic() - armed_s)


def _spoil(how: str, path: Path, rng: random.Random) -> None:
    if how == "deleted":
        path.unlink()
        return
    with path.open("r+b") as file:
        offset = rng.randrange(path.stat().st_size)
        if how == "truncated":
            file.truncate(offset)
        else:
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


async def _spoil_cache(how: str, cluster: Cluster, rng: random.Random) -> Blow:
    """Half of one worker's cache files."""
    worker, spoiled = rng.choice(cluster.workers), 0
    for path in sorted(Path(worker.options["cache_dir"]).glob("*/*.kvc")):  # noqa: ASYNC240
        with suppress(OSError, ValueError, IndexError):  # evicted meanwhile, or already empty
            if rng.random() < 0.5:
                _spoil(how, path, rng)
                spoiled += 1
    return Blow(worker.name, landed=spoiled > 0)


_on = functools.partial
_LINKS: tuple[LinkKind, ...] = ("client", "control", "state")

KINDS: dict[str, Kind] = {
    "kill": midstream(blows.kill, _a_worker, 2.0),
    "restart": midstream(blows.kill, _a_worker, 0.0),
    "freeze": midstream(blows.freeze, _a_worker),
    "drain": midstream(blows.drain, _a_worker),
    "hang": midstream(_hold, "hang", True),
    "slow": Kind("process", _on(_hold, "slow", 0.02)),
    "kill_decoders": midstream(blows.kill, lambda cluster, _: cluster.decode, 1.0),
    "kill_workers": midstream(blows.kill, lambda cluster, _: cluster.workers, 0.0),
    "coordinator_kill": midstream(blows.kill, a_coordinator, 1.0),
    "coordinator_freeze": midstream(blows.freeze, a_coordinator),
    "coordinator_drain": midstream(blows.drain, a_coordinator),
    "coordinator_pause": midstream(_pause_coordinator),
    "weights_overwritten": midstream(_spoil_weights, False),
    "weights_truncated": midstream(_spoil_weights, True),
    "move": midstream(_move_streams, False),
    "move_damaged": midstream(_move_streams, True),
    # A state fault that met the new context's test prompt would rightly make the worker exit.
    "engine_breaks": midstream(_break_engine)._replace(stills=("state",)),
    "hostile_prompt": Kind("state", _send_hostile_prompt),
    **{f"{link}_reset": Kind("network", _on(_reset, link)) for link in _LINKS},
    **{
        f"{link}_{how}": Kind("network", _on(_degrade, how, link))
        for link in _LINKS
        for how in ("partition", "delay", "cap")
    },
    **{f"cache_{how}": Kind("state", _on(_spoil_cache, how)) for how in ("flipped", "truncated", "deleted")},
    **{name: Kind("state", _on(_arm, name, ["prefill"])) for name in (*FRAME_FAULTS, *GROSS_FAULTS, *LOGITS_FAULTS)},
    **{name: Kind("state", _on(_arm, name, ["prefill", "decode"])) for name in (*ENGINE_FAULTS, *SUBTLE_FAULTS)},
    **lender_faults.KINDS,
    **host_faults.KINDS,
    **reload_faults.KINDS,
}


def equipped(settings: Settings) -> Settings:
    """The settings, with the hosts, lenders or reloads that the faults in `only` need."""
    needs = {KINDS[name].needs for name in settings.only}
    return replace(
        settings,
        hosts=settings.hosts or (2 if "hosts" in needs else 0),
        lenders=settings.lenders or (2 if "lenders" in needs else 0),
        reloads=settings.reloads or "reloads" in needs,
    )


def chosen(settings: Settings) -> list[str]:
    """The faults of a run: those in `only`, or else all that its cluster has the parts for."""
    possible = [name for name, kind in KINDS.items() if kind.needs is None or getattr(settings, kind.needs)]
    return list(dict.fromkeys(settings.only or possible))
