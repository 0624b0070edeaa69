"""A lender's cache of weights on disk: pieces of tensors, each in a file named by its digest.

llama.cpp's own cache skips tensors under 10 MiB, never shrinks, and loads a damaged file without noticing.
"""

import logging
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

log = logging.getLogger(__name__)

_SUFFIX = ".weights"
_FREE_DISK_BYTES = 1 << 30


class WeightStore:
    """The cache during one loan. It makes room by dropping the oldest pieces, but none that this loan has used.

    A model larger than the cache would otherwise drop each piece just before the next start needs it.
    """

    def __init__(self, folder: Path, capacity_bytes: int) -> None:
        self._folder, self._capacity_bytes = folder, capacity_bytes
        found = []
        for path in folder.glob(f"*{_SUFFIX}") if capacity_bytes else ():
            with suppress(OSError):
                found.append((path.stat(), path))
        # The sizes of the pieces that may be dropped, the oldest first.
        self._unused = {path: status.st_size for status, path in sorted(found, key=lambda each: each[0].st_mtime_ns)}
        self._n_bytes, self._has_warned = sum(self._unused.values()), False

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}{_SUFFIX}"

    def get(self, digest: bytes) -> bytes | None:
        """The piece, if it is here and whole."""
        if not self._capacity_bytes:
            return None
        path = self._path(digest.hex())
        try:
            piece = path.read_bytes()
        except OSError:
            return None
        if blake3(piece).digest() != digest:
            log.warning("%s is damaged, so the worker sends those weights again", path)
            self._drop(path)
            return None
        self._unused.pop(path, None)
        with suppress(OSError):
            os.utime(path)
        return piece

    def put(self, digest: bytes, piece: bytes) -> None:
        """A failure costs only the next start's time, so it is a warning."""
        if not self._capacity_bytes:
            return
        # What a killed lender leaves under such a name is dropped in its turn.
        scratch = self._path(uuid.uuid4().hex)
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            while not self._has_room(len(piece)):
                if not self._unused:
                    raise OSError("no room is left within --cache-disk, or on the disk")
                self._drop(next(iter(self._unused)))
            scratch.write_bytes(piece)
            scratch.replace(self._path(digest.hex()))
            self._n_bytes += len(piece)
        except OSError as error:
            self._drop(scratch)
            if not self._has_warned:
                log.warning("some weights are not cached in %s: %s", self._folder, error.strerror or error)
            self._has_warned = True

    def _has_room(self, n_bytes: int) -> bool:
        free_bytes = shutil.disk_usage(self._folder).free - _FREE_DISK_BYTES
        return n_bytes <= min(self._capacity_bytes - self._n_bytes, free_bytes)

    def _drop(self, path: Path) -> None:
        self._n_bytes -= self._unused.pop(path, 0)
        with suppress(OSError):
            path.unlink()
