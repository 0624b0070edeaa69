"""What the calls that hold a slot have in common. However such a call ends, its slot is freed."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import Chain
from kvrelay_common.process import cancel
from kvrelay_worker.images.vision import image_ends
from kvrelay_worker.observe.account import Account
from kvrelay_worker.observe.metrics import Metrics
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.jobs import Event, Job, Leave


def _ignore(event: Event) -> None:
    pass


class Call:
    """Owns one job on the event loop: it queues the job's events, and runs the tasks that serve it."""

    def __init__(
        self,
        runtime: Runtime,
        metrics: Metrics,
        work: wpb.Work,
        accepted: Sequence[int] = (),
        *,
        receiving: bool = False,
    ) -> None:
        """Raises a Fault or an InvalidRequestError for work that this worker must not start."""
        packer = runtime.kinship.packer_for(work, receiving=receiving)
        if not work.prompt:
            raise InvalidRequestError("the prompt is empty", field="prompt")
        tokens = [*work.prompt, *accepted]
        # Only the prompt can have an image's cells, and not at its end.
        runtime.engine.vocabulary.check([max(max(work.prompt), 0), *tokens[len(work.prompt) - 1 :]], "prompt")
        self._runtime = runtime
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._tasks: list[asyncio.Task[None]] = []
        chain = Chain(work.fingerprint, work.cache_salt, tokens)
        self.job = Job(work, tokens, chain, len(work.prompt), self._deliver)
        self.job.packer, self.job.cacheable = packer, work.fingerprint == runtime.engine.fingerprint_digest
        self.job.image_ends = image_ends(chain, work.images)
        self._account = Account(metrics, self.job)

    def _deliver(self, event: Event) -> None:
        if isinstance(event, Leave):
            event = event.why
        self._account.note(event)
        self._events.put_nowait(event)

    def _spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        """Runs the work until the call ends. If it fails, that is the job's last event."""

        async def report_failure() -> None:
            try:
                await work
            except Fault as fault:
                self._deliver(fault)
            except Exception as error:
                self._deliver(Fault(Reason.ENGINE_FAILED, repr(error)))
                raise

        self._tasks.append(asyncio.create_task(report_failure()))
        return self._tasks[-1]

    async def _free_slot(self) -> None:
        """Ends the job. Await it before the stream ends, since that tells the coordinator that the slot is free."""
        with suppress(Fault):  # the engine thread was abandoned, and the worker is leaving
            await self._runtime.thread.call(self._runtime.scheduler.health.end, self.job)

    async def _close(self, what: str) -> None:
        self._account.close(what)
        self._runtime.thread.call(self._runtime.scheduler.health.end, self.job)
        self.job.deliver = _ignore  # or the job and its call would keep each other, and the sampler, in memory
        await cancel(*self._tasks)
