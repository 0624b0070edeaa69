"""When a call gives up on its coordinators, on a made-up clock."""

from types import SimpleNamespace

import grpc
import pytest

from kvrelay import UnavailableError, _session


def tries_until_it_gives_up(monkeypatch, lengths_s):
    """Each try fails after its length. There are two coordinators, and 15 s of patience."""
    clock = SimpleNamespace(now_s=100.0)
    monkeypatch.setattr(_session, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    coordinators = _session.Coordinators(grpc, "127.0.0.1:1,127.0.0.1:2", 15, 15, {})
    redial = _session.Redial(coordinators, None)
    error = grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, grpc.aio.Metadata(), grpc.aio.Metadata(), "ping timeout")
    for count, length_s in enumerate(lengths_s, 1):
        clock.now_s += length_s
        try:
            redial.failed(error)
        except UnavailableError:
            return count
    return None


@pytest.mark.parametrize(
    ("lengths_s", "tries"),
    [([0.5, 18], None), ([4] * 20, 6), ([18] * 20, 8)],
    ids=["a long wait at the second", "neither connects", "every wait is cut"],
)
def test_the_wait_at_a_coordinator_does_not_count_as_failing(monkeypatch, lengths_s, tries):
    assert tries_until_it_gives_up(monkeypatch, lengths_s) == tries
