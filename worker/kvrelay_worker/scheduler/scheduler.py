"""Moves jobs through their slots. Everything here runs on the engine thread, and never waits for a peer."""

import time

from kvrelay_common.faults import Fault, Reason
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.errors import EngineError
from kvrelay_worker.models.watch import FileWatch
from kvrelay_worker.scheduler.archive import Archive
from kvrelay_worker.scheduler.batching import Batcher
from kvrelay_worker.scheduler.chores import Chores
from kvrelay_worker.scheduler.health import SlotHealth
from kvrelay_worker.scheduler.jobs import Job, State
from kvrelay_worker.scheduler.outbox import Outbox
from kvrelay_worker.scheduler.pace import PaceMeter
from kvrelay_worker.scheduler.restoring import Restorer
from kvrelay_worker.scheduler.slots import Slots
from kvrelay_worker.scheduler.speculation.speculation import Speculation
from kvrelay_worker.scheduler.stepping import Stepper
from kvrelay_worker.scheduler.totals import Totals
from kvrelay_worker.scheduler.watchdog import Watchdog
from kvrelay_worker.state.cache import Cache
from kvrelay_worker.state.sections import Section

_CHORES_S = 0.015


class Scheduler:
    """The engine thread's loop and its parts: `stepper` computes, `restorer` fills slots, `health` empties them."""

    def __init__(
        self,
        packer: Packer,
        cache: Cache,
        archive: Archive,
        watchdog: Watchdog,
        outbox: Outbox,
        chores: Chores,
        files: FileWatch,
        speculation: Speculation | None = None,
    ) -> None:
        engine = packer.engine
        self.packer, self.archive, self.watchdog, self.outbox = packer, archive, watchdog, outbox
        self.slots = slots = Slots(engine.slots, engine.pool_tokens, engine.slot_tokens)
        self.meter = meter = PaceMeter(engine.prompt_token_s, engine.step_s, *packer.state_sizes())
        self.totals = totals = Totals()
        self.health = health = SlotHealth(packer, slots, cache, archive, outbox, totals, speculation)
        self.stepper = Stepper(packer, slots, health, archive, outbox, meter, watchdog, totals, files, speculation)
        self.restorer = Restorer(self.stepper, health, cache, archive, outbox, totals)
        self._chores = chores
        self._batcher = Batcher(meter, engine.batch_tokens, exact=engine.exact)
        # The names by which restore/ still calls.
        self.begin_load, self.restore = self.restorer.begin_load, self.restorer.restore
        self.finish_load, self.poison, self.add_patch = self.restorer.finish_load, health.poison, self.stepper.add_patch

    def run(self) -> None:
        """Alternates chores and steps, until the chores are closed."""
        busy = False
        while not self._chores.closed:
            self._do_chores(wait=not busy)
            busy = self._step()

    def _do_chores(self, *, wait: bool) -> None:
        """Does chores until none is left or their time is up, so that no amount of state holds a stream up long."""
        self.watchdog.end()
        chore = self._chores.take(wait=wait)
        started_s = now_s = time.monotonic()
        while chore:
            self.watchdog.begin(now_s)
            chore()
            now_s = time.monotonic()
            chore = self._chores.take(wait=False) if now_s - started_s < _CHORES_S else None

    def _step(self) -> bool:
        """Gives each stream a token, and then one prompt a chunk. Returns False if there was nothing to do."""
        started_s = time.monotonic()
        batches = self._batcher.round(self.slots.jobs)
        for batch in batches:
            self.stepper.run(batch, is_chunk=False)
            self.outbox.flush_if_due()
        if chunk := self._batcher.chunk(self.slots.jobs, time.monotonic() - started_s):
            self.outbox.flush()
            self.stepper.run(chunk, is_chunk=True)
        if chunk or not batches:
            self.outbox.flush()
        return bool(batches or chunk)

    def export_page(self, job: Job, end: int) -> Section:
        """Takes the page that ends at token `end` out of a prefill's slot, for a sender."""
        if job.state not in (State.PREFILLING, State.WAITING):
            raise job.fault or Fault(Reason.STALE_LEASE, "the prefill has ended")
        try:
            return self.archive.page(job, end)
        except EngineError as error:
            raise Fault(Reason.ENGINE_FAILED, str(error)) from None
