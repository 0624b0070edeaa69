"""What a kind of fault is, and the blows that any server can be dealt: kill, drain and freeze."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import psutil

from kvrelay.errors import ClusterStartError
from kvrelay_chaos.cluster import Cluster
from kvrelay_chaos.rig import Node

Lane = Literal["process", "network", "state", "host", "reload"]
# The setting that adds a part to the cluster.
Part = Literal["hosts", "lenders", "reloads"]
Victims = Callable[[Cluster, random.Random], Sequence[Node]]

CRAWL_STEP_S = 0.015
_CRAWL_S = 0.5
_POLL_S = 0.1


@dataclass(frozen=True)
class Blow:
    """What one fault did."""

    target: str
    landed: bool = True
    # How long it took to strike.
    after_s: float = 0.0
    disabled: Sequence[Node] = field(default=())


class Kind(NamedTuple):
    """A kind of fault, and the lane in which it runs."""

    lane: Lane
    strike: Callable[[Cluster, random.Random], Awaitable[Blow]]
    needs: Part | None = None
    # Other lanes that stand still while it lasts, since together they would do what no cluster can survive.
    stills: tuple[Lane, ...] = ()


def names(nodes: Sequence[Node]) -> str:
    return ",".join(node.name for node in nodes)


def a_coordinator(cluster: Cluster, rng: random.Random) -> Sequence[Node]:
    return [rng.choice(cluster.coordinators)]


def around_timeout_s(cluster: Cluster, rng: random.Random) -> float:
    """Mostly long enough to be noticed, and sometimes ending at the very moment."""
    return cluster.settings.worker_timeout + rng.uniform(-0.5, 1.5)


async def expect(cluster: Cluster, check: Callable[[], Awaitable[object]], complaint: str) -> None:
    """Waits until the result of `check` is true. Raises ClusterStartError, which ends the run, if patience runs out."""
    deadline_s = time.monotonic() + cluster.settings.patience
    while not await check():
        if time.monotonic() > deadline_s:
            raise ClusterStartError(complaint)
        await asyncio.sleep(_POLL_S)


async def kill(victims: Victims, longest_s: float, cluster: Cluster, rng: random.Random) -> Blow:
    nodes = victims(cluster, rng)
    offspring = {node: node.children(recursive=True) for node in nodes}
    for node in nodes:
        cluster.kill(node)
    await asyncio.sleep(rng.uniform(0, longest_s))
    await asyncio.gather(*map(cluster.bring_up, nodes))
    for node, processes in offspring.items():
        await cluster.expect_gone(node, processes)
    return Blow(names(nodes), disabled=nodes)


async def drain(victims: Victims, cluster: Cluster, rng: random.Random) -> Blow:
    (node,) = victims(cluster, rng)
    await cluster.drain(node)
    await cluster.bring_up(node)
    return Blow(node.name, disabled=[node])


async def freeze(victims: Victims, cluster: Cluster, rng: random.Random) -> Blow:
    (node,) = victims(cluster, rng)
    node.freeze()
    try:
        await asyncio.sleep(around_timeout_s(cluster, rng))
    finally:
        node.thaw()
    return Blow(node.name, disabled=[node])


async def strike_children(
    processes: Sequence[psutil.Process], freezing: bool, cluster: Cluster, rng: random.Random
) -> bool:
    """Kills or freezes one of a server's own processes. False if there was none."""
    if not processes:
        return False
    process = rng.choice(processes)
    try:
        if not freezing:
            process.kill()
            return True
        process.suspend()
    except psutil.NoSuchProcess:
        return False
    try:
        await asyncio.sleep(around_timeout_s(cluster, rng))
    finally:
        with suppress(psutil.NoSuchProcess):  # its parent has given up on it
            process.resume()
    return True


def midstream(strike: Callable[..., Awaitable[Blow]], *arguments: object, needs: Part | None = None) -> Kind:
    """A process fault that first slows the decode workers, or a tiny model's streams would seldom be under way."""

    async def aimed(cluster: Cluster, rng: random.Random) -> Blow:
        started_s = time.monotonic()
        for worker in cluster.decode:
            worker.faults.hold("slow", CRAWL_STEP_S)
        try:
            await asyncio.sleep(_CRAWL_S)
        finally:
            for worker in cluster.decode:
                worker.faults.release("slow")
        after_s = time.monotonic() - started_s
        blow = replace(await strike(*arguments, cluster, rng), after_s=after_s)
        # A worker that has stood still may have lost its loans, and the next fault is to find it whole.
        await cluster.await_lenders()
        return blow

    return Kind("process", aimed, needs)
