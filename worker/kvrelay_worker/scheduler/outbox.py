"""Carries jobs' events from the engine thread to the event loop, many at a time."""

import time
from collections.abc import Callable

from kvrelay_worker.scheduler.jobs import Event, Job

# Takes events, and whether a slot was freed, to the event loop.
Publish = Callable[[list[tuple[Job, Event]], bool], None]


class Outbox:
    """Collects events until they are flushed, since each flush wakes the event loop."""

    def __init__(self, publish: Publish, interval_s: float = 0.0) -> None:
        """`interval_s` is how long `flush_if_due` lets tokens pile up."""
        self._publish, self._interval_s = publish, interval_s
        self._events: list[tuple[Job, Event]] = []
        self._slot_freed = self._is_urgent = False
        self._flushed_s = 0.0

    def add(self, job: Job, event: Event) -> None:
        self._events.append((job, event))

    def note_freed_slot(self) -> None:
        self._slot_freed = self._is_urgent = True

    def hurry(self) -> None:
        """Makes the next `flush_if_due` flush."""
        self._is_urgent = True

    def flush(self) -> None:
        if self._events or self._slot_freed:
            self._publish(self._events, self._slot_freed)
            self._events, self._flushed_s = [], time.monotonic()
            self._slot_freed = self._is_urgent = False

    def flush_if_due(self) -> None:
        if self._is_urgent or time.monotonic() - self._flushed_s >= self._interval_s:
            self.flush()
