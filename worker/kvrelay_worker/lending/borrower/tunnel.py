"""The process that holds one loan for a worker. It is a process so that no round trip waits for the worker's GIL.

The worker sends it a Dial, and gets a LoanError, or the lent devices and whether the server is plain. It may then send
llama.cpp's socket, and gets a Traffic at each pulse and at last a LoanError. It ends there, or with the worker.
"""

import os
import signal
import socket
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NamedTuple, NoReturn

from kvrelay_worker.lending import commands
from kvrelay_worker.lending.borrower.dialing import Dial, Grant, borrow, explained
from kvrelay_worker.lending.borrower.forwarding import BorrowerForwarder
from kvrelay_worker.lending.channel import Channel
from kvrelay_worker.lending.terms import PULSE_S, LoanError

_ROUND_TRIPS_KEPT = 15


class Traffic(NamedTuple):
    """A loan's counts so far, and how it stands."""

    sent_bytes: int = 0
    received_bytes: int = 0
    sent_weight_bytes: int = 0
    cached_weight_bytes: int = 0
    round_trips: int = 0
    round_trip_s: float = 0.0
    # For how long the lender has kept the present command waiting.
    waiting_s: float = 0.0
    # The lender has been told to stop.
    is_leaving: bool = False


class _Tunnel:
    def __init__(self, worker: Connection, grant: Grant, timeout_s: float) -> None:
        self._worker, self._grant, self._timeout_s = worker, grant, timeout_s
        self._forwarder: BorrowerForwarder | None = None
        # Held while a plain server is probed without a forwarder.
        self._unattached = threading.Lock()
        self._round_trips_s: deque[float] = deque(maxlen=_ROUND_TRIPS_KEPT)
        self._is_leaving = False
        self._errors: list[LoanError] = []
        self._failed = threading.Event()

    def run(self) -> NoReturn:
        """Raises LoanError."""
        for work in (self._forward, self._pulse):
            threading.Thread(target=self._guard, args=(work,), daemon=True).start()
        while not self._failed.wait(PULSE_S):
            self._worker.send(self._traffic())
        raise self._errors[0]

    def _guard(self, work: Callable[[], NoReturn]) -> None:
        try:
            with explained(self._timeout_s):
                work()
        except LoanError as error:
            self._errors.append(error)
        except EOFError:
            self._errors.append(LoanError("unreachable", "the worker has gone"))
        except Exception as error:
            self._errors.append(LoanError("unreachable", f"its tunnel failed: {error!r}"))
        self._failed.set()

    def _forward(self) -> NoReturn:
        client, server = Channel(socket.socket(fileno=recv_handle(self._worker))), self._grant.server
        with self._unattached:
            server.socket.settimeout(None)  # a step may take any time
            self._forwarder = BorrowerForwarder(client, server, caches_weights=self._grant.pulses is not None)
        self._forwarder.run()

    def _pulse(self) -> NoReturn:
        while True:
            if seconds := self._ping(self._grant.pulses) if self._grant.pulses else self._probe():
                self._round_trips_s.append(seconds)
            time.sleep(PULSE_S)

    def _ping(self, pulses: Channel) -> float:
        started_s = time.monotonic()
        pulses.send_message()
        if "refusal" in (answer := pulses.receive_message()):
            raise LoanError(answer["state"], answer["refusal"])
        self._is_leaving = answer["is_leaving"]
        return time.monotonic() - started_s

    def _probe(self) -> float | None:
        with self._unattached:
            if not self._forwarder:
                started_s = time.monotonic()
                commands.count_devices(self._grant.server)
                return time.monotonic() - started_s
        return self._forwarder.probe(self._timeout_s)

    def _traffic(self) -> Traffic:
        server, forwarder = self._grant.server, self._forwarder
        traffic = Traffic(
            sent_bytes=server.sent_bytes,
            received_bytes=server.received_bytes,
            round_trip_s=statistics.median(list(self._round_trips_s) or [0.0]),
            is_leaving=self._is_leaving,
        )
        if not forwarder:
            return traffic
        since_s = forwarder.busy_since_s
        return traffic._replace(
            sent_weight_bytes=forwarder.sent_weight_bytes,
            cached_weight_bytes=forwarder.cached_weight_bytes,
            round_trips=forwarder.round_trips,
            waiting_s=0.0 if since_s is None else time.monotonic() - since_s,
        )


def _keep_alive(connection: socket.socket) -> None:
    """Has the kernel notice a silent host while a reply is awaited, which for a plain server nothing else would."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 1), ("TCP_KEEPALIVE", 1), ("TCP_KEEPINTVL", 1), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _serve(worker: Connection) -> None:
    while True:
        dial: Dial = worker.recv()
        try:
            grant = borrow(dial)
            break
        except LoanError as error:
            worker.send(error)
    if not grant.pulses:
        _keep_alive(grant.server.socket)
    worker.send((grant.devices, grant.pulses is None))
    try:
        _Tunnel(worker, grant, dial.timeout_s).run()
    except LoanError as error:
        worker.send(error)


def main() -> NoReturn:
    # A service manager signals every process, and the worker needs this one until its streams have moved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)
