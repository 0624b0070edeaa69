"""A coordinator that restarts, is paused, meets a bug of its own, or stops while it is watched."""

import asyncio
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import kvrelay
from kvrelay._credentials import Credentials
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_chaos.rig import Rig, wait_until
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.fleet.fleet import Fleet
from support import fresh_prompt, read_tokens, reasons


@pytest.fixture(scope="module")
def worker(tmp_path_factory, tiny):
    with Rig(tmp_path_factory.mktemp("worker")) as rig:
        node = rig.worker(tiny(), "both", alias="a")
        assert node.address
        yield node


def remembered(worker):
    with grpc.insecure_channel(worker.address) as channel:
        return set(next(WorkerServiceStub(channel).Watch(wpb.WatchRequest())).served_models)


def test_another_models_name_is_refused_after_a_restart(rig, tiny, worker):
    other = rig.worker(tiny("mamba"), "both", alias="b,a")
    coordinator = rig.coordinator([worker.address, other], worker_wait=0.3)
    coordinator.wait_ready()
    assert "the name 'a' stands for different architectures" in coordinator.log()
    wait_until(lambda: remembered(worker) == {"a", "b,a"}, "the worker to be told")
    other.kill()
    coordinator.restart()
    coordinator.wait_for(lambda status: any(w.healthy for w in status.workers), "the worker that is left")
    with pytest.raises(kvrelay.UnavailableError, match="is unreachable"):
        coordinator.client.generate("hello", model="b", max_tokens=1)
    assert coordinator.client.generate("hello", model="gpt-4o", max_tokens=1).started.model == "a"


@pytest.mark.parametrize("pause_s", [2.5, pytest.param(14, marks=pytest.mark.optin)])
def test_a_paused_coordinator_blames_no_worker(rig, worker, pause_s):
    coordinator = rig.coordinator([worker.address], worker_timeout=1.5)
    coordinator.wait_ready()
    worker.faults.hold("slow", 0.05)
    with coordinator.client.stream(fresh_prompt(10), max_tokens=80, ignore_eos=True) as stream:
        read_tokens(stream, 1)
        coordinator.freeze()
        time.sleep(pause_s)
        coordinator.thaw()
        worker.faults.heal()
        if pause_s < 8:  # after that, both of its peers hang up on it
            assert reasons(stream.result()) == []
    wait_until(lambda: "did not run for" in coordinator.log(), "the pause to be noticed")
    assert reasons(coordinator.client.generate(fresh_prompt(10), max_tokens=2)) == []
    assert "unreachable" not in coordinator.log()


def test_a_bug_in_following_a_worker_leaves_it_unreachable_and_is_retried(worker, monkeypatch, caplog):
    monkeypatch.setattr("kvrelay_common.process._RESTART_S", 0.01)

    async def follow():
        fleet = Fleet(30, Credentials())
        fleet.on_change.append(lambda: {}["a listener's bug"])
        fleet.set_members("fixed", [worker.address])

        async def until(state):
            while fleet.views[0].state != state:
                await fleet.changed()

        async with asyncio.timeout(30):
            await until("ready")
            with monkeypatch.context() as patch:
                patch.setattr(WorkerView, "update", lambda *_: 1 / 0)
                await until("unreachable")
            await until("ready")
        await fleet.close()

    asyncio.run(follow())
    assert "ZeroDivisionError" in caplog.text
    assert "a listener's bug" in caplog.text


def test_a_health_watch_is_told_of_a_shutdown_and_does_not_hold_it_up(rig, tiny):
    own = rig.worker(tiny(), "both")
    coordinator = rig.coordinator([own], shutdown_grace=3600)
    coordinator.wait_ready()
    answers = health_pb2.HealthCheckResponse
    for node in (coordinator, own):
        with grpc.insecure_channel(node.address) as channel:
            stub = health_pb2_grpc.HealthStub(channel)
            leaving, staying = (stub.Watch(health_pb2.HealthCheckRequest(), timeout=60) for _ in range(2))
            assert next(leaving).status == next(staying).status == answers.SERVING
            leaving.cancel()
            assert node.drain() == 0
            assert next(staying).status == answers.NOT_SERVING
        assert "Traceback" not in node.log()
