"""The identity of a model's weights: a hash of content alone, remembered until a file changes."""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3
from tqdm import tqdm

from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import cache
from kvrelay_worker.models.files import ModelFiles, unreadable

_CHUNK_BYTES = 8 << 20
_PROGRESS_FROM_BYTES = 512 << 20
_CLOCK_TICK_S = 0.02


class _Stamp(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int


def weights_digest(files: ModelFiles) -> str:
    """BLAKE3, in hex, of the one file; for a split model, of its parts' digests in order."""
    digests = [file_digest(path) for path in files.paths]
    return digests[0] if len(digests) == 1 else blake3(bytes.fromhex("".join(digests))).hexdigest()


def file_digest(path: Path) -> str:
    """BLAKE3 of a file, in hex. It is read again only if its size, times or inode have changed."""
    record_path = cache.home() / "digests" / f"{blake3(os.fsencode(os.path.realpath(path))).hexdigest(16)}.json"
    with contextlib.ExitStack() as stack:
        # Workers that start together hash once between them; without a writable cache each hashes for itself.
        with contextlib.suppress(OSError):
            stack.enter_context(cache.locked(record_path, f"hash {path.name}"))
        try:
            stamp = _stamp(path)
            record = cache.recall(record_path)
            if record.get("stamp") == list(stamp) and re.fullmatch("[0-9a-f]{64}", str(record.get("digest"))):
                return str(record["digest"])
            digest = _hash(path, stamp)
        except OSError as error:
            raise unreadable(path, error) from error
        cache.remember(record_path, {"stamp": stamp, "digest": digest})
        return digest


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return _Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def _hash(path: Path, stamp: _Stamp) -> str:
    # File times advance in ticks: a second write in the same tick as the first would leave the stamp as it is.
    if abs(time.time() - stamp.ctime_ns / 1e9) < _CLOCK_TICK_S:
        time.sleep(_CLOCK_TICK_S)
    hasher = blake3(max_threads=blake3.AUTO)
    quiet = stamp.size < _PROGRESS_FROM_BYTES
    with (
        path.open("rb") as file,
        tqdm(desc=f"Hashing {path.name}", total=stamp.size, unit="B", unit_scale=True, disable=quiet) as bar,
    ):
        while chunk := file.read(_CHUNK_BYTES):
            hasher.update(chunk)
            bar.update(len(chunk))
    if _stamp(path) != stamp:
        raise ModelError(f"{path} changed while it was being read: start again once it is completely written")
    return hasher.hexdigest()
