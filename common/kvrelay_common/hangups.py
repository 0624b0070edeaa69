"""What SIGHUP means to a server: reload, unless it comes because the server's terminal has closed.

In that case it is a SIGTERM, or the server would go on holding its ports and devices with nobody to see it.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOOK_S = 0.5
# A server that has outlived its terminal for this long was meant to, as after `disown`.
_JUST_CLOSED_S = 3.0

_listeners: list[Callable[[], object]] = []


def _has_terminal() -> bool:
    return any(map(os.isatty, range(3)))


class _Handler:
    def __init__(self, *, follow_terminal: bool) -> None:
        self._terminal_seen_s = -math.inf
        if follow_terminal and _has_terminal():
            self._terminal_seen_s = time.monotonic()
            threading.Thread(target=self._follow_terminal, daemon=True).start()

    def _follow_terminal(self) -> None:
        while _has_terminal():
            self._terminal_seen_s = time.monotonic()
            time.sleep(_LOOK_S)

    def __call__(self, *_: object) -> None:
        if time.monotonic() - self._terminal_seen_s < _JUST_CLOSED_S and not _has_terminal():
            signal.raise_signal(signal.SIGTERM)
            return
        for listener in list(_listeners):
            listener()


def catch() -> None:
    """From now on SIGHUP does not kill this process. Call it from the main thread, as early as can be."""
    before = signal.getsignal(signal.SIGHUP)
    if not isinstance(before, _Handler):
        signal.signal(signal.SIGHUP, _Handler(follow_terminal=before != signal.SIG_IGN))  # nohup ignores it
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})


@contextmanager
def held() -> Iterator[None]:
    """Keeps SIGHUP back. A server that is started or executed in the block gets it only after its own `catch`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def listening(listener: Callable[[], object]) -> Iterator[None]:
    """Calls `listener`, from a signal handler, at each SIGHUP that asks for a reload."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
