"""Shared memory, by which two workers of one Linux host pass a frame's bytes without sending them.

The sender writes the bytes to an anonymous file, and the frame names that file. The receiver copies them out before it
checks them, so nothing that the sender does later can change what was checked. The file ends with its process.
"""

import os
import secrets
from contextlib import suppress

import numpy as np

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_worker.engine.context import Blob

# A smaller section fits one frame anyway, and one system call moves less than 2 GiB.
MIN_SHARED_BYTES, MAX_SHARED_BYTES = 1 << 20, 1 << 30
IS_SUPPORTED = hasattr(os, "memfd_create")

_NAME_PREFIX = "kvrelay-state-"
_MAX_IDLE_BYTES = 128 << 20


class Segment:
    """One anonymous file. It holds a section until the receiver has acknowledged it."""

    def __init__(self) -> None:
        secret = secrets.token_hex(16)
        self._descriptor = os.memfd_create(_NAME_PREFIX + secret)
        self.name = wpb.SharedMemory(pid=os.getpid(), descriptor=self._descriptor, secret=secret)
        self.n_bytes = 0

    def write(self, data: Blob) -> None:
        """Replaces the first bytes. Raises OSError."""
        self.n_bytes = max(self.n_bytes, len(data))
        if os.pwrite(self._descriptor, data.data, 0) != len(data):
            raise OSError("shared memory is full")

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


def read(name: wpb.SharedMemory, target: Blob) -> int:
    """Copies a segment's first bytes into `target`, and returns how many there were.

    Raises OSError, without opening it, for anything but a segment whose secret the peer knows.
    """
    if not IS_SUPPORTED:
        raise OSError("this system has no anonymous files")
    # O_PATH holds on to the file without opening it, so that what was checked is what is read.
    handle = os.open(f"/proc/{name.pid}/fd/{name.descriptor}", os.O_PATH)
    try:
        if os.readlink(path := f"/proc/self/fd/{handle}") != f"/memfd:{_NAME_PREFIX}{name.secret} (deleted)":
            raise OSError("it is not the segment that the frame names")
        with open(path, "rb", buffering=0) as file:
            return file.readinto(target.data)
    finally:
        os.close(handle)


def is_on_this_host(name: wpb.SharedMemory) -> bool:
    """Whether the segment's owner and this process can read each other's segments.

    A process in another network namespace does not count, since its operator means it to be another host.
    """
    try:
        read(name, np.empty(0, np.uint8))
        same_user = os.stat(f"/proc/{name.pid}").st_uid == os.stat("/proc/self/").st_uid
        spaces = ((f"/proc/{name.pid}/ns/{kind}", f"/proc/self/ns/{kind}") for kind in ("net", "pid", "user"))
        return same_user and all(os.path.samefile(*pair) for pair in spaces)
    except OSError:
        return False
