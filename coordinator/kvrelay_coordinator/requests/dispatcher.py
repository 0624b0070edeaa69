"""Runs the queue on the event loop: it plans again whenever room may have appeared."""

import asyncio
import time

from kvrelay.errors import UnavailableError
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.placement.planner import Policy
from kvrelay_coordinator.core.placement.queue import Placement, Queue, Ticket
from kvrelay_coordinator.fleet.fleet import Fleet

# Backoffs and waits run out without any event.
_TICK_S = 0.1


class Dispatcher:
    def __init__(self, fleet: Fleet, config: CoordinatorConfig) -> None:
        self._wait_s = config.worker_wait
        self.policy = Policy(config.route, config.max_gap_ms / 1000)
        self.queue = Queue(fleet.directory, self.policy, config.worker_wait)
        self._futures: dict[Ticket, asyncio.Future[Placement]] = {}
        self._timer: asyncio.TimerHandle | None = None
        fleet.on_change.append(self.dispatch)

    def enqueue(self, ticket: Ticket) -> asyncio.Future[Placement]:
        """Call `dispatch` next. Whoever stops waiting calls `abandon`."""
        self.queue.add(ticket)
        future = self._futures[ticket] = asyncio.get_running_loop().create_future()
        return future

    def abandon(self, ticket: Ticket, future: asyncio.Future[Placement]) -> None:
        if self._futures.pop(ticket, None):
            self.queue.withdraw(ticket)
        elif future.done() and not future.cancelled() and not future.exception():
            self.queue.free(future.result())

    def free(self, placement: Placement) -> None:
        self.queue.free(placement)
        self.dispatch()

    def dispatch(self) -> None:
        for ticket, placement in self.queue.dispatch(time.monotonic()):
            future = self._futures.pop(ticket)
            if future.cancelled():
                if placement:
                    self.queue.free(placement)
            elif placement:
                future.set_result(placement)
            else:
                model = ticket.need.pin.model
                future.set_exception(UnavailableError(f"no worker could serve {model} for {self._wait_s:g} s"))
        if self._timer is None and (self.queue.waiting or self.queue.prefilling):
            self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.dispatch()
        if (placement := self.queue.to_move(time.monotonic())) and placement.move:
            placement.move()
