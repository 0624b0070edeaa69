"""A worker whose files or lenders have changed executes its own command again, to load in a fresh process image."""

import asyncio
import json
import logging
import os
import sys
from dataclasses import asdict, dataclass, field
from typing import NoReturn

from kvrelay_common import hangups

_VARIABLE = "_KVRELAY_LEGACY"
# A file that has not changed for this long is taken to be completely written.
_QUIET_S = 1.0
_POLL_S = 0.2
# The kernel limits one variable to 128 KiB.
_MAX_NAMES_CHARS = 100_000

Stamps = list[tuple[int, int, int] | None]


@dataclass(frozen=True)
class Legacy:
    """What a worker leaves to its successor."""

    # By the setting's name. Ports that the system chose are kept, so that everyone finds the worker again.
    addresses: dict[str, str]
    files: list[str]
    draining: bool
    served_models: list[str]
    # False if it left because of its lenders.
    files_changed: bool = True
    # By their addresses: why they were lost.
    lost_lenders: dict[str, str] = field(default_factory=dict)


def inherited() -> Legacy | None:
    """None in a worker that was started in the ordinary way."""
    text = os.environ.pop(_VARIABLE, None)
    return Legacy(**json.loads(text)) if text else None


def start_successor(legacy: Legacy) -> NoReturn:
    """The process keeps its id and its standard streams, so a supervisor notices nothing."""
    values = asdict(legacy)
    if len(json.dumps(legacy.served_models)) > _MAX_NAMES_CHARS:
        values["served_models"] = []
    logging.shutdown()
    with hangups.held():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, _VARIABLE: json.dumps(values)})


def _stamps(files: list[str]) -> Stamps:
    def stamp(file: str) -> tuple[int, int, int] | None:
        try:
            status = os.stat(file)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns

    return [stamp(file) for file in files]


async def until_quiet(legacy: Legacy) -> Stamps:
    """Waits until nobody seems to be writing the files, if they have changed. Returns how they then stand."""
    before = None
    while (now := _stamps(legacy.files)) != before and legacy.files_changed:
        before = now
        await asyncio.sleep(_QUIET_S)
    return now


async def until_changed(files: list[str], stamps: Stamps) -> None:
    while _stamps(files) == stamps:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
