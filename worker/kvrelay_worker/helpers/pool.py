"""Runs a function in a helper process, within limits, and kills it when its caller leaves."""

import asyncio
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from kvrelay.errors import UnavailableError
from kvrelay_worker.helpers.nursery import Helper, Load, Nursery
from kvrelay_worker.helpers.process import MAX_MEMORY_BYTES, Reply

log = logging.getLogger(__name__)

T = TypeVar("T")

# Calls wait only for calls of their own size. For each lane: the seconds that its calls are expected to stay under,
# and how many of them run at once.
_LANES = ((0.02, 4), (2.0, 4), (float("inf"), 2))
# A call may use this much CPU time, and this many times what it is expected to use.
_BASE_CPU_S, _CPU_MARGIN = 10.0, 3
# After this long, a call gets only the CPU time that the engine leaves.
_PATIENCE_S = 2.0
# A call that has not used up its CPU time after so many times as long is stopped or starved.
_WALL_FACTOR = 30
# Helpers beyond the first end once they have been idle for this long.
_IDLE_S = 30.0

_OUT_OF_MEMORY = f"needs more than {MAX_MEMORY_BYTES >> 30} GiB of memory"


class HelperEndedError(Exception):
    """A call crashed its helper, or went over a limit. The message goes on from a subject such as "decoding it"."""


class Helpers:
    """A worker's helper processes. All share one state, which is loaded from the model's files."""

    def __init__(self, *, fork: bool = True) -> None:
        """With `fork`, make it before gRPC or a device is first used: neither survives in a copy of the process."""
        self._nursery = Nursery(fork=fork and sys.platform == "linux")
        self._lanes = [(most_s, ThreadPoolExecutor(width, "helpers")) for most_s, width in _LANES]
        self._lock = threading.Lock()
        # Each with the time of its last call. The last one, whose caches are warm, is used first.
        self._idle: list[tuple[Helper, float]] = []
        self._shared: dict[Callable[[Any], None], asyncio.Future[None]] = {}

    def start_loading(self, paths: Sequence[Path], load: Load) -> None:
        """Has `load(paths)` make the helpers' state, in another process, while this one goes on."""
        self._nursery.start_loading(paths, load)

    def finish_loading(self) -> None:
        """Blocks until the state is loaded, and raises what loading it raised."""
        self._nursery.finish_loading()
        self._shared.clear()
        self._end_idle()

    async def share(self, function: Callable[[Any], None]) -> None:
        """Has `function(state)` fill a costly cache once, before helpers are forked, rather than in each of them."""

        def extend() -> None:
            self._nursery.extend(function)
            self._end_idle()

        if function not in self._shared:
            self._shared[function] = asyncio.ensure_future(asyncio.to_thread(extend))
        await asyncio.shield(self._shared[function])

    def _end_idle(self) -> None:
        with self._lock:
            outdated, self._idle = self._idle, []
        for helper, _ in outdated:
            self._nursery.end(helper)

    def close(self) -> None:
        self._nursery.close()
        for _, lane in self._lanes:
            lane.shutdown(wait=False, cancel_futures=True)

    async def run(self, function: Callable[..., T], *arguments: Any, expected_s: float = 0.0) -> T:
        """Returns `function(state, *arguments)`, or raises its KvrelayError, or HelperEndedError."""
        lane = next(lane for most_s, lane in self._lanes if expected_s < most_s)
        call = _Call(function, arguments, _BASE_CPU_S + _CPU_MARGIN * expected_s)
        try:
            value, error, _ = await asyncio.get_running_loop().run_in_executor(lane, self._run, call)
        finally:
            call.abandon()
        if error is None:
            return value  # type: ignore[no-any-return]
        try:
            raise error
        finally:
            del error  # or the traceback's cycle would keep the arguments until the next collection

    def _run(self, call: "_Call") -> Reply:
        # SIGKILL comes from outside, and may have nothing to do with the call.
        for _ in range(2):
            try:
                helper = self._take()
            except (EOFError, OSError) as error:
                return Reply(error=UnavailableError(f"the worker cannot start a helper process: {error!r}"))
            reply = call.make(helper)
            if reply and isinstance(reply.error, MemoryError):
                reply = Reply(error=HelperEndedError(_OUT_OF_MEMORY), spent=True)
            if reply and not reply.spent:
                self._give_back(helper)
                return reply
            code = self._nursery.end(helper)
            if reply or call.abandoned:
                return reply or Reply()
            if code != -signal.SIGKILL:
                break
        cause = _cause(code, call.cpu_limit_s)
        log.warning("a helper process ended with code %d: its work %s", code, cause)
        return Reply(error=HelperEndedError(cause))

    def _take(self) -> Helper:
        while True:
            with self._lock:
                if not self._idle:
                    break
                helper, _ = self._idle.pop()
            # An idle helper says nothing, so there is something to read only if it has died.
            if not _is_readable(helper, 0):
                return helper
            self._nursery.end(helper)
        return self._nursery.fork()

    def _give_back(self, helper: Helper) -> None:
        now_s = time.monotonic()
        with self._lock:
            stale = [old for old, used_s in self._idle if now_s - used_s > _IDLE_S]
            self._idle = [*self._idle[len(stale) :], (helper, now_s)]
        for old in stale:
            self._nursery.end(old)


class _Call:
    """One call, which a lane's thread makes and the event loop may abandon."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], cpu_limit_s: float) -> None:
        self._message, self.cpu_limit_s = (function, arguments, cpu_limit_s), cpu_limit_s
        self._lock = threading.Lock()
        self._helper: Helper | None = None
        self.abandoned = False

    def make(self, helper: Helper) -> Reply | None:
        """The helper's reply; None if it ended first, or the call was abandoned meanwhile."""
        with self._lock:
            if self.abandoned:
                return Reply()
            self._helper = helper
        try:
            reply = self._exchange(helper)
        except (EOFError, OSError):
            reply = None
        with self._lock:
            self._helper = None
            return None if self.abandoned else reply

    def _exchange(self, helper: Helper) -> Reply:
        connection = helper.connection
        connection.send(self._message)
        if _is_readable(helper, _PATIENCE_S):
            return connection.recv()  # type: ignore[no-any-return]
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, helper.pid, os.getpriority(os.PRIO_PROCESS, 0) + 10)
        if not _is_readable(helper, _WALL_FACTOR * self.cpu_limit_s):
            return Reply(error=UnavailableError("a helper process of the worker does not answer"), spent=True)
        # Its priority cannot be raised again.
        reply: Reply = connection.recv()
        return reply._replace(spent=True)

    def abandon(self) -> None:
        """Wakes the thread that waits for the reply, which then ends the helper."""
        with self._lock:
            self.abandoned = True
            if self._helper:
                descriptor = os.dup(self._helper.connection.fileno())
                with socket.socket(fileno=descriptor) as line, suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)


def _is_readable(helper: Helper, timeout_s: float) -> bool:
    """As the connection's own `poll`, without the selector that it builds for each call."""
    poll = select.poll()
    poll.register(helper.connection, select.POLLIN)
    return bool(poll.poll(1000 * timeout_s))


def _cause(code: int, cpu_limit_s: float) -> str:
    match -code:
        case signal.SIGPROF:
            return f"takes more than {cpu_limit_s:.0f} s of CPU time"
        case signal.SIGSEGV | signal.SIGBUS:
            return "overflows the stack"
        case signal.SIGKILL:
            return "gets its process killed, as when the host runs out of memory"
    return f"crashes, or {_OUT_OF_MEMORY}"
