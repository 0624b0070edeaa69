"""The cache's disk tier. A thread of its own writes and deletes, in order; when that fails, only caching is lost.

The Cache calls it with its lock held, `read` and `close` aside.
"""

import fcntl
import itertools
import logging
import os
import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from kvrelay_worker.errors import ModelError
from kvrelay_worker.state import files
from kvrelay_worker.state.sections import Header, Section
from kvrelay_worker.state.tree import SectionId, Tree, id_of

log = logging.getLogger(__name__)

# A file's header, and the unused end of its last block.
_FILE_OVERHEAD_BYTES = files.MAX_HEADER_BYTES + 4096
# Sections that come faster than the disk takes them are skipped, and written when they are next used.
_MAX_UNWRITTEN_BYTES = 256 << 20


def _claim_folder(root: Path, role: str) -> Path:
    """Workers may be given one folder. Each takes a part that is its own until it exits, and again after a restart."""
    for number in itertools.count():
        folder = root / f"{role}-{number}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
        else:
            break
    return folder


class Disk:
    def __init__(self, root: Path, role: str, limit_bytes: int) -> None:
        self.tree = Tree(limit_bytes, _FILE_OVERHEAD_BYTES)
        # Called from the writing thread, with a section that is not on disk after all.
        self.on_failure: Callable[[Header], None] = lambda _: None
        self._unwritten: dict[SectionId, Section] = {}
        self._chores: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._failing = False
        try:
            self._folder = _claim_folder(root, role)
            self._scan()
        except OSError as error:
            raise ModelError(f"cannot use --cache-dir {root}: {error.strerror}") from None
        self._thread = threading.Thread(target=self._work, name="disk cache", daemon=True)
        self._thread.start()

    def _scan(self) -> None:
        """Files of other models stay. Their keys match nothing, so they are the first to be evicted."""
        found = []
        for path in self._folder.iterdir():
            try:
                if path.suffix == files.DRAFT_SUFFIX:
                    raise ValueError("it was never finished")
                if path.suffix == files.SUFFIX:
                    found.append((path.stat().st_mtime_ns, files.read_header(path)))
            except (OSError, ValueError) as error:
                log.warning("dropping the cache file %s: %s", path, error)
                with suppress(OSError):
                    path.unlink()
        for _, header in sorted(found, key=lambda entry: entry[1].n_tokens):
            if self.tree.reaches(header.parent, header.n_tokens):
                self.tree.add(header, touch=False)
            else:
                self.delete([header])
        self.tree.order_by({id_of(header): used_ns for used_ns, header in found})
        self.delete(self.tree.shrink())

    def _work(self) -> None:
        while chore := self._chores.get():
            with suppress(OSError):
                chore()

    def close(self, timeout_s: float) -> None:
        self._chores.put(None)
        self._thread.join(timeout_s)

    def _path(self, header: Header) -> Path:
        return self._folder / files.name_of(header)

    def put(self, section: Section) -> list[Header]:
        """Returns what was evicted."""
        header = section.header
        backlog = sum(len(other.data) for other in list(self._unwritten.values()))
        fits = self.tree.cost(header) <= self.tree.limit_bytes and backlog < _MAX_UNWRITTEN_BYTES
        if self.tree.get(*id_of(header)) or not fits or not self.tree.reaches(header.parent, header.n_tokens):
            return []
        self.tree.add(header)
        self.delete(evicted := self.tree.shrink())
        if self.tree.get(*id_of(header)):
            self._unwritten[id_of(header)] = section
            self._chores.put(lambda: self._write(section))
        return evicted

    def _write(self, section: Section) -> None:
        try:
            files.write(self._folder, section)
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("cannot write to the disk cache in %s: %s", self._folder, error.strerror)
            self._failing = True
            self.on_failure(section.header)
        finally:
            if self._unwritten.get(id_of(section.header)) is section:
                self._unwritten.pop(id_of(section.header), None)

    def touch(self, header: Header) -> None:
        if self.tree.get(*id_of(header)):
            self.tree.touch(header)
            self._chores.put(lambda: os.utime(self._path(header)))  # the order of use has to survive a restart

    def delete(self, headers: Iterable[Header]) -> None:
        for header in headers:
            self._chores.put(self._path(header).unlink)

    def read(self, header: Header) -> Section:
        """Blocks. Raises OSError or ValueError."""
        return self._unwritten.get(id_of(header)) or files.read(self._path(header))
