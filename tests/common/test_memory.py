"""A server returns the memory that it no longer needs."""

import platform
import subprocess
import sys

import pytest

# It runs apart, as the settings are a whole process's, and prints its growth in MiB before and after tidying.
SERVER = """
import asyncio, psutil
from kvrelay_common import memory

async def main():
    memory.collect_rarely()
    memory.keep_freed_memory(8 << 20)
    rss = lambda: psutil.Process().memory_info().rss >> 20
    start, kept = rss(), []
    for _ in range(200):
        call = [b"x" * (512 << 10)]
        call.append(call)
        kept.append(b"x" * 4096)  # it lies between the others, so that freeing them leaves holes
    grown = rss() - start
    tidying = asyncio.create_task(memory.keep_tidy(every_s=0.01))
    for _ in range(1000):
        await asyncio.sleep(0.01)
        if rss() - start < 20:
            break
    print(grown, rss() - start)

asyncio.run(main())
"""


# Twelve threads use 6 MiB each, in turns, and stay.
THREADS = """
import threading, psutil
from kvrelay_common import memory

def work():
    with turn:
        blocks = [b"x" * (1 << 20) for _ in range(6)]
        del blocks
    everyone.wait()

memory.keep_freed_memory(8 << 20)
turn, everyone, start = threading.Lock(), threading.Barrier(13), psutil.Process().memory_info().rss
for _ in range(12):
    threading.Thread(target=work).start()
everyone.wait()
print(psutil.Process().memory_info().rss - start >> 20)
"""

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")


def printed_by(script):
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    return map(int, output.split())


def test_cycles_and_the_holes_that_they_leave_go_back_to_the_system():
    grown, left = printed_by(SERVER)
    assert grown >= 95
    assert left < 20


def test_the_memory_that_is_kept_does_not_grow_with_the_threads():
    (kept,) = printed_by(THREADS)
    assert kept < 20
