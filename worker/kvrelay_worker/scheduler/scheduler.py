"""Moves jobs through their slots. Everything here runs on the engine thread, and never waits for a peer."""

import time

from kvrelay_common.faults import Fault, Reason
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.engine.pickers import Pickers
from kvrelay_worker.errors import EngineError
from kvrelay_worker.models.watch import FileWatch
from kvrelay_worker.scheduler.answering import Answerer
from kvrelay_worker.scheduler.archive import Archive
from kvrelay_worker.scheduler.batching import Batcher
from kvrelay_worker.scheduler.chores import Chores
from kvrelay_worker.scheduler.departures import Departures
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

# No chore starts later than this after a step, or than this share of a slow round.
_CHORES_S, _CHORES_SHARE = 0.012, 0.25


class Scheduler:
    """The engine thread's loop and its parts: `stepper` computes, `restorer` fills slots, `health` empties them."""

    def __init__(
        self,
        packer: Packer,
        *,
        cache: Cache,
        archive: Archive,
        meter: PaceMeter,
        watchdog: Watchdog,
        outbox: Outbox,
        chores: Chores,
        files: FileWatch,
        speculation: Speculation | None,
    ) -> None:
        engine = packer.engine
        self.packer, self.archive, self.meter, self.watchdog, self.outbox = packer, archive, meter, watchdog, outbox
        self.slots, self.totals = Slots(engine.slots, engine.pool_tokens, engine.slot_tokens), Totals()
        self.health = SlotHealth(packer, self.slots, cache, archive, outbox, self.totals, speculation)
        answerer = Answerer(Pickers(engine.sampling_threads), self.health, archive, outbox, chores, speculation)
        self.departures = Departures(answerer, archive, cache, outbox, chores)
        self.stepper = Stepper(
            packer,
            answerer=answerer,
            departures=self.departures,
            health=self.health,
            archive=archive,
            outbox=outbox,
            meter=meter,
            watchdog=watchdog,
            totals=self.totals,
            files=files,
            speculation=speculation,
        )
        self.restorer = Restorer(self.stepper, self.health, cache, archive, outbox, self.totals)
        self._batcher, self._chores = Batcher(meter, engine.batch_tokens, exact=engine.exact), chores
        self._round_s = 0.0

    def run(self) -> None:
        """Alternates chores and steps, until the chores are closed."""
        busy = False
        while not self._chores.closed:
            self._do_chores(wait=not busy)
            busy = self._step()

    def _step(self) -> bool:
        """Gives each stream a token, and then perhaps a prompt a chunk. Returns False if there was nothing to do."""
        self._preempt()
        started_s = time.monotonic()
        chunk, batches = self._batcher.chunk(self.slots.jobs, self._round_s), self._batcher.round(self.slots.jobs)
        for batch in batches:
            self.stepper.run_round(batch, chunk.spacing_s if chunk else 0.0)
            self.outbox.flush_if_due()
        self._round_s = time.monotonic() - started_s
        if chunk and self._batcher.may_take(chunk, self.slots.jobs):
            self.outbox.flush()
            self.stepper.run_chunk(chunk.batch, beside_streams=bool(batches))
            self.outbox.flush()
        elif not batches:
            self.outbox.flush()
        return bool(batches or chunk)

    def _do_chores(self, *, wait: bool) -> None:
        """Does chores until none is left or their time is up, so that no amount of state holds a stream up long."""
        self.watchdog.end()
        chore = self._chores.take(wait=wait)
        started_s = now_s = time.monotonic()
        until_s = started_s + max(_CHORES_S, _CHORES_SHARE * self._round_s)
        while chore:
            self.watchdog.begin(now_s)
            chore()
            now_s = time.monotonic()
            chore = self._chores.take(wait=False) if now_s < until_s else None
        self.meter.chores_took(0.0 if wait else now_s - started_s)

    def _preempt(self) -> None:
        """Parks jobs in the cache until the next step fits the pool."""
        while victim := self.slots.to_preempt():
            self.health.end(
                victim, None if victim.is_answered else Fault(Reason.PREEMPTED, "the pool of cells is full")
            )

    def export_page(self, job: Job, end: int) -> Section:
        """Takes the page that ends at token `end` out of a prefill's slot, for a sender."""
        if job.state not in (State.PREFILLING, State.WAITING):
            raise job.fault or Fault(Reason.STALE_LEASE, "the prefill has ended")
        try:
            return self.archive.page(job, end)
        except EngineError as error:
            raise Fault(Reason.ENGINE_FAILED, str(error)) from None
