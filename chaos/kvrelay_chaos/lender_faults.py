"""Faults of the lenders that hold the first decode worker's layers. Each ends when that worker has them all again."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from kvrelay_chaos import blows
from kvrelay_chaos.blows import Blow, Kind
from kvrelay_chaos.cluster import Cluster, Link
from kvrelay_chaos.rig import Node


def _a_lender(cluster: Cluster, rng: random.Random) -> Sequence[Node]:
    return [rng.choice(cluster.lenders)]


def _a_loan(cluster: Cluster, rng: random.Random) -> Link:
    return rng.choice([link for link in cluster.links if link.kind == "loan"])


async def _stay_away(cluster: Cluster, rng: random.Random) -> Blow:
    """Kills a lender, and starts it again only once its worker serves without it."""
    (lender,) = _a_lender(cluster, rng)
    cluster.kill(lender)

    async def serves_without() -> bool:
        status = await cluster.report_of(cluster.decode[0])
        return bool(status and status.state == "ready" and any(each.state != "ready" for each in status.lenders))

    await blows.expect(cluster, serves_without, f"{cluster.decode[0].name} did not go on without {lender.name}")
    await asyncio.sleep(rng.uniform(0.5, 2.0))
    await cluster.bring_up(lender)
    return Blow(lender.name)


async def _strike_engine(freeze: bool, cluster: Cluster, rng: random.Random) -> Blow:
    """Kills or freezes the process in which a lender runs llama.cpp."""
    (lender,) = _a_lender(cluster, rng)
    return Blow(lender.name, await blows.strike_children(lender.children(), freeze, cluster, rng))


async def _cut_off(cluster: Cluster, rng: random.Random) -> Blow:
    link = _a_loan(cluster, rng)
    link.proxy.partition(rng.choice(["up", "down", "both"]))
    try:
        await asyncio.sleep(blows.around_timeout_s(cluster, rng))
    finally:
        link.proxy.heal()
    return Blow(link.target)


async def _reset(cluster: Cluster, rng: random.Random) -> Blow:
    link = _a_loan(cluster, rng)
    return Blow(link.target, landed=link.proxy.reset() > 0)


def _kind(strike: Callable[..., Awaitable[Blow]], *arguments: object) -> Kind:
    async def disabling(cluster: Cluster, rng: random.Random) -> Blow:
        return replace(await strike(*arguments, cluster, rng), disabled=cluster.decode[:1])

    return blows.midstream(disabling, needs="lenders")


KINDS: dict[str, Kind] = {
    "lender_kill": _kind(blows.kill, _a_lender, 1.0),
    "lender_gone": _kind(_stay_away),
    "lender_drain": _kind(blows.drain, _a_lender),
    "lender_freeze": _kind(blows.freeze, _a_lender),
    "lender_engine_kill": _kind(_strike_engine, False),
    "lender_engine_freeze": _kind(_strike_engine, True),
    "lender_partition": _kind(_cut_off),
    "lender_reset": _kind(_reset),
}
