"""The thread that owns llama.cpp. It runs the event loop's commands in order, between steps."""

import asyncio
import functools
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, Protocol, TypeVar

from kvrelay_common.faults import Fault
from kvrelay_worker.scheduler.scheduler import Scheduler

P = ParamSpec("P")
T = TypeVar("T")


class _HasScheduler(Protocol):
    @property
    def scheduler(self) -> Scheduler: ...


Loaded = TypeVar("Loaded", bound=_HasScheduler)


def _resolve(future: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
        future.exception()  # whoever gave up on it need not look


class EngineThread:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = queue.SimpleQueue()
        # Fails with whatever killed the thread.
        self.ended: asyncio.Future[None] = self._loop.create_future()

    def start(self, load: Callable[[], Loaded]) -> asyncio.Future[Loaded]:
        """Runs `load` on the new thread, and then the scheduler that it made."""
        loaded: asyncio.Future[Loaded] = self._loop.create_future()
        # A daemon, so that a process whose engine hangs can still exit.
        threading.Thread(target=self._main, args=(load, loaded), name="engine", daemon=True).start()
        return loaded

    def stop(self) -> None:
        self._commands.put(None)

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """The command runs whether or not anyone waits for it. It may raise a Fault; anything else is fatal."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._commands.put((functools.partial(function, *args, **kwargs), future))
        return future

    def post(self, function: Callable[..., None], *args: object) -> None:
        """From the engine thread to the event loop."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, *args)

    def _main(self, load: Callable[[], Loaded], loaded: asyncio.Future[Loaded]) -> None:
        try:
            result = load()
            self.post(_resolve, loaded, result, None)
            scheduler, busy = result.scheduler, False
            while self._run_commands(scheduler, wait=not busy):
                busy = scheduler.step()
        except BaseException as error:
            self.post(_resolve, self.ended, None, error)
        else:
            self.post(_resolve, self.ended, None, None)

    def _run_commands(self, scheduler: Scheduler, *, wait: bool) -> bool:
        """Runs the commands already queued, and no more, lest a transfer starve the streams. False means stop."""
        scheduler.watchdog.end()
        count = max(self._commands.qsize(), 1) if wait else self._commands.qsize()
        return all(self._run_command(scheduler) for _ in range(count))

    def _run_command(self, scheduler: Scheduler) -> bool:
        command = self._commands.get()
        if command is None:
            return False
        function, future = command
        scheduler.watchdog.begin(time.monotonic())
        result, fault = None, None
        try:
            result = function()
        except Fault as error:
            fault = error
        scheduler.outbox.flush()
        self.post(_resolve, future, result, fault)
        return True
