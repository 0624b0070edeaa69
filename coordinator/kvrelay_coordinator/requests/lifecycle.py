"""The life of every kind of request: admit it, prepare it, run its jobs, and free all that it holds."""

import asyncio
import copy
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from kvrelay.errors import KvrelayError, OverloadedError, UnavailableError
from kvrelay_common.process import cancel
from kvrelay_coordinator.core.placement.tickets import Order
from kvrelay_coordinator.observe.record import preparing
from kvrelay_coordinator.requests.job import Request, Services
from kvrelay_coordinator.requests.runner import Runner

log = logging.getLogger(__name__)

T = TypeVar("T")


def _forget_frames(error: BaseException | None) -> None:
    """Drops an error's tracebacks. Their frames hold the request's body, often in a cycle with the error itself."""
    while error:
        error.__traceback__, error = None, error.__context__


class Lifecycle:
    """Runs requests, and refuses them once `--max-queue` jobs are waiting."""

    def __init__(self, services: Services) -> None:
        self._services, self._dispatcher = services, services.dispatcher
        # The jobs of the requests that are not in the queue yet, because they wait for a worker or its tokenizer.
        self.n_preparing = 0
        self._numbers = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await cancel(*self._tasks)

    async def admit(self, prepare: Callable[[], Awaitable[T]], n_jobs: int = 1) -> T:
        """Runs the part of a request that needs no slot, counting it as so many waiting jobs."""
        # Its model may have a free slot whatever the others wait for, which only the queue can tell.
        n_queued = min(len(self._dispatcher.queue.waiting), self._services.config.max_queue)
        self._check_bound(self.n_preparing + n_queued, may_have_slot=True)
        self.n_preparing += n_jobs
        try:
            return await prepare()
        except (KvrelayError, asyncio.CancelledError) as error:
            _forget_frames(error)
            raise
        finally:
            self.n_preparing -= n_jobs

    @asynccontextmanager
    async def start(self, request: Request) -> AsyncIterator[Sequence[asyncio.Task[None]]]:
        """Runs the request's jobs during the block. Entering raises whatever can be known before they start."""
        runners: list[Runner] = []
        tasks: list[asyncio.Task[None]] = []
        try:
            await self._enqueue(request, runners)
            self._services.counters.requests += 1
            for runner in runners:
                tasks.append(asyncio.create_task(self._run(request, runner)))
                self._tasks.add(tasks[-1])
                tasks[-1].add_done_callback(self._tasks.discard)
            yield tasks
        except (OverloadedError, UnavailableError, asyncio.CancelledError):
            request.name_model()
            raise
        finally:
            # A finished job is left to close its streams in order.
            for runner, task in zip(runners, tasks, strict=False):
                if not runner.job.tracer.is_finished:
                    task.cancel()
            for runner in reversed(runners):
                runner.leave_queue()
            self._dispatcher.dispatch()

    async def complete(self, request: Request) -> None:
        """Runs the request until all its jobs are done, or raises the first error of any."""
        async with self.start(request) as tasks:
            for task in asyncio.as_completed(tasks):
                await task
                if request.error:
                    raise copy.copy(request.error)

    async def _enqueue(self, request: Request, runners: list[Runner]) -> None:
        token = preparing.set(request.record.timeline)
        try:
            jobs = await self.admit(request.prepare, request.n_jobs)
        finally:
            preparing.reset(token)
        request.record.tracers = {job.index: job.tracer for job in jobs}
        number = next(self._numbers)
        runners.extend(Runner(job, Order(number, job.index)) for job in jobs)
        self._dispatcher.dispatch()
        if runners and all(runner.is_queued for runner in runners):
            # A resumed stream had a slot a moment ago.
            self._check_bound(len(self._dispatcher.queue.waiting) - len(runners), may_have_slot=request.is_resumed)

    def _check_bound(self, n_ahead: int, *, may_have_slot: bool) -> None:
        """Refuses a request that has `--max-queue` jobs ahead of it. If it may have a slot, so may that many more."""
        bound = max_queue = self._services.config.max_queue
        if may_have_slot and n_ahead >= max_queue:
            bound += max(sum(view.report.status.slots for view in self._services.fleet.views if view.ready), 1)
        if n_ahead >= bound:
            raise OverloadedError(f"the queue is full: {max_queue} choices are waiting")

    async def _run(self, request: Request, runner: Runner) -> None:
        try:
            await runner.run()
        except KvrelayError as error:
            _forget_frames(error)
            request.fail(error)
        except Exception:
            log.exception("request %s failed", request.record.request_id)
            request.fail(KvrelayError("the coordinator failed: see its log"))
