"""Passes a choice's tokens on evenly, when its worker has run ahead to make time for a chunk of prompt."""

import asyncio
import time
from collections import deque
from typing import NamedTuple

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.metrics import Flow
from kvrelay_coordinator.requests.outbox import Outbox

# Tokens that are due this close together share a delta. An event loop's timers are no finer.
_GRAIN_S = 0.002


class _Held(NamedTuple):
    due_s: float
    event: pb.GenerateResponse


class Pacer:
    """Holds each token back for as long as its worker asks, but at most `max_hold_s`, and keeps their order.

    A held token is already part of the answer, so a failover or a move goes on after it.
    """

    def __init__(self, outbox: Outbox, choice: int, max_hold_s: float, delivered: Flow) -> None:
        self._outbox, self._choice, self._max_hold_s, self._delivered = outbox, choice, max_hold_s, delivered
        self._held: deque[_Held] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._delivered_s: float | None = None

    def delta_for_token(self, hold_s: float, now_s: float) -> pb.Delta:
        """The delta to which a token that has just arrived is to be added."""
        if not self._held and (hold_s < _GRAIN_S or not self._max_hold_s):
            self._note_delivery(now_s)
            return self._outbox.delta_for_token(self._choice)
        due_s = now_s + min(hold_s, self._max_hold_s)
        if not self._held or due_s > self._held[-1].due_s + _GRAIN_S:
            self._held.append(_Held(due_s, pb.GenerateResponse(delta=pb.Delta(choice=self._choice))))
            self._set_timer()
        return self._held[-1].event.delta

    def flush(self) -> None:
        """Passes on all that is held, because the answer has ended."""
        if self._timer:
            self._timer.cancel()
            self._release(until_s=self._held[-1].due_s)

    def _set_timer(self) -> None:
        if self._held and not self._timer:
            due_s = self._held[0].due_s
            self._timer = asyncio.get_running_loop().call_later(due_s - time.monotonic(), self._release, due_s)

    def _release(self, until_s: float) -> None:
        self._timer, now_s = None, time.monotonic()
        while self._held and self._held[0].due_s <= max(until_s, now_s):
            self._outbox.add_held(self._held.popleft().event)
        self._note_delivery(now_s)
        self._set_timer()

    def _note_delivery(self, now_s: float) -> None:
        if self._delivered_s is not None and now_s > self._delivered_s:
            self._delivered.gap(now_s - self._delivered_s)
        self._delivered_s = now_s
