"""Fixtures that every part of the suite shares."""

import functools
import signal
import socket

import pytest

from kvrelay_chaos import tiny_models
from kvrelay_chaos.rig import Rig
from support import Pair

# A shell starts background jobs with SIGINT ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("gemma3") is the path of that family's tiny model; options are those of tiny_models.write."""

    @functools.cache
    def path(family="llama", **options):
        return tiny_models.write(tmp_path_factory.mktemp("model") / f"{family}.gguf", family, **options)

    return path


@pytest.fixture
def closed_address():
    """It refuses connections, and keeps its port from every server."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture
def rig(tmp_path):
    """Starts real processes. The test fails if it leaves anything held, or a server logged a traceback."""
    with Rig(tmp_path) as rig:
        yield rig
        for worker in rig.workers:
            worker.faults.heal()
        for coordinator in rig.coordinators:
            if coordinator.alive:
                coordinator.wait_idle()
        for node in (*rig.workers, *rig.coordinators):
            assert "Traceback" not in node.log(), node.log()


@pytest.fixture(scope="module")
def module_rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig")) as rig:
        yield rig


@pytest.fixture(scope="module")
def module_pair(module_rig, tiny):
    return Pair.start(module_rig, tiny(), ctx=4096, slots=4)


@pytest.fixture
def pair(module_pair):
    """A tiny dense cluster that a module's tests share."""
    yield module_pair
    module_pair.settle()
