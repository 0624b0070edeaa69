"""The cache's disk tier. A thread of its own writes and deletes, in order; when that fails, only caching is lost.

The Cache calls it with its lock held, `read` and `close` aside.
"""

import fcntl
import functools
import itertools
import logging
import os
import queue
import threading
import weakref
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


class _Folder:
    """A subfolder that is this worker's until it exits, and again after a restart, as workers may share a root."""

    def __init__(self, root: Path, role: str) -> None:
        for number in itertools.count():
            self.path = root / f"{role}-{number}"
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(self.path / "lock", os.O_CREAT | os.O_RDWR, 0o600)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(self._lock)
            else:
                break

    def is_held(self) -> bool:
        """False once someone has deleted the lock, with or without its folder."""
        try:
            return os.path.samestat(os.fstat(self._lock), (self.path / "lock").stat())
        except FileNotFoundError:
            return False

    def release(self) -> None:
        os.close(self._lock)


class Disk:
    """The cache files of one worker. Anyone may delete them at any time: they are written again when next used."""

    def __init__(self, root: Path, role: str, limit_bytes: int) -> None:
        self._root, self._role = root, role
        self.tree = Tree(limit_bytes, _FILE_OVERHEAD_BYTES)
        # Called from the writing thread, with a section that is not on disk after all.
        self.on_failure: Callable[[Header], None] = lambda _: None
        self._unwritten: dict[SectionId, Section] = {}
        self._chores: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._failing = self._sweeping = False
        try:
            self._folder = _Folder(root, role)
            self._scan()
        except OSError as error:
            raise ModelError(f"cannot use --cache-dir {root}: {error.strerror}") from None
        self._thread = threading.Thread(target=self._work, name="disk cache", daemon=True)
        self._thread.start()

    def _scan(self) -> None:
        """Indexes the files of an earlier run. Those of other models stay.

        Their keys match nothing, so they are the first to be evicted.
        """
        found = []
        for path in self._folder.path.iterdir():
            try:
                if path.suffix == files.UNFINISHED_SUFFIX:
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
        return self._folder.path / files.name_of(header)

    def put(self, section: Section) -> list[Header]:
        """Writes the section soon, unless it is here or has no room. Returns what was evicted for it."""
        header = section.header
        if self.tree.get(*id_of(header)):
            # Weakly, so that a slow disk keeps no section alive that it has no need to write.
            self._chores.put(functools.partial(self._write_if_missing, weakref.ref(section)))
            return []
        backlog = sum(len(other.data) for other in list(self._unwritten.values()))
        fits = self.tree.cost(header) <= self.tree.limit_bytes and backlog < _MAX_UNWRITTEN_BYTES
        if not fits or not self.tree.reaches(header.parent, header.n_tokens):
            return []
        self.tree.add(header)
        self.delete(evicted := self.tree.shrink())
        if self.tree.get(*id_of(header)):
            self._unwritten[id_of(header)] = section
            self._chores.put(lambda: self._write(section))
        return evicted

    def _write(self, section: Section) -> None:
        try:
            self._hold_folder()
            files.write(self._folder.path, section)
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("cannot write to the disk cache in %s: %s", self._folder.path, error.strerror)
            self._failing = True
            self.on_failure(section.header)
        finally:
            if self._unwritten.get(id_of(section.header)) is section:
                self._unwritten.pop(id_of(section.header), None)

    def _hold_folder(self) -> None:
        """Claims a folder again if someone has deleted this one, or its lock."""
        if not self._folder.is_held():
            emptied, self._folder = self._folder, _Folder(self._root, self._role)
            emptied.release()
            self._sweep_soon()

    def _write_if_missing(self, used: "weakref.ref[Section]") -> None:
        if (section := used()) and self._is_missing(section.header):
            self._write(section)
            self._sweep_soon()

    def _is_missing(self, header: Header) -> bool:
        is_listed = self.tree.get(*id_of(header)) is not None and id_of(header) not in self._unwritten
        return is_listed and not self._path(header).exists()

    def _sweep_soon(self) -> None:
        """Queues a sweep behind the writes that are waiting, whose pages it must not take for lost."""
        if not self._sweeping:
            self._sweeping = True
            self._chores.put(self._sweep)

    def _sweep(self) -> None:
        """Forgets the sections whose files are gone."""
        self._sweeping = False
        log.warning("files of the disk cache in %s were deleted: filling it again", self._folder.path)
        for header in filter(self._is_missing, self.tree.headers()):
            self.on_failure(header)

    def touch(self, header: Header) -> None:
        if self.tree.get(*id_of(header)):
            self.tree.touch(header)
            self._chores.put(lambda: os.utime(self._path(header)))  # the order of use has to survive a restart

    def delete(self, headers: Iterable[Header]) -> None:
        for header in headers:
            self._chores.put(self._path(header).unlink)

    def read(self, header: Header) -> Section:
        """Reads a section, which blocks. Raises OSError or ValueError."""
        return self._unwritten.get(id_of(header)) or files.read(self._path(header))
