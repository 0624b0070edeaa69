"""Reads a server's files again, at SIGHUP or when one has changed. A reload applies whole, or not at all."""

import asyncio
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from prometheus_client.core import Metric

from kvrelay._credentials import File
from kvrelay.errors import ConfigurationError
from kvrelay_common import hangups
from kvrelay_common.metrics import PROCESS_READERS, counter, gauge
from kvrelay_common.process import Announce, Serve, cancel, keep_running

log = logging.getLogger(__name__)

# Files are looked at this often, and read once two looks agree, so that a writer has time to finish.
_LOOK_S = 0.5
# What was refused may come right with no change to a known file, as when the clock reaches a certificate's start.
_RETRY_S = 5.0
# A file that is newer than this may have changed after the server first read it.
_IMPORTED_NS = time.time_ns()

Files = Callable[[], Iterable[File]]
Apply = Callable[[], object]


class _Stamp(NamedTuple):
    """How a file stands, behind any links. Renaming it or swapping a link changes the inode."""

    inode: int
    size: int
    changed_ns: int


_Stamps = dict[str, _Stamp | None]


@dataclass
class Outcomes:
    """What this process's reloads have come to."""

    counts: Counter[str] = field(default_factory=lambda: Counter(applied=0, refused=0))
    # Why the files as they now stand are refused, if they are.
    refusal: str = ""
    # Settings whose value in the file is not the one in use.
    need_restart: tuple[str, ...] = ()

    def metrics(self) -> Iterator[Metric]:
        yield counter("kvrelay_reloads", "Reloads of settings, applied or refused.", self.counts, "result")
        yield gauge("kvrelay_reload_refused", "1 while a file is refused, and old settings stay.", bool(self.refusal))
        yield gauge("kvrelay_reload_needs_restart", "Changed settings that need a restart.", len(self.need_restart))


outcomes = Outcomes()
PROCESS_READERS.append(outcomes.metrics)


def _stamp(file: str) -> _Stamp | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return _Stamp(0, 0, 0) if is_pipe(file) else _Stamp(status.st_ino, status.st_size, status.st_ctime_ns)


def is_pipe(file: File) -> bool:
    """Whether a file can be read only once, as with the shell's `<(command)`."""
    if file is None:
        return False
    return os.fspath(file).startswith(("/dev/fd/", "/dev/stdin")) or (os.path.exists(file) and not os.path.isfile(file))


class Reloader:
    """Watches the files of a server's parts, and reloads all the parts together."""

    def __init__(self) -> None:
        self._parts: list[tuple[Files, Callable[[], Apply]]] = []

    def add(self, files: Files, read: Callable[[], Apply]) -> None:
        """Adds a part. `read` runs in a thread and changes nothing: it raises ConfigurationError, or returns what
        applies the new values. That runs on the event loop, once every part has been read, and must not fail.
        """
        self._parts.append((files, read))

    def around(self, serve: Serve) -> Serve:
        """For `run_server`: `serve`, with reloads for as long as it runs."""

        async def reloading(stop: asyncio.Event, announce: Announce) -> None:
            task = asyncio.create_task(keep_running("reloading", self.run))
            try:
                await serve(stop, announce)
            finally:
                await cancel(task)

        return reloading

    def start_thread(self) -> None:
        """Reloads from now on, in a process that has no event loop."""
        threading.Thread(target=lambda: asyncio.run(keep_running("reloading", self.run)), daemon=True).start()

    def _files(self) -> list[str]:
        return sorted({os.fspath(file) for files, _ in self._parts for file in files() if file})

    async def _look(self) -> _Stamps:
        files = self._files()
        return await asyncio.to_thread(lambda: {file: _stamp(file) for file in files}) if files else {}

    async def run(self) -> NoReturn:
        """Reloads whenever there is cause."""
        loop, asked = asyncio.get_running_loop(), asyncio.Event()
        with hangups.listening(lambda: loop.call_soon_threadsafe(asked.set)):
            seen = await self._look()
            tried: _Stamps = {file: stamp for file, stamp in seen.items() if stamp and stamp.changed_ns < _IMPORTED_NS}
            tried_s = time.monotonic()
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(asked.wait(), _LOOK_S)
                before, seen = seen, await self._look()
                changed = [file for file, stamp in seen.items() if file not in tried or tried[file] != stamp]
                if asked.is_set():
                    asked.clear()
                    await self.reload("SIGHUP")
                elif seen != before:
                    continue
                elif changed:
                    await self.reload(f"a change to {', '.join(changed)}")
                elif outcomes.refusal and time.monotonic() - tried_s > _RETRY_S:
                    await self.reload("another try", repeat_refusal=False)
                else:
                    continue
                tried, tried_s = await self._look() | seen, time.monotonic()

    async def reload(self, cause: str, *, repeat_refusal: bool = True) -> None:
        """Reads every part, and applies them all unless one is refused."""
        try:
            changes = await asyncio.to_thread(self._read)
        except ConfigurationError as error:
            if repeat_refusal or error.message != outcomes.refusal:
                log.error("refused to reload after %s, and the old settings stay: %s", cause, error.message)
                outcomes.counts["refused"] += 1
            outcomes.refusal = error.message
            return
        for apply in changes:
            apply()
        outcomes.refusal = ""
        outcomes.counts["applied"] += 1
        log.info("reloaded after %s", cause)

    def _read(self) -> list[Apply]:
        for file in filter(is_pipe, self._files()):
            raise ConfigurationError(f"{file} is not an ordinary file, so it cannot be read again")
        return [read() for _, read in self._parts]
