"""Gives a lender's devices to one worker at a time, and takes them back when that worker is gone."""

import hmac
import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvrelay_worker.config.lender import LenderConfig
from kvrelay_worker.errors import ModelError
from kvrelay_worker.lending import terms
from kvrelay_worker.lending.channel import Channel
from kvrelay_worker.lending.lender.backend import Backend
from kvrelay_worker.lending.lender.forwarding import LenderForwarder
from kvrelay_worker.lending.lender.store import WeightStore
from kvrelay_worker.lending.terms import LoanError
from kvrelay_worker.models import cache

log = logging.getLogger(__name__)

# A worker is given up after this many of its own timeouts, so it always notices a cut first.
_PATIENCE = 3
# A worker that has just died may not have been noticed yet, and llama.cpp may still be starting.
_WAIT_FOR_TURN_S = 0.5
_RESTART_S = 1.0


@dataclass
class _Loan:
    worker: str
    backend: Backend
    ticket: str = field(default_factory=lambda: secrets.token_hex(16))
    channels: list[Channel] = field(default_factory=list)
    # Held while a thread uses the backend's connection.
    forwarding: threading.Lock = field(default_factory=threading.Lock)
    # Why its commands have stopped.
    failure: str = ""
    ended: threading.Event = field(default_factory=threading.Event)


class Desk:
    """One thread calls `run`, and each connection's thread `receive`."""

    def __init__(self, config: LenderConfig, make_backend: Callable[[], Backend]) -> None:
        self._config, self._make_backend = config, make_backend
        self._folder = Path(config.cache_dir).expanduser() if config.cache_dir else cache.home() / "lent"
        self._changed = threading.Condition()
        self._backend: Backend | None = None
        self._is_ready = self._is_leaving = self._is_closed = False
        self._loan: _Loan | None = None

    def run(self, on_ready: Callable[[Backend], None]) -> None:
        """Keeps a fresh backend ready for each loan, until `close`. Raises ModelError if the first does not start."""
        is_first = True
        while not self._is_closed:
            self._backend = backend = self._make_backend()
            try:
                backend.connect()
                if is_first:
                    on_ready(backend)
                is_first = False
                self._lend_once(backend)
            except ModelError as error:
                if self._is_closed:
                    return
                if is_first:
                    raise
                log.error("%s: trying again", error)
                time.sleep(_RESTART_S)
            finally:
                backend.close()

    def _lend_once(self, backend: Backend) -> None:
        with self._changed:
            self._is_ready = True
            self._changed.notify_all()
            while not (self._loan or self._is_closed or backend.trouble()):
                self._changed.wait(terms.PULSE_S)
            self._is_ready, loan = False, self._loan
        if loan:
            loan.ended.wait()
            backend.kill()
            for channel in loan.channels:
                channel.interrupt()
            loan.forwarding.acquire()
            with self._changed:
                self._loan = None
                self._changed.notify_all()

    def leave(self, timeout_s: float) -> None:
        """Tells the worker that the lender is stopping, and waits for it to let go."""
        with self._changed:
            self._is_leaving = True
            self._changed.wait_for(lambda: not self._loan, timeout_s)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            if self._loan:
                self._loan.ended.set()
            if self._backend:
                self._backend.kill()
            self._changed.notify_all()

    def receive(self, channel: Channel, greeting: dict[str, Any], host: str) -> None:
        """Serves an admitted worker's connection to its end. Raises LoanError for a refusal, or OSError."""
        if greeting.get("version") != terms.VERSION:
            raise LoanError("refused", "it runs another version of kvrelay than this worker: install the same on both")
        if ticket := greeting.get("ticket"):
            self._forward(channel, str(ticket))
            return
        loan = self._grant(f"{greeting.get('worker')} at {host}", greeting.get("engine"))
        log.info("lending to %s", loan.worker)
        try:
            channel.socket.settimeout(_PATIENCE * greeting["timeout_s"])
            channel.send_message(ticket=loan.ticket, devices=loan.backend.devices)
            self._answer_pulses(channel, loan)
        except OSError as error:
            log.info("the loan to %s has ended: %s", loan.worker, error.strerror or error)
        finally:
            loan.ended.set()

    def _grant(self, worker: str, engine_version: object) -> _Loan:
        with self._changed:
            self._changed.wait_for(lambda: self._is_ready and not self._loan, _WAIT_FOR_TURN_S)
            if self._is_leaving:
                raise LoanError("unreachable", "it is shutting down")
            if self._loan and not self._loan.ended.is_set():
                raise LoanError("taken", f"it is taken by the worker {self._loan.worker}")
            if self._loan or not (self._is_ready and self._backend):
                raise LoanError("unreachable", "it is starting llama.cpp")
            if engine_version != (version := self._backend.version):
                raise LoanError("refused", f"it has {version}, and this worker has {engine_version}")
            self._loan = _Loan(worker, self._backend)
            self._changed.notify_all()
            return self._loan

    def _answer_pulses(self, channel: Channel, loan: _Loan) -> None:
        while True:
            channel.receive_message()
            if trouble := loan.backend.trouble() or loan.failure:
                # The worker hangs up. If we did, it might see the other connection close before it reads the cause.
                log.error("the loan to %s has failed: %s", loan.worker, trouble)
                channel.send_message(state="unreachable", refusal=trouble)
            else:
                channel.send_message(is_leaving=self._is_leaving)

    def _forward(self, channel: Channel, ticket: str) -> None:
        loan = self._loan
        is_known = loan and hmac.compare_digest(loan.ticket.encode(), ticket.encode(errors="replace"))
        if not (loan and is_known and loan.forwarding.acquire(blocking=False)):
            raise LoanError("unreachable", "the loan has ended")
        try:
            loan.channels.append(channel)
            channel.socket.settimeout(None)
            channel.send_message()
            store = WeightStore(self._folder, self._config.cache_disk)
            if not loan.ended.is_set():
                LenderForwarder(channel, loan.backend, store).run()
        except OSError as error:
            loan.failure = f"its commands have stopped: {error.strerror or error}"
            # The next pulse can name a cause, such as a crash of llama.cpp. A closed connection names none.
            loan.ended.wait(2 * terms.PULSE_S)
        finally:
            loan.forwarding.release()
