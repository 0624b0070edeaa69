"""The life of every kind of request: admit it, prepare it, run its jobs, and free all that it holds."""

import asyncio
import copy
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from kvrelay.errors import KvrelayError, OverloadedError, UnavailableError
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.process import cancel
from kvrelay_coordinator.core.placement.tickets import Order
from kvrelay_coordinator.observe.record import preparing
from kvrelay_coordinator.requests.job import Job, Request, Services
from kvrelay_coordinator.requests.runner import Runner
from kvrelay_coordinator.requests.waiting import WeightsReplacedError, reporting_loads

log = logging.getLogger(__name__)

T = TypeVar("T")


def _forget_frames(error: BaseException | None) -> None:
    """Drops an error's tracebacks. Their frames hold the request's body, often in a cycle with the error itself."""
    while error:
        error.__traceback__, error = None, error.__context__


@contextmanager
def _failing(request: Request) -> Iterator[None]:
    """Makes an error in the block the request's."""
    try:
        yield
    except KvrelayError as error:
        _forget_frames(error)
        request.fail(error)
    except Exception:
        log.exception("request %s failed", request.record.request_id)
        request.fail(KvrelayError("the coordinator failed: see its log"))


@dataclass
class _Run:
    """A request's jobs, with a task for each; or the one task that is binding it again."""

    request: Request
    # Its place among the requests.
    number: int
    runners: list[Runner] = field(default_factory=list)
    tasks: list[asyncio.Task[None]] = field(default_factory=list)

    def may_rebind(self) -> bool:
        """Not while a job is on a worker, since a token of its weights could come at any moment."""
        return self.request.may_rebind and all(each.is_queued or each.job.tracer.is_finished for each in self.runners)

    def stop(self) -> None:
        """Cancels the other tasks, and leaves the queue. A finished job is left to close its streams in order."""
        finished = {task for each, task in zip(self.runners, self.tasks, strict=False) if each.job.tracer.is_finished}
        for task in set(self.tasks) - finished - {asyncio.current_task()}:
            task.cancel()
        for runner in reversed(self.runners):
            runner.leave_queue()
        self.runners.clear()
        self.tasks.clear()


class Lifecycle:
    """Runs requests, and refuses the least urgent once `--max-queue` jobs are waiting."""

    def __init__(self, services: Services) -> None:
        self._services, self._dispatcher = services, services.dispatcher
        # The jobs that are not in the queue yet, because they wait for a worker or its tokenizer. By the client's name
        # for the model, and by priority.
        self._preparing: Counter[tuple[str, int]] = Counter()
        self._numbers = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def n_preparing(self) -> int:
        return self._preparing.total()

    async def close(self) -> None:
        await cancel(*self._tasks)

    async def admit(
        self, prepare: Callable[[], Awaitable[T]], n_jobs: int = 1, priority: int = 0, model: str = ""
    ) -> T:
        """Runs the part of a request that needs no slot, counting it as so many waiting jobs."""
        self._check_preparing(model, priority)
        self._preparing += Counter({(model, priority): n_jobs})
        try:
            return await self._prepare_bound(prepare)
        except (KvrelayError, asyncio.CancelledError) as error:
            _forget_frames(error)
            raise
        finally:
            self._preparing -= Counter({(model, priority): n_jobs})

    async def _prepare_bound(self, prepare: Callable[[], Awaitable[T]]) -> T:
        for _ in range(self._services.config.max_failures + 1):
            with suppress(WeightsReplacedError):
                return await prepare()
        raise UnavailableError("the model's weights were replaced again and again while the request was being read")

    @asynccontextmanager
    async def start(self, request: Request) -> AsyncIterator[Sequence[asyncio.Task[None]]]:
        """Runs the request's jobs during the block. Entering raises whatever can be known before they start.

        The tasks are replaced, in place, if the request is bound again.
        """
        run = _Run(request, next(self._numbers))
        try:
            await self._enqueue(run)
            self._shed_for(run)
            self._services.counters.requests += 1
            self._start_jobs(run)
            yield run.tasks
        except (OverloadedError, UnavailableError, asyncio.CancelledError):
            request.name_model()
            raise
        finally:
            run.stop()
            self._dispatcher.dispatch()

    async def complete(self, request: Request) -> None:
        """Runs the request until all its jobs are done, or raises the first error of any."""
        async with self.start(request) as tasks:
            while not request.error and (pending := [task for task in tasks if not task.done()]):
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            if request.error:
                raise copy.copy(request.error)
            for task in tasks:
                task.result()

    async def _enqueue(self, run: _Run) -> None:
        request = run.request
        token = preparing.set(request.record.timeline)
        try:
            jobs = await self.admit(request.prepare, request.n_jobs, request.priority, request.model)
        finally:
            preparing.reset(token)
        self._join_queue(run, jobs)

    def _join_queue(self, run: _Run, jobs: Sequence[Job]) -> None:
        run.request.record.tracers = {job.index: job.tracer for job in jobs}
        run.runners.extend(Runner(job, Order(run.number, job.index), run.may_rebind) for job in jobs)
        self._dispatcher.dispatch()

    def _start_jobs(self, run: _Run) -> None:
        for runner in run.runners:
            self._spawn(run, self._run_job(run, runner))

    def _spawn(self, run: _Run, work: Coroutine[Any, Any, None]) -> None:
        run.tasks.append(task := asyncio.create_task(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _shed_for(self, run: _Run) -> None:
        request, runners = run.request, run.runners
        if runners and all(runner.is_queued for runner in runners):
            # A resumed stream had a slot a moment ago.
            bound = self._services.config.max_queue + (self._n_slots() if request.is_resumed else 0)
            if not self._dispatcher.shed_for(runners[0].order, bound):
                raise self._full()

    def _check_preparing(self, model: str, priority: int) -> None:
        """Refuses a request if those as urgent that are being prepared would fill the queue and every slot.

        A load may take minutes, so those that wait for one do not count against a model that has a worker.
        """
        max_queue = self._services.config.max_queue
        # Its model may have a free slot whatever the others wait for, which only the queue can tell.
        n_queued = min(len(self._dispatcher.queue.waiting), max_queue)
        if self.n_preparing + n_queued < max_queue:
            return
        fleet = self._services.fleet
        served = {view.model for view in fleet.views if view.is_open}
        has_worker = cache(lambda name: fleet.catalog.label(name) in served)
        rivals = {
            each: count for each, count in self._preparing.items() if has_worker(each[0]) or not has_worker(model)
        }
        n_as_urgent = sum(count for (_, each), count in rivals.items() if each <= priority)
        bound = max_queue + self._n_slots()
        if n_as_urgent + n_queued >= bound or sum(rivals.values()) >= 2 * bound:
            raise self._full()

    def _n_slots(self) -> int:
        return max(sum(view.report.status.slots for view in self._services.fleet.views if view.ready), 1)

    def _full(self) -> OverloadedError:
        return OverloadedError(f"the queue is full: {self._services.config.max_queue} choices are waiting")

    async def _run_job(self, run: _Run, runner: Runner) -> None:
        with _failing(run.request):
            try:
                await runner.run()
            except WeightsReplacedError:
                run.stop()
                self._spawn(run, self._rebind(run))

    async def _rebind(self, run: _Run) -> None:
        """Starts the request afresh, on the weights that its model has now. It keeps its place in the queue."""
        request = run.request
        with _failing(request), reporting_loads(None):
            jobs = await self._prepare_bound(request.prepare)
            jobs[0].fall_back(Fault(Reason.MODEL_CHANGED, "the request starts again on the model's new weights"), "")
            request.rebound()
            self._join_queue(run, jobs)
            run.tasks.clear()
            self._start_jobs(run)
