"""The cache folder that all workers of a machine share. A file in it is either complete or absent."""

import contextlib
import json
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kvrelay_worker.errors import ModelError


def home() -> Path:
    if override := os.environ.get("KVRELAY_HOME"):
        return Path(os.path.expanduser(override)).absolute()
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")).absolute() / "kvrelay"


@contextlib.contextmanager
def locked(path: Path, waiting_for: str | None = None) -> Iterator[None]:
    """Excludes others who want to make `path`. The system frees the lock if its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{path}.lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        if waiting_for:
            print(f"Waiting for another process to {waiting_for}", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def build_once(path: Path, build: Callable[[Path], None]) -> Path:
    """Returns `path`, which the first caller makes by having `build` write a scratch file."""
    if os.path.isfile(path):
        return path
    # One fixed name, so that the next run overwrites what a killed one left.
    scratch = path.with_suffix(".partial")
    try:
        with locked(path, f"prepare {path.name}"):
            if not path.is_file():
                try:
                    build(scratch)
                    with scratch.open("rb") as file:
                        os.fsync(file.fileno())
                    scratch.replace(path)
                finally:
                    scratch.unlink(missing_ok=True)
    except OSError as error:
        cause = error.strerror or error
        raise ModelError(f"cannot write {path} ({cause}): set KVRELAY_HOME to a writable folder with room") from error
    return path


def recall(path: Path) -> dict[str, Any]:
    """A remembered record; empty if there is none, or it is damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def remember(path: Path, record: dict[str, Any]) -> None:
    """Stores a record for `recall`. It can always be worked out again, so a failure is not an error."""
    scratch = path.with_name(f"{uuid.uuid4().hex}.partial")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            scratch.write_text(json.dumps(record))
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
