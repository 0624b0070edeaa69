"""A lender that is lost is named, no stream suffers, and the worker comes back by itself."""

import subprocess
import sys

import psutil
import pytest

from kvrelay import UnavailableError
from kvrelay_chaos.proxy import Proxy
from kvrelay_chaos.rig import wait_until
from support import TOLERANCE, drift, fresh_prompt, read_tokens, reasons

LONG = {"temperature": 0, "max_tokens": 60, "ignore_eos": True, "logprobs": 8}
PLAIN_SERVER = """
import sys
from kvrelay_worker.engine import remote
remote.serve(sys.argv[1], remote.devices_to_lend(["CPU"]), 1)
"""


def optin(*values):
    return pytest.param(*values, marks=pytest.mark.optin)


def running(coordinator, worker, prompt):
    worker.faults.hold("slow", 0.2)
    stream = coordinator.client.stream(prompt, **LONG)
    read_tokens(stream, 2)
    return stream


def wait_for_states(coordinator, worker_state, *lender_states):
    def has_them(status):
        worker = status.workers[0]
        return (worker.state, *(lender.state for lender in worker.lenders)) == (worker_state, *lender_states)

    return coordinator.wait_for(has_them, f"a worker that is {worker_state}, with {lender_states}", 90).workers[0]


def backend_of(lender):
    (child,) = psutil.Process(lender.child.process.pid).children()
    return child


def test_it_goes_on_without_a_dead_lender_and_takes_it_back_from_its_cache(lend, rig, layered):
    lenders, prompt = [lend(), lend()], fresh_prompt(300)
    worker = rig.worker(layered, "both", rpc=[lender.address for lender in lenders], rpc_wait=2, ctx=1024)
    coordinator = rig.coordinator()
    wait_for_states(coordinator, "ready", "ready", "ready")
    stream = running(coordinator, worker, prompt)
    lenders[1].kill()
    worker.faults.heal()
    answer = stream.result()
    assert reasons(answer) == ["lender_lost"]
    assert lenders[1].address in answer.trace.fallbacks[0].detail
    assert drift(layered, prompt, answer) < TOLERANCE
    assert wait_for_states(coordinator, "ready", "ready", "unreachable").backend == "RPC0"

    lenders[1].start()
    assert wait_for_states(coordinator, "ready", "ready", "ready").backend == "RPC0,RPC1"

    def counted(status):
        return all(lender.cached_weight_bytes for lender in status.workers[0].lenders)

    first, _ = coordinator.wait_for(counted, "the counts of this load").workers[0].lenders
    assert first.sent_weight_bytes < 0.05 * first.cached_weight_bytes
    assert drift(layered, prompt, coordinator.client.generate(prompt, **LONG)) < TOLERANCE


@pytest.mark.parametrize(
    "blow, detail",
    [
        ("frozen", "it was silent for 3 s"),
        optin("cut off", "it was silent for 3 s"),
        optin("llama.cpp frozen", "its llama.cpp process is frozen"),
        optin("llama.cpp killed", "its llama.cpp process has ended (Killed)"),
    ],
)
def test_a_stream_waits_for_a_lender_that_the_model_needs(lend, rig, layered, blow, detail):
    lender, prompt = lend(), fresh_prompt(300)
    with Proxy(lender.address) as link:
        worker = rig.worker(layered, "both", rpc=[link.address], rpc_wait=0, fit="off", ctx=1024)
        coordinator = rig.coordinator()
        coordinator.wait_ready()
        strike, heal = {
            "frozen": (lender.freeze, lender.thaw),
            "cut off": (link.partition, link.heal),
            "llama.cpp frozen": (backend_of(lender).suspend, None),
            "llama.cpp killed": (backend_of(lender).kill, None),
        }[blow]
        stream = running(coordinator, worker, prompt)
        strike()
        worker.faults.heal()
        if heal:
            (named,) = wait_for_states(coordinator, "loading", "unreachable").lenders
            assert (named.address, named.detail) == (link.address, detail)
            heal()
        answer = stream.result()
        assert [(each.reason, each.detail) for each in answer.trace.fallbacks] == [
            ("lender_lost", f"the lender {link.address} is lost: {detail}")
        ]
        assert drift(layered, prompt, answer) < TOLERANCE
        coordinator.wait_idle()


@pytest.mark.optin
def test_streams_move_with_their_state_when_a_lender_is_stopped(lend, rig, layered):
    lender, prompt = lend(), fresh_prompt(300)
    worker = rig.worker(layered, "both", rpc=[lender.address], fit="off", ctx=1024)
    other = rig.worker(layered, "both", ctx=1024)
    coordinator = rig.coordinator(route="local")
    coordinator.wait_ready()
    coordinator.client.drain(other.name)
    stream = running(coordinator, worker, prompt)
    coordinator.client.undrain(other.name)
    coordinator.wait_ready()
    assert lender.drain() == 0
    answer = stream.result()
    assert (answer.trace.moves, answer.trace.replayed, answer.trace.decode_worker) == (1, 0, other.name)
    assert drift(layered, prompt, answer) < TOLERANCE


@pytest.mark.optin
def test_a_plain_server_is_used_with_insecure_and_watched_too(rig, layered):
    with Proxy() as free:
        address = free.address
    with subprocess.Popen([sys.executable, "-c", PLAIN_SERVER, address]) as server:
        try:
            wait_until(psutil.Process(server.pid).net_connections, "its port")
            refusing = rig.worker(layered, "decode", rpc=[address])
            assert refusing.child.process.wait(60) == 1
            assert "it is a plain llama.cpp server, with no protection" in refusing.log()

            worker, prompt = rig.worker(layered, "both", rpc=[address], insecure=True, fit="off"), fresh_prompt(300)
            coordinator = rig.coordinator([worker])
            assert wait_for_states(coordinator, "ready", "ready").lenders[0].plain
            psutil.Process(server.pid).suspend()
            wait_for_states(coordinator, "loading", "unreachable")
            psutil.Process(server.pid).resume()
            assert drift(layered, prompt, coordinator.client.generate(prompt, **LONG)) < TOLERANCE
        finally:
            server.kill()


@pytest.mark.optin
def test_a_request_waits_longer_for_a_worker_that_is_on_its_way_than_for_one_that_is_not(lend, rig, layered):
    lender = lend()
    worker = rig.worker(layered, "both", rpc=[lender.address], rpc_wait=5, fit="off", ctx=1024)
    coordinator = rig.coordinator(worker_wait=1)
    coordinator.wait_ready()
    lender.kill()
    wait_for_states(coordinator, "loading", "unreachable")
    phases = []
    with pytest.raises(UnavailableError):
        coordinator.client.generate(fresh_prompt(5), on_progress=lambda progress: phases.append(progress.phase))
    # A report comes four times a second, so these span more than --worker-wait.
    assert phases.count("loading") > 6
    assert worker.alive
