"""Sends requests at their times, whether or not the server keeps up, and a session's turns one after another."""

import asyncio
import heapq
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Hashable, Sequence

from kvrelay_cli.bench.samples import Sample
from kvrelay_cli.bench.traces import Recorded
from kvrelay_common.process import cancel


async def replay(
    trace: Sequence[Recorded],
    send: Callable[[int], Awaitable[Sample]],
    *,
    speedup: float = 1.0,
    max_idle_s: float = 0.0,
    give_up: Callable[[dict[int, Sample]], bool] = lambda _: False,
) -> dict[int, Sample]:
    """Calls `send` with the index of each request when it is due, and returns the samples by that index.

    While no request runs, a pause is cut to `max_idle_s`, since the rest would only make the run longer.
    """
    origin_s = min((each.at_s for each in trace if each.at_s is not None), default=0.0)

    def due_s(index: int, answered_s: float) -> float:
        at_s, delay_s = trace[index].at_s, trace[index].delay_s
        if delay_s is not None and (answered_s or at_s is None):
            return answered_s + delay_s / speedup
        return answered_s if at_s is None else max(answered_s, (at_s - origin_s) / speedup)

    sessions: dict[Hashable, deque[int]] = defaultdict(deque)
    for index, each in enumerate(trace):
        sessions[("alone", index) if each.session is None else each.session].append(index)
    firsts = [turns.popleft() for turns in sessions.values()]
    due = sorted((due_s(index, 0.0), index) for index in firsts)
    running: dict[asyncio.Future[Sample], int] = {}
    samples: dict[int, Sample] = {}
    started_s = time.perf_counter()
    try:
        while (due or running) and not give_up(samples):
            while due and due[0][0] <= time.perf_counter() - started_s:
                index = heapq.heappop(due)[1]
                running[asyncio.ensure_future(send(index))] = index
            pause_s = due[0][0] - (time.perf_counter() - started_s) if due else None
            if not running and pause_s is not None:
                started_s -= max(pause_s - max_idle_s, 0.0)
                await asyncio.sleep(min(pause_s, max_idle_s))
                continue
            for answer in (await asyncio.wait(running, timeout=pause_s, return_when=asyncio.FIRST_COMPLETED))[0]:
                index = running.pop(answer)
                samples[index] = answer.result()
                if turns := sessions.get(trace[index].session):
                    following = turns.popleft()
                    heapq.heappush(due, (due_s(following, time.perf_counter() - started_s), following))
    finally:
        await cancel(*running)
    return samples
