"""Notices that a model's file was written to while it is in use.

llama.cpp maps its files, so such a write changes the weights under a fingerprint that still names the old ones.
The files are held open: renaming one, removing it, or putting another in its place changes nothing that is loaded.
"""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kvrelay_worker.errors import FileChangedError
from kvrelay_worker.models.files import unreadable

# A rename sets the file's change time just before it moves the name.
_RENAME_S = 0.01

_SignalHandler = ctypes.CFUNCTYPE(None, ctypes.c_int)


class _Standing(NamedTuple):
    """What can move a file's change time without touching its content."""

    links: int
    mode: int
    owner: tuple[int, int]
    is_at_path: bool


class _HeldFile:
    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        self._seen = os.fstat(self._descriptor)
        self._standing = self._standing_now()

    def is_at_path(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), self._seen)
        except OSError:
            return False

    def _standing_now(self) -> _Standing:
        status = os.fstat(self._descriptor)
        return _Standing(status.st_nlink, status.st_mode, (status.st_uid, status.st_gid), self.is_at_path())

    def was_written(self) -> bool:
        """A writer may set the modification time back, so a change time that nothing else explains counts too."""
        now, seen = os.fstat(self._descriptor), self._seen
        if (now.st_size, now.st_mtime_ns) != (seen.st_size, seen.st_mtime_ns):
            return True
        if now.st_ctime_ns == seen.st_ctime_ns:
            return False
        time.sleep(_RENAME_S)
        now, standing = os.fstat(self._descriptor), self._standing_now()
        if standing == self._standing and standing.is_at_path:
            return True
        self._seen, self._standing = now, standing
        return (now.st_size, now.st_mtime_ns) != (seen.st_size, seen.st_mtime_ns)


class FileWatch:
    """The files of the weights, adapters, projector and draft model. Any thread may check them."""

    def __init__(self) -> None:
        self._files: list[_HeldFile] = []
        self._lock = threading.Lock()
        # What was found. It stays, even if the file is put right again.
        self._change = ""
        self._bus_error_handler = _SignalHandler(self._on_bus_error)

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self._files]

    def add(self, paths: Iterable[Path]) -> None:
        """Call it before the files are hashed or loaded."""
        for path in paths:
            try:
                self._files.append(_HeldFile(path))
            except OSError as error:
                raise unreadable(path, error) from error

    def check(self) -> None:
        """Raises FileChangedError. Whatever was computed before a check that passes came from unchanged files."""
        with self._lock:
            for file in () if self._change else self._files:
                try:
                    if file.was_written():
                        self._change = f"{file.path} was changed while it was in use"
                except OSError as error:
                    self._change = f"{file.path} can no longer be read ({error.strerror})"
        if self._change:
            raise FileChangedError(self._change)

    def check_after_load(self) -> None:
        """A load opens its files by name, so until it is over a rename counts as a change too."""
        for file in self._files:
            if not file.is_at_path():
                self._change = self._change or f"{file.path} was replaced while it was being loaded"
        self.check()

    def survive_truncation(self) -> None:
        """From now on, a thread that reads past the new end of a mapped file stops for good, and the process lives.

        Someone must go on calling `check`. Python's own handlers will not do, since they return to the faulty read.
        """
        ctypes.CDLL(None).signal(signal.SIGBUS, self._bus_error_handler)

    def _on_bus_error(self, number: int) -> None:
        try:
            self.check()
        except FileChangedError:
            threading.Event().wait()
        # The cause is another: the read is tried again, and ends the process as usual.
        ctypes.CDLL(None).signal(number, ctypes.c_void_p(signal.SIG_DFL))
