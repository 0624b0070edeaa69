"""One secured cluster with everything that can be seen of it, shared by all the tests here."""

import pytest

from coordinator.observe.watched import Watched
from kvrelay_chaos.rig import Rig


@pytest.fixture(scope="package")
def package_watched(tmp_path_factory, tiny):
    with Rig(tmp_path_factory.mktemp("watched")) as rig, Watched.start(rig, tiny()) as watched:
        yield watched


@pytest.fixture
def watched(package_watched):
    yield package_watched
    package_watched.pair.settle()
