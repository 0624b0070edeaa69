"""Decides which fault comes next. The seed fixes each lane's order, targets and lengths; the machine, their timing."""

import asyncio
import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress

from kvrelay.errors import ClusterStartError
from kvrelay_chaos.cluster import Cluster
from kvrelay_chaos.faults import KINDS
from kvrelay_chaos.history import Fault, History
from kvrelay_chaos.rig import WorkerNode

# The calm before each fault of a lane. A restart takes a core for a second or two, so processes get the most.
_CALM_S = {"process": (1.5, 4.0), "network": (0.5, 2.0), "state": (0.3, 1.5)}


def schedule(seed: int, lane: str, kinds: Sequence[str]) -> Iterator[tuple[str, random.Random]]:
    """Deals from a shuffled deck, so that no kind comes twice before every kind has come once."""
    for deal in itertools.count():
        for kind in random.Random(f"{seed}/{lane}/{deal}").sample(sorted(kinds), len(kinds)):
            yield kind, random.Random(f"{seed}/{kind}/{deal}")


async def _run_lane(cluster: Cluster, history: History, stop: asyncio.Event, lane: str, kinds: Sequence[str]) -> None:
    for kind, rng in schedule(cluster.settings.seed, lane, kinds):
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), rng.uniform(*_CALM_S[lane]))
        if stop.is_set():
            return
        start_s = history.now_s()
        try:
            blow = await KINDS[kind].strike(cluster, rng)
        except ClusterStartError as error:
            cluster.incident("stuck", f"after {kind}: {error}")
            return
        disabled = [node.name for node in blow.disabled if isinstance(node, WorkerNode)]
        end_s = history.now_s()
        struck_s = min(round(start_s + blow.after_s, 3), end_s)
        history.add(Fault(kind, lane, blow.target, struck_s, end_s, blow.landed, disabled))


async def torment(cluster: Cluster, history: History, stop: asyncio.Event) -> None:
    """Strikes faults until `stop`, and returns once those under way have run their course and been undone."""
    chosen = dict.fromkeys(cluster.settings.only or KINDS)
    async with asyncio.TaskGroup() as lanes:
        for lane in _CALM_S:
            if kinds := [kind for kind in chosen if KINDS[kind].lane == lane]:
                lanes.create_task(_run_lane(cluster, history, stop, lane, kinds))
