"""How many cores this process may keep busy. llama.cpp's threads spin, so one too many is very slow."""

import os
from pathlib import Path

import psutil


def _quota() -> int | None:
    """A container's CPU limit."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(int(quota) // int(period), 1)
    except (OSError, ValueError):
        return None


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return min(filter(None, [psutil.cpu_count(logical=False), allowed, _quota()]), default=1)


def share_cores(cores: int, workers: int) -> list[int]:
    """The first workers get what is left over. Each needs one, even where that is too many."""
    share, extra = divmod(cores, workers)
    return [max(share + (index < extra), 1) for index in range(workers)]
