"""Shared memory, by which two workers of one Linux host pass a frame's bytes without sending them.

The sender writes the bytes to an anonymous file, and the frame names that file. The receiver copies them out before it
checks them, so nothing that the sender does later can change what was checked. The file ends with its process.
"""

import fcntl
import mmap
import os
import secrets
from contextlib import suppress

import numpy as np

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_worker.engine.context import Blob

# A smaller section fits one frame anyway. A larger one would take too much memory twice.
MIN_SHARED_BYTES, MAX_SHARED_BYTES = 1 << 20, 1 << 30
IS_SUPPORTED = hasattr(os, "memfd_create")

_NAME_PREFIX = "kvrelay-state-"
_MAX_IDLE_BYTES = 128 << 20
_MAX_MAPPED = 4


def _map(descriptor: int, protection: int) -> Blob:
    """Maps a whole file, which stays mapped for as long as the array lives."""
    if not (n_bytes := os.fstat(descriptor).st_size):
        return np.empty(0, np.uint8)
    return np.frombuffer(mmap.mmap(descriptor, n_bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE, protection), np.uint8)


class Segment:
    """One anonymous file. It holds a section until the receiver has acknowledged it."""

    def __init__(self) -> None:
        secret = secrets.token_hex(16)
        self._descriptor = os.memfd_create(_NAME_PREFIX + secret, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        # A reader would die of a bus error if the file shrank under its mapping.
        fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.name = wpb.SharedMemory(pid=os.getpid(), descriptor=self._descriptor, secret=secret)
        self._memory: Blob = np.empty(0, np.uint8)

    @property
    def n_bytes(self) -> int:
        return len(self._memory)

    def write(self, data: Blob) -> None:
        """Replaces the first bytes, and grows the file if they need it. Raises OSError."""
        if len(data) > self.n_bytes:
            os.posix_fallocate(self._descriptor, 0, len(data))
            self._memory = _map(self._descriptor, mmap.PROT_READ | mmap.PROT_WRITE)
        self._memory[: len(data)] = data

    def __del__(self) -> None:
        # Not sooner: a thread may still be writing for a transfer that was cancelled.
        with suppress(AttributeError):  # it was never opened
            os.close(self._descriptor)


class Segments:
    """Keeps a few segments between transfers, since a new one costs a page fault for each 4 KiB."""

    def __init__(self) -> None:
        self._idle: list[Segment] = []

    def take(self) -> Segment:
        """Raises OSError."""
        return self._idle.pop() if self._idle else Segment()

    def give_back(self, segment: Segment) -> None:
        """Call this only once the receiver has finished with the segment."""
        if sum(other.n_bytes for other in self._idle) + segment.n_bytes <= _MAX_IDLE_BYTES:
            self._idle.append(segment)


class Reader:
    """Copies bytes out of a peer's segments. It keeps the last few mapped, since a transfer takes turns with them."""

    def __init__(self) -> None:
        self._mapped: dict[str, Blob] = {}

    def read(self, name: wpb.SharedMemory, target: Blob) -> int:
        """Copies a segment's first bytes into `target`, and returns how many there were. Raises OSError."""
        memory = self._mapped.pop(name.secret, None)
        if memory is None or len(memory) < len(target):
            memory = _map_segment(name)
        self._mapped[name.secret] = memory
        if len(self._mapped) > _MAX_MAPPED:
            del self._mapped[next(iter(self._mapped))]
        n_bytes = min(len(memory), len(target))
        target[:n_bytes] = memory[:n_bytes]
        return n_bytes


def _map_segment(name: wpb.SharedMemory) -> Blob:
    """Maps a peer's segment. Raises OSError, without opening it, for any other file."""
    if not IS_SUPPORTED:
        raise OSError("this system has no anonymous files")
    # O_PATH holds on to the file without opening it, so that what was checked is what is read.
    handle = os.open(f"/proc/{name.pid}/fd/{name.descriptor}", os.O_PATH)
    try:
        if os.readlink(path := f"/proc/self/fd/{handle}") != f"/memfd:{_NAME_PREFIX}{name.secret} (deleted)":
            raise OSError("it is not the segment that the frame names")
        with open(path, "rb", buffering=0) as file:
            if not fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
                raise OSError("it could shrink")
            if os.fstat(handle).st_size > MAX_SHARED_BYTES:
                raise OSError("it is too large")
            return _map(file.fileno(), mmap.PROT_READ)
    finally:
        os.close(handle)


def is_on_this_host(name: wpb.SharedMemory) -> bool:
    """Whether the segment's owner and this process can read each other's segments.

    A process in another network namespace does not count, since its operator means it to be another host.
    """
    try:
        _map_segment(name)
        same_user = os.stat(f"/proc/{name.pid}").st_uid == os.stat("/proc/self/").st_uid
        spaces = ((f"/proc/{name.pid}/ns/{kind}", f"/proc/self/ns/{kind}") for kind in ("net", "pid", "user"))
        return same_user and all(os.path.samefile(*pair) for pair in spaces)
    except OSError:
        return False
