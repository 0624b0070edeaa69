"""The thread that owns llama.cpp. It runs the event loop's commands between steps, each job's in order."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from kvrelay_common.faults import Fault
from kvrelay_worker.scheduler.chores import Chores
from kvrelay_worker.scheduler.jobs import Job
from kvrelay_worker.scheduler.scheduler import Scheduler

P = ParamSpec("P")
T = TypeVar("T")


class _Loop(Protocol):
    def run(self) -> None: ...


class _HasScheduler(Protocol):
    @property
    def scheduler(self) -> _Loop: ...


Loaded = TypeVar("Loaded", bound=_HasScheduler)


def _resolve(future: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
        future.exception()  # whoever gave up on it need not look


class EngineThread:
    """Made and called on the event loop, apart from `post`."""

    _scheduler: Scheduler

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.chores = Chores()
        self._unanswered: set[asyncio.Future[Any]] = set()
        self._abandoned: Fault | None = None
        # Fails with whatever killed the thread.
        self.ended: asyncio.Future[None] = self._loop.create_future()

    def start(self, load: Callable[[], Loaded]) -> asyncio.Future[Loaded]:
        """Runs `load` on the new thread, and then the scheduler that it made."""
        loaded: asyncio.Future[Loaded] = self._loop.create_future()
        # A daemon, so that a process whose engine hangs can still exit.
        threading.Thread(target=self._main, args=(load, loaded), name="engine", daemon=True).start()
        return loaded

    def stop(self) -> None:
        self.chores.close()

    def abandon(self, fault: Fault) -> None:
        """Fails every command, now and from now on, for a thread that may never answer again."""
        self._abandoned = fault
        for future in list(self._unanswered):
            self._answer(future, None, fault)

    def call(
        self, function: Callable[Concatenate[Job, P], T], job: Job, /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Queues a command, which runs even if nobody waits for it. It may raise a Fault; anything else is fatal."""
        future: asyncio.Future[T] = self._loop.create_future()

        def command() -> None:
            result, fault = None, None
            try:
                result = function(job, *args, **kwargs)
            except Fault as error:
                fault = error
            self._scheduler.outbox.flush()  # the events of a command arrive before its result
            self.post(self._answer, future, result, fault)

        if self._abandoned:
            _resolve(future, None, self._abandoned)
        else:
            self._unanswered.add(future)
            self.chores.add(job, command)
        return future

    def post(self, function: Callable[..., None], *args: object) -> None:
        """Has the event loop call the function."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, *args)

    def _answer(self, future: asyncio.Future[Any], result: object, fault: Fault | None) -> None:
        self._unanswered.discard(future)
        _resolve(future, result, fault)

    def _main(self, load: Callable[[], Loaded], loaded: asyncio.Future[Loaded]) -> None:
        try:
            result = load()
            if isinstance(result.scheduler, Scheduler):
                self._scheduler = result.scheduler
            self.post(_resolve, loaded, result, None)
            result.scheduler.run()
        except BaseException as error:
            self.post(_resolve, self.ended, None, error)
        else:
            self.post(_resolve, self.ended, None, None)
