"""A worker whose files change, or whose engine breaks, gives no wrong token and does not stay in service."""

import os
import shutil

import grpc
import pytest

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_chaos import tiny_models
from kvrelay_chaos.rig import wait_until
from leases import Worker
from support import CHECKED, TOLERANCE, drift, fresh_prompt, read_tokens, reasons, worker_status

LONG = {**CHECKED, "max_tokens": 60}


def wait_for_load(worker, count):
    wait_until(lambda: worker.log().count(" as both: ") == count, f"load {count}")


def test_changed_weights_release_no_token_and_are_loaded_afresh(rig, tiny, tmp_path):
    original, other = tiny(), tiny(seed=1)
    path = shutil.copy(original, tmp_path / "model.gguf")
    worker = rig.worker(path, "both", ctx=1024, cache_dir=str(tmp_path / "cache"))
    coordinator = rig.coordinator()
    first_weights = coordinator.wait_ready().workers[0].fingerprint["weights"]
    client, prompt = coordinator.client, fresh_prompt(300)

    def interrupted(blow):
        worker.faults.hold("slow", 0.03)
        stream = client.stream(prompt, **LONG)
        read_tokens(stream, 5)
        blow()
        worker.faults.heal()
        return stream

    # The next step reads past the end of the mapped file. The empty file cannot be loaded, so the worker waits.
    stream = interrupted(lambda: os.truncate(path, 0))
    wait_until(lambda: "waiting for the model's files" in worker.log(), "a failed load")
    coordinator.wait_for(lambda status: status.workers[0].state == "loading", "a loading worker")
    shutil.copy(original, path)
    answer = stream.result()
    assert reasons(answer) == ["model_changed"]
    assert f"{path} was changed" in answer.trace.fallbacks[0].detail
    assert drift(original, prompt, answer) < TOLERANCE

    def overwrite():
        with path.open("r+b") as file:
            file.write(other.read_bytes())

    # The stream waits for its own weights, while others are served under their own fingerprint.
    prompt = fresh_prompt(300)
    stream = interrupted(overwrite)
    wait_for_load(worker, 3)
    coordinator.wait_for(lambda s: s.workers[0].fingerprint.get("weights", first_weights) != first_weights, "weights")
    assert drift(other, prompt, client.generate(prompt, **CHECKED)) < TOLERANCE
    shutil.copy(original, path)
    assert drift(original, prompt, stream.result()) < TOLERANCE
    answer = client.generate(prompt, **CHECKED)
    assert (answer.trace.cached_tokens, drift(original, prompt, answer) < TOLERANCE) == (len(prompt), True)

    answer = interrupted(lambda: os.replace(shutil.copy(other, tmp_path / "new"), path)).result()
    assert (reasons(answer), drift(original, prompt, answer) < TOLERANCE) == ([], True)
    assert (worker.alive, worker.log().count(" as both: ")) == (True, 4)


@pytest.mark.optin
@pytest.mark.parametrize("changed", ["adapter", "projector", "draft"])
def test_the_other_files_are_watched_too(rig, tiny, tmp_path, changed):
    writers = {
        "adapter": tiny_models.write_adapter,
        "projector": tiny_models.write_projector,
        "draft": tiny_models.write,
    }
    paths = {name: write(tmp_path / f"{name}.gguf", "gemma3") for name, write in writers.items()}
    files = {"lora": [paths["adapter"]], "mmproj": paths["projector"], "speculate": f"draft:{paths['draft']}"}
    worker = rig.worker(tiny("gemma3"), "both", ctx=1024, **files)
    wait_for_load(worker, 1)
    shutil.copy(writers[changed](tmp_path / "new.gguf", "gemma3", seed=1), paths[changed])
    wait_for_load(worker, 2)
    assert f"{paths[changed]} was changed" in worker.log()


def test_an_engine_that_fails_proves_itself_or_is_rebuilt_or_exits(rig, tiny):
    worker = rig.worker(tiny(), "both", ctx=1024)
    coordinator = rig.coordinator()
    coordinator.wait_ready()

    def interrupted(blow):
        worker.faults.hold("slow", 0.03)
        stream = coordinator.client.stream(prompt := fresh_prompt(20), **LONG)
        read_tokens(stream, 5)
        blow()
        worker.faults.release("slow")
        answer = stream.result()
        assert drift(tiny(), prompt, answer) < TOLERANCE
        return reasons(answer), worker.log().count("rebuilding its context")

    def break_for_good():
        worker.faults.hold("broken", True)
        assert worker.child.process.wait(30) == 1
        worker.faults.heal()
        worker.restart()

    assert interrupted(lambda: worker.faults.arm("step_fails")) == (["engine_failed"], 0)
    assert interrupted(lambda: worker.faults.hold("broken", "until_rebuilt")) == (["engine_failed"], 1)
    assert worker_status(coordinator, worker).state == "ready"
    assert interrupted(break_for_good)[1] == 2
    assert "the engine fails even with a new context" in worker.log()


def test_no_neighbour_goes_on_when_the_test_prompt_fails_after_a_rebuild(rig, tiny):
    worker = rig.worker(tiny(), "both", ctx=1024)
    coordinator = rig.coordinator()
    coordinator.wait_ready()
    client, cached, prompt = coordinator.client, fresh_prompt(300), fresh_prompt(20)
    client.generate(cached, max_tokens=1)
    worker.faults.hold("slow", 0.02)
    neighbour = client.stream(prompt, **{**LONG, "max_tokens": 200})
    read_tokens(neighbour, 2)
    worker.faults.hold("canary_fails", True)
    worker.faults.arm("nan_restore")
    spoiler = client.stream(cached, max_tokens=3, ignore_eos=True)
    read_tokens(spoiler, 1)  # from the cached logits
    assert worker.child.process.wait(30) == 1
    worker.faults.heal()
    worker.restart()
    assert drift(tiny(), prompt, neighbour.result()) < TOLERANCE
    assert len(spoiler.result().tokens) == 3


def test_a_reset_that_waits_for_an_engine_which_is_given_up_is_refused(rig, tiny, tmp_path):
    path = shutil.copy(tiny(), tmp_path / "model.gguf")
    worker = Worker(rig.worker(path, "both", ctx=1024, hang_timeout=0.4))
    worker.node.faults.hold("hang", True)
    call = worker.decode(fresh_prompt(20))
    lease = call.until("grant").lease
    # A slot is busy before its first step begins, and until then the engine would still carry out a reset.
    wait_until(lambda: worker.status().state == "stuck", "the step to hang")
    reset = worker.stub.ResetSlot.future(wpb.ResetSlotRequest(lease=lease))
    worker.status()  # on the same connection, so the reset has arrived
    os.truncate(path, 0)
    assert (reset.code(), "model_changed" in reset.details()) == (grpc.StatusCode.UNAVAILABLE, True)
    assert "Traceback" not in worker.node.log()
