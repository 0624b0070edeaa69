"""The worker's line to its nursery, the process that forks its helpers."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, NamedTuple

from kvrelay_worker.errors import ModelError
from kvrelay_worker.helpers.process import Reply, run_nursery

# Makes the state that helpers share, from the model's files. It must be picklable.
Load = Callable[[list[Path]], Any]

_MAIN = "import sys; from kvrelay_worker.helpers.process import run_nursery; run_nursery(int(sys.argv[1]))"


class Helper(NamedTuple):
    pid: int
    connection: Connection
    nursery_pid: int


class Nursery:
    """Starts and ends helpers. Its methods block, and any thread may call them. A nursery that dies is replaced."""

    def __init__(self, *, fork: bool) -> None:
        """With `fork`, it starts as a copy of this process, which spares it half a second of imports."""
        self._lock = threading.Lock()
        self._load: Load | None = None
        self._paths: list[Path] = []
        self._files: list[int] = []
        self._closed = False
        self._start(fork=fork)

    def _start(self, *, fork: bool) -> None:
        self._control, theirs = Pipe()
        with theirs:
            if not fork:
                os.set_inheritable(theirs.fileno(), True)
                command = [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno())]
                self._pid = os.posix_spawn(sys.executable, command, os.environ, setpgroup=0)
            elif pid := os.fork():
                self._pid = pid
            else:
                run_nursery(theirs.fileno())

    def start_loading(self, paths: Sequence[Path], load: Load) -> None:
        """Keeps the files open, so that a later nursery reads the same ones, whatever their names then lead to."""
        with self._lock:
            self._close_files()
            try:
                self._files = [os.open(path, os.O_RDONLY) for path in paths]
            except OSError as error:
                raise ModelError(f"cannot read {error.filename}: {error.strerror}") from None
            self._load, self._paths = load, list(paths)
            self._send_load()

    def finish_loading(self) -> None:
        with self._lock:
            try:
                self._receive()
            except (EOFError, OSError):
                raise ModelError("the process that loads the model's tokenizer and chat template crashed") from None

    def extend(self, function: Callable[[Any], None]) -> None:
        """Calls `function(state)` for the helpers to come. If that fails, each of them meets the failure itself."""
        with self._lock, suppress(Exception):
            self._control.send(("extend", function))
            self._receive()

    def fork(self) -> Helper:
        with self._lock:
            try:
                return self._fork()
            except (EOFError, OSError):
                if self._closed:
                    raise
            self._stop()
            self._start(fork=False)
            self._send_load()
            self._receive()
            return self._fork()

    def end(self, helper: Helper) -> int:
        """Kills a helper unless it has ended. Returns its exit code, which for a signal is that signal's negative."""
        helper.connection.close()
        with self._lock, suppress(EOFError, OSError):
            if helper.nursery_pid == self._pid:
                self._control.send(("end", helper.pid))
                return int(self._receive())
        return -signal.SIGKILL

    def close(self) -> None:
        """Ends the nursery and its helpers at once, even while it loads."""
        if not self._closed:
            self._closed = True
            self._kill()
            with self._lock:
                self._stop()
                self._close_files()

    def _fork(self) -> Helper:
        ours, theirs = Pipe()
        with theirs:
            self._control.send(("fork",))
            send_handle(self._control, theirs.fileno(), self._pid)
        return Helper(self._receive(), ours, self._pid)

    def _send_load(self) -> None:
        self._control.send(("load", self._load, self._paths))
        for file in self._files:
            send_handle(self._control, file, self._pid)

    def _receive(self) -> Any:
        reply: Reply = self._control.recv()
        if reply.error:
            raise reply.error
        return reply.value

    def _kill(self) -> None:
        # A forked nursery may not have made its group yet.
        for kill in (os.kill, os.killpg):
            with suppress(ProcessLookupError, PermissionError):
                kill(self._pid, signal.SIGKILL)

    def _stop(self) -> None:
        self._kill()
        self._control.close()
        with suppress(ChildProcessError):
            os.waitpid(self._pid, 0)

    def _close_files(self) -> None:
        while self._files:
            os.close(self._files.pop())
