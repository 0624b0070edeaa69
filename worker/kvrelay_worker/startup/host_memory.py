"""How much more RAM this process can take: what the machine has available, within every cgroup that it is in."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

# By version: the folder under /sys/fs/cgroup, the limit, the use, and the prefix of the counts that include children.
_V2 = ("", "memory.max", "memory.current", "")
_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def _cgroup_room(root: Path) -> Iterator[int]:
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, use_file, prefix = _V1 if controllers else _V2
        # A parent's limit binds too. In a container, only the top folder may exist.
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / level for level in (group, *group.parents)):
            try:
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such group here, or a limit of "max"
                continue
            # The kernel gives cached files up on demand.
            yield limit - used + sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def free_bytes(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().available, *_cgroup_room(root)])


def allocatable_bytes(pid: int | None = None) -> int:
    """As `free_bytes`, and within a process's `ulimit -d`. That limit counts what is allocated, but no mapped file."""
    if sys.platform != "linux":
        return free_bytes()
    process = psutil.Process(pid)
    limit_bytes, _ = process.rlimit(psutil.RLIMIT_DATA)
    if limit_bytes == psutil.RLIM_INFINITY:
        return free_bytes()
    return min(free_bytes(), limit_bytes - process.memory_info().data)
