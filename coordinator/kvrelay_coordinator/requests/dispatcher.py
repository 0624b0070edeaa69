"""Runs the queue on the event loop, and carries out its actions. It plans again whenever room may have appeared."""

import asyncio
import time
from collections.abc import Callable, Sequence

from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.placement.policies import POLICIES
from kvrelay_coordinator.core.placement.queue import Action, Expire, Move, Queue
from kvrelay_coordinator.core.placement.tickets import Placement, Ticket
from kvrelay_coordinator.fleet.fleet import Fleet

# Backoffs and waits run out without any event.
_TICK_S = 0.1

# Ends with a ticket's placement, or with None if the ticket has expired.
Placing = asyncio.Future[Placement | None]


class Dispatcher:
    """Connects the queue's tickets and placements with the tasks that wait for them and run them."""

    def __init__(self, fleet: Fleet, config: CoordinatorConfig) -> None:
        self.policy = POLICIES[config.route](config.max_gap_ms / 1000)
        self.queue = Queue(fleet.directory, self.policy, config.worker_wait)
        self._placings: dict[Ticket, Placing] = {}
        self._interrupts: dict[Placement, Callable[[], None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        fleet.on_change.append(self.dispatch)

    def enqueue(self, ticket: Ticket) -> Placing:
        """Adds the ticket to the queue. Call `dispatch` next, and `abandon` to stop waiting."""
        self.queue.add(ticket, time.monotonic())
        placing = self._placings[ticket] = asyncio.get_running_loop().create_future()
        return placing

    def abandon(self, ticket: Ticket, placing: Placing) -> None:
        """Withdraws the ticket, or frees its placement if it has just got one."""
        if self._placings.pop(ticket, None):
            self.queue.withdraw(ticket)
        elif placing.done() and not placing.cancelled() and (placement := placing.result()):
            self.queue.free(placement)

    def allow_move(self, placement: Placement, interrupt: Callable[[], None]) -> None:
        """From now on the queue may move the attempt, which `interrupt` then has to end."""
        placement.is_movable, self._interrupts[placement] = True, interrupt

    def free(self, placement: Placement) -> None:
        self._interrupts.pop(placement, None)
        self.queue.free(placement)
        self.dispatch()

    def dispatch(self) -> None:
        self._carry_out(self.queue.dispatch(time.monotonic()))
        if self._timer is None and (self.queue.waiting or self.queue.prefilling):
            self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.dispatch()
        self._carry_out(self.queue.rebalance(time.monotonic()))

    def _carry_out(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if isinstance(action, Move):
                self._interrupts[action.placement]()
                continue
            placing = self._placings.pop(action.ticket)
            placement = None if isinstance(action, Expire) else action.placement
            if not placing.cancelled():
                placing.set_result(placement)
            elif placement:
                self.queue.free(placement)
