"""Runs the queue on the event loop, and carries out its actions. It plans again whenever room may have appeared."""

import asyncio
import time
from collections.abc import Sequence
from typing import Protocol

from kvrelay.errors import OverloadedError
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.placement.policies import POLICIES
from kvrelay_coordinator.core.placement.queue import Action, MovePrefill, MoveStream, Park, Place, Queue, Shed
from kvrelay_coordinator.core.placement.tickets import Order, Placement, Ticket
from kvrelay_coordinator.fleet.fleet import Fleet

# Backoffs and waits run out without any event.
_TICK_S = 0.1
# Workers' reports that come within this time share one dispatch, or a waiting job would be planned for each of them.
_REPORTS_S = 0.01

# Ends with a ticket's placement, with None if the ticket has expired, or with OverloadedError if it was shed.
Placing = asyncio.Future[Placement | None]


class Interruptible(Protocol):
    """An attempt that has its lease, as the queue may act on it."""

    def park(self) -> None:
        """Ends the attempt as preempted. Its state stays in the worker's cache."""

    def move_prefill(self) -> None:
        """Ends the attempt as rebalanced, before its first token."""

    def move(self, target: WorkerView) -> None:
        """Begins to hand the stream to the target. `Dispatcher.move_ended` must follow, unless the attempt ends."""


class Dispatcher:
    """Connects the queue's tickets and placements with the tasks that wait for them and run them."""

    def __init__(self, fleet: Fleet, config: CoordinatorConfig) -> None:
        self.policy = POLICIES[config.route](config.max_gap_ms / 1000, config.max_hold_ms / 1000)
        self.queue = Queue(fleet.directory, self.policy, config.worker_wait)
        self._placings: dict[Ticket, Placing] = {}
        self._tickets: dict[Order, Ticket] = {}
        self._attempts: dict[Placement, Interruptible] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._has_reports = False
        self._loader, fleet.supply.queue = fleet.supply.loader, self.queue
        fleet.on_change.append(self._on_report)

    def enqueue(self, ticket: Ticket) -> Placing:
        """Adds the ticket to the queue. Call `dispatch` next, and `abandon` to stop waiting."""
        self.queue.add(ticket, time.monotonic())
        self._tickets[ticket.order] = ticket
        placing = self._placings[ticket] = asyncio.get_running_loop().create_future()
        return placing

    def abandon(self, ticket: Ticket, placing: Placing) -> None:
        """Withdraws the ticket, or frees its placement if it has just got one."""
        if ticket in self._placings:
            self._end_wait(ticket)
            self.queue.withdraw(ticket)
        elif placing.done() and not placing.cancelled() and not placing.exception() and (placed := placing.result()):
            self.queue.free(placed)

    def shed_for(self, order: Order, bound: int) -> bool:
        """Keeps the queue within its bound for the request of a job that has just joined. False if it has to go."""
        actions = self.queue.shed_for(self._tickets[order], bound)
        self._carry_out(actions or ())
        return actions is not None

    def granted(self, placement: Placement, attempt: Interruptible) -> None:
        """From now on the queue may park the attempt, or move its prefill."""
        placement.is_interruptible, self._attempts[placement] = True, attempt

    def streaming(self, placement: Placement, *, movable: bool) -> None:
        """Notes the attempt's first token. From now on the queue may move a `movable` stream."""
        self.queue.streaming(placement, movable=movable)
        self._keep_ticking()

    def evacuate(self, placement: Placement) -> bool:
        """Has the stream moved as soon as any worker has room for it. Returns whether it is on its way."""
        self._carry_out(self.queue.evacuate(placement, time.monotonic()))
        return placement.target is not None

    def move_ended(self, placement: Placement, moved: bool) -> None:
        self.queue.move_ended(placement, time.monotonic(), moved=moved)
        self.dispatch()

    def free(self, placement: Placement) -> None:
        self._attempts.pop(placement, None)
        self.queue.free(placement)
        self.dispatch()

    def dispatch(self) -> None:
        self._carry_out(self.queue.dispatch(time.monotonic(), self._loader.loading))
        self._keep_ticking()

    def _on_report(self) -> None:
        if not self._has_reports:
            self._has_reports = True
            asyncio.get_running_loop().call_later(_REPORTS_S, self._after_reports)

    def _after_reports(self) -> None:
        self._has_reports = False
        self.dispatch()

    def _keep_ticking(self) -> None:
        if self._timer is None and self.queue.needs_ticks:
            self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.dispatch()
        self._carry_out(self.queue.rebalance(time.monotonic()))

    def _end_wait(self, ticket: Ticket) -> Placing:
        del self._tickets[ticket.order]
        return self._placings.pop(ticket)

    def _carry_out(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if isinstance(action, Park):
                self._attempts[action.placement].park()
            elif isinstance(action, MovePrefill):
                self._attempts[action.placement].move_prefill()
            elif isinstance(action, MoveStream):
                self._attempts[action.placement].move(action.target)
            elif (placing := self._end_wait(action.ticket)).cancelled():
                if isinstance(action, Place):
                    self.queue.free(action.placement)
            elif isinstance(action, Shed):
                placing.set_exception(OverloadedError("the queue is full, and this request has made way for another"))
            else:
                placing.set_result(action.placement if isinstance(action, Place) else None)
