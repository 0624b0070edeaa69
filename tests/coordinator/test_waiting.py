"""A request's wait for its model: when it ends, what it costs, and what its error tells a key."""

import asyncio
from types import SimpleNamespace

import pytest

from kvrelay.errors import UnavailableError
from kvrelay.v1 import host_pb2 as hpb
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.keys import Key
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.cluster import listing
from kvrelay_coordinator.core.cluster.catalog import Catalog
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.hosts import HostView
from kvrelay_coordinator.fleet.supply import Supply
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests import waiting
from kvrelay_coordinator.requests.job import Services
from kvrelay_coordinator.requests.kinds.generate import Generate
from kvrelay_coordinator.requests.preparer import Preparer
from kvrelay_coordinator.requests.teams import sight

KEY = Key("team", models=frozenset(["ours"]))


def fleet_of(*statuses):
    directory = Directory([])
    for number, status in enumerate(statuses):
        directory.add(f"10.0.0.{number}:1").update(wpb.WatchResponse(status=pb.WorkerStatus(**status)))
    catalog = Catalog(directory.views)
    return SimpleNamespace(views=directory.views, hosts=[], catalog=catalog, supply=Supply({}, [], directory, catalog))


def test_loads_that_keep_failing_add_up_to_the_load_wait(monkeypatch):
    clock, fleet = SimpleNamespace(now_s=0), fleet_of()
    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    wait = waiting.LoadWait(CoordinatorConfig(load_wait=100), fleet)

    def after(seconds, **loading):
        clock.now_s, fleet.supply.loader.loading = clock.now_s + seconds, loading
        return wait.progress("ours")

    assert [after(40, ours=0.5), after(1000), after(40, ours=0.25), after(1000)] == [0.5, None, 0.25, None]
    with pytest.raises(UnavailableError, match="--load-wait"):
        after(40, ours=0.5)


@pytest.mark.parametrize("asked", [{"model": "new"}, {"decode_worker": "gpu/ours"}], ids=["model", "worker"])
def test_a_wait_in_vain_names_no_worker_of_another_team(asked):
    fleet = fleet_of(
        {"id": "gpu/ours", "model": "ours", "state": "draining"},
        {"id": "gpu/theirs", "model": "theirs", "state": "ready"},
        {"id": "starting", "source": "new.gguf", "state": "loading"},
    )
    config = CoordinatorConfig(worker_wait=0)
    services = Services(config, fleet, None, Preparer(config, fleet), None, None)

    async def prepare():
        request = pb.GenerateRequest(prompts=[{"text": "Hello"}], **asked)
        await Generate(services, Record("grpc", {}, key=KEY), request).make_jobs()

    with pytest.raises(UnavailableError, match="gpu/ours is draining") as caught:
        asyncio.run(prepare())
    assert "theirs" not in caught.value.message


def test_finding_a_keys_model_describes_no_other(monkeypatch):
    host, described, describe = HostView("10.0.0.1:1"), [], listing.describe
    host.update(hpb.AttendResponse(models=[{"name": name} for name in ("first", "ours", "theirs")]))
    monkeypatch.setattr(listing, "describe", lambda name, *rest: described.append(name) or describe(name, *rest))
    assert sight.own_name(KEY, "ours", Catalog([], [host])) == "ours"
    assert described == ["ours"]
