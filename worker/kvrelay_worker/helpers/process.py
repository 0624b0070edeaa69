"""What runs outside the worker: a nursery that loads the shared state once, and the helpers that it forks.

The nursery has one thread and never uses gRPC or a device, so it can fork at any time, in a few milliseconds.
"""

import gc
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import psutil

from kvrelay.errors import KvrelayError
from kvrelay_worker.errors import ModelError

# What a helper may take, beyond what it shares with the nursery.
MAX_MEMORY_BYTES = 2 << 30
# llama.cpp's regexes recurse once for each character of a run. Linux leaves at least 128 MiB for a stack to grow into.
_STACK_BYTES = 112 << 20
# A helper that has grown by this much is replaced, which is the one sure way to give the memory back.
_GROWTH_BYTES = 256 << 20
# Far above what a worker has open when it starts. The true limit can be a billion, and take minutes to go through.
_MAX_DESCRIPTOR = 4096


class Reply(NamedTuple):
    """What a call returned, or else raised."""

    value: Any = None
    error: BaseException | None = None
    # The helper should do no more work.
    spent: bool = False


def run_nursery(descriptor: int) -> NoReturn:
    """Obeys the worker at the other end of the socket, and ends with all its helpers when that closes."""
    # In a group of its own, a terminal's Ctrl-C does not reach it while the worker drains.
    os.setpgid(0, 0)
    try:
        _detach(descriptor)
        _obey(Connection(descriptor))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os.killpg(0, signal.SIGKILL)
        os._exit(1)


def _detach(descriptor: int) -> None:
    """Lets go of the signal handlers and files of the worker, of which this process may be a copy."""
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    for number in (signal.SIGTTOU, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    # Collecting one of the worker's objects would close a descriptor whose number has been used again.
    gc.freeze()
    os.closerange(3, descriptor)
    os.closerange(descriptor + 1, _MAX_DESCRIPTOR)


def _obey(worker: Connection) -> None:
    state = None
    while True:
        match worker.recv():
            case ("load", load, paths):
                files = [recv_handle(worker) for _ in paths]
                loaded = _attempt(load, list(map(_path_of, files, paths)))
                for file in files:
                    os.close(file)
                state = loaded.value
                # Or a helper's first collection would copy every page that holds an object.
                gc.freeze()
                worker.send(Reply(error=loaded.error))
            case ("extend", function):
                extended = _attempt(function, state)
                gc.freeze()
                worker.send(extended)
            case ("fork",):
                with Connection(recv_handle(worker)) as caller:
                    if not (pid := os.fork()):
                        worker.close()
                        _run_helper(caller, state)
                worker.send(Reply(pid))
            case ("end", pid):
                # Nothing else reaps a helper, so until now its id could not have passed to another process.
                os.kill(pid, signal.SIGKILL)
                worker.send(Reply(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def _path_of(file: int, name: Path) -> Path:
    """A path to an open file, even if its name now leads to another. Only a bare sandbox has no such path."""
    return next((path for path in (Path(f"/proc/self/fd/{file}"), Path(f"/dev/fd/{file}")) if path.exists()), name)


def _run_helper(caller: Connection, state: Any) -> NoReturn:
    try:
        _limit_self()
        peak_at_start = _peak_bytes()
        while True:
            function, arguments, cpu_limit_s = caller.recv()
            # The timer's signal ends the process, even in the middle of a call into C.
            signal.setitimer(signal.ITIMER_PROF, cpu_limit_s)
            reply = _attempt(function, state, *arguments)
            signal.setitimer(signal.ITIMER_PROF, 0)
            caller.send(reply._replace(spent=_peak_bytes() - peak_at_start > _GROWTH_BYTES))
            del arguments, reply
    finally:
        os._exit(1)


def _limit_self() -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_STACK: _STACK_BYTES}
    with suppress(psutil.Error, OSError):  # It needs /proc.
        limits[resource.RLIMIT_AS] = psutil.Process().memory_info().vms + MAX_MEMORY_BYTES
    for kind, most in limits.items():
        # The hard limit may be lower already, and macOS refuses some.
        with suppress(ValueError, OSError):
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
    # When the host runs out of memory, a helper should go before its worker.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Reply:
    try:
        return Reply(function(*arguments))
    except (KvrelayError, ModelError, MemoryError) as error:
        return Reply(error=error.with_traceback(None))
    except BaseException:  # A panic in a Rust library is no Exception.
        return Reply(error=RuntimeError(f"in a helper process:\n{traceback.format_exc()}"))
