"""Decides which fault comes next. The seed fixes each lane's order, targets and lengths; the machine, their timing."""

import asyncio
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, suppress

from kvrelay.errors import ClusterStartError
from kvrelay_chaos.cluster import Cluster
from kvrelay_chaos.faults import KINDS, chosen
from kvrelay_chaos.history import Fault, History
from kvrelay_chaos.rig import WorkerNode

# The calm before each fault of a lane. A restart takes a core for a second or two, so processes get the most.
_CALM_S = {"process": (1.5, 4.0), "network": (0.5, 2.0), "state": (0.3, 1.5), "host": (2.0, 5.0), "reload": (0.3, 1.5)}


def schedule(seed: int, lane: str, kinds: Sequence[str]) -> Iterator[tuple[str, random.Random]]:
    """Deals from a shuffled deck, so that no kind comes twice before every kind has come once."""
    for deal in itertools.count():
        for kind in random.Random(f"{seed}/{lane}/{deal}").sample(sorted(kinds), len(kinds)):
            yield kind, random.Random(f"{seed}/{kind}/{deal}")


async def _strike(cluster: Cluster, history: History, kind: str, rng: random.Random) -> None:
    """Raises ClusterStartError if the cluster does not get over it."""
    start_s = history.now_s()
    blow = await KINDS[kind].strike(cluster, rng)
    disabled = [node.name for node in blow.disabled if isinstance(node, WorkerNode)]
    end_s = history.now_s()
    struck_s = min(round(start_s + blow.after_s, 3), end_s)
    history.add(Fault(kind, KINDS[kind].lane, blow.target, struck_s, end_s, blow.landed, disabled))


async def _run_lane(
    cluster: Cluster,
    history: History,
    stop: asyncio.Event,
    turns: Mapping[str, asyncio.Lock],
    lane: str,
    kinds: Sequence[str],
) -> None:
    for kind, rng in schedule(cluster.settings.seed, lane, kinds):
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), rng.uniform(*_CALM_S[lane]))
        async with AsyncExitStack() as held:
            for needed in sorted({lane, *KINDS[kind].stills}):  # in one order, so that no two wait for each other
                await held.enter_async_context(turns[needed])
            if stop.is_set():
                return
            try:
                await _strike(cluster, history, kind, rng)
            except ClusterStartError as error:
                cluster.incident("stuck", f"after {kind}: {error}")
                return


async def torment(cluster: Cluster, history: History, stop: asyncio.Event) -> None:
    """Strikes faults until `stop`, and returns once those under way have run their course and been undone."""
    turns = {lane: asyncio.Lock() for lane in _CALM_S}
    async with asyncio.TaskGroup() as lanes:
        for lane in _CALM_S:
            if kinds := [kind for kind in chosen(cluster.settings) if KINDS[kind].lane == lane]:
                lanes.create_task(_run_lane(cluster, history, stop, turns, lane, kinds))
