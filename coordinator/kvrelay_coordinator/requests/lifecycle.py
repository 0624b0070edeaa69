"""The life of every kind of request: admit it, prepare it, run its jobs, and free all that it holds."""

import asyncio
import copy
import itertools
import logging
from collections import Counter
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
    """Runs requests, and refuses the least urgent once `--max-queue` jobs are waiting."""

    def __init__(self, services: Services) -> None:
        self._services, self._dispatcher = services, services.dispatcher
        # By priority: the jobs that are not in the queue yet, because they wait for a worker or its tokenizer.
        self._preparing: Counter[int] = Counter()
        self._numbers = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def n_preparing(self) -> int:
        return self._preparing.total()

    async def close(self) -> None:
        await cancel(*self._tasks)

    async def admit(self, prepare: Callable[[], Awaitable[T]], n_jobs: int = 1, priority: int = 0) -> T:
        """Runs the part of a request that needs no slot, counting it as so many waiting jobs."""
        self._check_preparing(priority)
        self._preparing += Counter({priority: n_jobs})
        try:
            return await prepare()
        except (KvrelayError, asyncio.CancelledError) as error:
            _forget_frames(error)
            raise
        finally:
            self._preparing -= Counter({priority: n_jobs})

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
            jobs = await self.admit(request.prepare, request.n_jobs, request.priority)
        finally:
            preparing.reset(token)
        request.record.tracers = {job.index: job.tracer for job in jobs}
        number = next(self._numbers)
        orders = [Order(number, job.index) for job in jobs]
        runners.extend(map(Runner, jobs, orders))
        self._dispatcher.dispatch()
        if runners and all(runner.is_queued for runner in runners):
            # A resumed stream had a slot a moment ago.
            bound = self._services.config.max_queue + (self._n_slots() if request.is_resumed else 0)
            if not self._dispatcher.shed_for(orders[0], bound):
                raise self._full()

    def _check_preparing(self, priority: int) -> None:
        """Refuses a request if those as urgent that are being prepared would fill the queue and every slot."""
        max_queue = self._services.config.max_queue
        # Its model may have a free slot whatever the others wait for, which only the queue can tell.
        n_queued = min(len(self._dispatcher.queue.waiting), max_queue)
        if self.n_preparing + n_queued < max_queue:
            return
        n_as_urgent = sum(count for each, count in self._preparing.items() if each <= priority)
        bound = max_queue + self._n_slots()
        if n_as_urgent + n_queued >= bound or self.n_preparing >= 2 * bound:
            raise self._full()

    def _n_slots(self) -> int:
        return max(sum(view.report.status.slots for view in self._services.fleet.views if view.ready), 1)

    def _full(self) -> OverloadedError:
        return OverloadedError(f"the queue is full: {self._services.config.max_queue} choices are waiting")

    async def _run(self, request: Request, runner: Runner) -> None:
        try:
            await runner.run()
        except KvrelayError as error:
            _forget_frames(error)
            request.fail(error)
        except Exception:
            log.exception("request %s failed", request.record.request_id)
            request.fail(KvrelayError("the coordinator failed: see its log"))
