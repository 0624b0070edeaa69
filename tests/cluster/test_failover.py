"""Losing a worker or a coordinator costs a pause and nothing else. Workers are exact, so answers must be equal."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import kvrelay
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from kvrelay_chaos.rig import wait_until
from support import Pair, fresh_prompt, read_tokens, reasons

EXACT = {"exact": True, "slots": 3, "hang_timeout": 1.0}
SAMPLED = {"seed": 7, "max_tokens": 60, "ignore_eos": True, "logprobs": 2}
TOOL = {
    "name": "note",
    "parameters": {
        "type": "object",
        "properties": {"text": {"type": "string", "pattern": "^[a-zé]{30}$"}},
        "required": ["text"],
        "additionalProperties": False,
    },
}


class Cluster:
    def __init__(self, rig, model):
        self.prefill = rig.worker(model, "prefill", **EXACT)
        self.decoders = [rig.worker(model, "decode", **EXACT) for _ in range(2)]
        self.workers = [self.prefill, *self.decoders]
        self.coordinator = rig.coordinator(self.workers, route="remote", worker_timeout=2)
        self.client = self.coordinator.client

    def slow_down(self):
        for worker in self.workers:
            worker.faults.hold("slow", 0.04)

    def speed_up(self):
        for worker in self.workers:
            worker.faults.release("slow")

    def busy_decoder(self):
        status = self.coordinator.wait_for(lambda status: any(w.slots_busy for w in status.workers[1:]), "a stream")
        return self.decoders[0 if status.workers[1].slots_busy else 1]

    def restore(self):
        for worker in self.workers:
            worker.faults.heal()
            worker.thaw() if worker.alive else worker.restart()
        self.coordinator.wait_ready()
        self.coordinator.wait_idle()


@pytest.fixture(scope="module")
def module_cluster(module_rig, tiny):
    cluster = Cluster(module_rig, tiny())
    cluster.restore()
    return cluster


@pytest.fixture
def cluster(module_cluster):
    yield module_cluster
    module_cluster.restore()
    for node in (*module_cluster.workers, module_cluster.coordinator):
        assert "Traceback" not in node.log(), node.log()


def content(answer):
    return [
        (c.tokens, c.text, [(call.name, call.arguments) for call in c.tool_calls], c.logprobs, c.finish_reason)
        for c in answer.choices
    ]


def interrupted(cluster, request, blow, after_tokens=10):
    """The answer to a request whose decode worker gets the blow, found equal to an undisturbed one."""
    calm = cluster.client.generate(**request)
    cluster.coordinator.wait_idle()
    cluster.slow_down()
    stream = cluster.client.stream(**request)
    read_tokens(stream, after_tokens)
    blow(cluster.busy_decoder())
    cluster.speed_up()
    answer = stream.result()
    assert content(answer) == content(calm)
    return answer


@pytest.mark.parametrize(
    ("options", "after_tokens"),
    [
        ({**SAMPLED, "presence_penalty": 1.5, "frequency_penalty": 0.5, "repeat_penalty": 1.3}, 10),
        ({**SAMPLED, "n": 5}, 10),
        ({"seed": 1, "regex": "abc" + "0123456789" * 5 + "tail", "stop": "0123456789" * 5}, 10),
        ({"seed": 1, "regex": "[😀-😏]{20}"}, 10),
        ({"seed": 1, "json_schema": TOOL["parameters"]}, 15),
        ({"seed": 1, "tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}, 40),
    ],
    ids=["penalties", "n", "stop_string", "split_character", "json_schema", "tool_call"],
)
def test_a_decode_worker_is_killed(cluster, options, after_tokens):
    request = {"messages": [{"role": "user", "content": "Say something. " * 30}], **options}
    answer = interrupted(cluster, request, lambda node: node.kill(), after_tokens)
    assert "decode_lost" in [reason for choice in answer.choices for reason in reasons(choice)]
    assert sum(choice.trace.decode_evaluated for choice in answer.choices) == 0
    if "stop" in options:
        assert answer.text == "abc"
    if "tools" in options:
        assert len(json.loads(answer.choices[0].tool_calls[0].arguments)["text"]) == 30


@pytest.mark.parametrize(
    ("blow", "detail"),
    [(lambda node: node.freeze(), "silent"), (lambda node: node.faults.hold("hang", True), "engine hangs")],
    ids=["frozen", "hung_engine"],
)
def test_a_decode_worker_stops_answering(cluster, blow, detail):
    answer = interrupted(cluster, {"prompt": fresh_prompt(300), **SAMPLED}, blow)
    (fallback,) = answer.trace.fallbacks
    assert (fallback.reason, detail in fallback.detail, answer.trace.replayed >= 10) == ("decode_lost", True, True)


def test_sigterm_moves_the_streams_and_exits_0(cluster):
    statuses = []
    answer = interrupted(cluster, {"prompt": fresh_prompt(300), **SAMPLED}, lambda node: statuses.append(node.drain()))
    assert (statuses, reasons(answer), answer.trace.moves, answer.trace.replayed) == ([0], [], 1, 0)


def test_a_prefill_worker_answers_when_no_decode_worker_is_left(cluster):
    def kill_both(_):
        for node in cluster.decoders:
            node.kill()

    answer = interrupted(cluster, {"prompt": fresh_prompt(300), **SAMPLED, "max_tokens": 120}, kill_both)
    assert (answer.trace.decode_worker, reasons(answer)[-1]) == ("prefill-0", "decode_unavailable")


@pytest.mark.parametrize("blow", ["kill", "freeze", "drain"])
def test_the_prefill_worker_is_lost_in_mid_prompt(cluster, blow):
    request, struck = {"prompt": fresh_prompt(1500), **SAMPLED}, []
    cluster.prefill.faults.hold("slow", 0.2)

    def strike(progress):
        if progress.done_tokens >= 512 and not struck:
            struck.append(getattr(cluster.prefill, blow)())

    answer = cluster.client.generate(**request, on_progress=strike)
    assert answer.trace.fallback_reason == ("draining" if blow == "drain" else "prefill_lost")
    assert content(answer) == content(cluster.client.generate(**request, cache_salt="cold"))


def test_a_slow_live_prefill_is_not_cut_short(cluster):
    cluster.prefill.faults.hold("slow", 0.35)  # in all, twice as long as a worker may be silent
    trace = cluster.client.generate(fresh_prompt(3000), **SAMPLED).trace
    assert (trace.route, trace.attempts) == ("remote", 1)


@pytest.mark.parametrize("style", ["sync", "async"])
def test_the_sdk_resumes_through_another_coordinator(cluster, module_rig, style):
    doomed = module_rig.coordinator(cluster.workers, route="remote")
    doomed.wait_ready()
    request = {"prompt": ["first " * 60, "second"], "n": 2, "regex": "[😀-😏]{8,30}", "logprobs": 1}
    addresses = [doomed.address, cluster.coordinator.address]
    cluster.slow_down()

    async def use_async():
        async with kvrelay.AsyncClient(addresses) as client:
            stream = client.stream(**request)
            for _ in range(22):
                await anext(stream)
            doomed.kill()
            cluster.speed_up()
            return await stream.result()

    if style == "async":
        answer = asyncio.run(use_async())
    else:
        with kvrelay.Client(addresses) as client:
            stream = client.stream(**request)
            read_tokens(stream, 22)
            doomed.kill()
            cluster.speed_up()
            answer = stream.result()
    assert sum(choice.trace.replayed for choice in answer.choices) > 0
    assert content(answer) == content(cluster.client.generate(**request, seed=answer.started.seed))


def test_workers_free_the_slots_of_a_frozen_coordinator(cluster, module_rig):
    frozen = module_rig.coordinator(cluster.workers)
    frozen.wait_ready()
    cluster.slow_down()
    with frozen.client.stream(fresh_prompt(10), ignore_eos=True) as stream:
        read_tokens(stream, 1)
        frozen.freeze()
        cluster.coordinator.wait_idle(20)  # the answer alone would take minutes
    frozen.kill()


def test_with_no_worker_a_request_waits_and_then_fails(rig, tiny):
    pair = Pair.start(rig, tiny(), coordinator={"worker_wait": 1})
    pair.decode.faults.hold("slow", 0.02)
    stream = pair.client.stream(fresh_prompt(10), ignore_eos=True)
    read_tokens(stream, 1)
    pair.prefill.kill()
    pair.decode.kill()
    with pytest.raises(kvrelay.UnavailableError, match="no worker could serve llama for 1 s"):
        stream.result()
    with pytest.raises(kvrelay.UnavailableError, match="decode-0 is unreachable"):
        pair.client.generate("a")


def test_a_request_that_kills_workers_is_stopped(rig, tiny):
    workers = [rig.worker(tiny(), "decode") for _ in range(3)]
    coordinator = rig.coordinator(max_failures=2)
    coordinator.wait_ready()
    for worker in workers:
        worker.faults.hold("fatal_token", 0)
    with pytest.raises(kvrelay.AttemptsExhaustedError, match="2 failed attempts"):
        coordinator.client.generate([5, 0, 5])
    wait_until(lambda: sum(worker.alive for worker in workers) == 1, "two deaths")
    assert coordinator.client.generate([5, 6], max_tokens=1).trace.attempts == 1


def test_a_worker_that_loads_its_model_shows_as_loading(rig, tiny):
    template = rig.folder / "template"
    os.mkfifo(template)  # reading it blocks the load until we write
    rig.worker(tiny(), "both", chat_template=str(template))
    coordinator = rig.coordinator()
    status = coordinator.wait_for(lambda status: status.workers[0].state == "loading", "the worker to answer")
    assert not status.workers[0].healthy
    with ThreadPoolExecutor() as pool:
        early = pool.submit(coordinator.client.generate, "a", max_tokens=1)
        template.write_text("{{ messages }}")
        assert len(early.result().tokens) == 1


def test_a_request_waits_for_a_busy_worker_rather_than_die_on_a_broken_one(rig, tiny):
    healthy = rig.worker(tiny(), "decode", slots=1)
    healthy.faults.hold("slow", 0.02)
    with rig.coordinator([healthy]).client.stream("a", ignore_eos=True) as blocker, ThreadPoolExecutor() as pool:
        read_tokens(blocker, 1)
        broken = rig.worker(tiny(), "decode")
        for _ in range(9):
            broken.faults.arm("step_fails")
        coordinator = rig.coordinator(max_failures=3)
        coordinator.wait_ready()
        waiting = pool.submit(coordinator.client.generate, "b", max_tokens=1)
        coordinator.wait_for(lambda s: s.fallbacks.get("engine_failed") == 2 and s.queued, "the request to wait")
        blocker.cancel()
        assert waiting.result().trace.decode_worker == healthy.name


def test_a_worker_that_hangs_for_good_exits(rig, tiny):
    worker = rig.worker(tiny(), "both", hang_timeout=0.05)
    coordinator = rig.coordinator(worker_wait=0.5)
    coordinator.wait_ready()
    worker.faults.hold("hang", True)
    with pytest.raises(kvrelay.UnavailableError):
        coordinator.client.generate("a")
    assert worker.child.process.wait(30) == 1
    assert "hung for good" in worker.log()


def test_a_resume_with_another_prompt_is_refused(cluster):
    with grpc.insecure_channel(cluster.coordinator.address) as channel:
        generate = InferenceServiceStub(channel).Generate
        first, *_ = generate(pb.GenerateRequest(prompts=[{"text": "Monday"}], max_tokens=1))
        with pytest.raises(grpc.RpcError, match="not the one that the broken stream had"):
            list(generate(pb.GenerateRequest(prompts=[{"text": "Friday"}], resume={"started": first.started})))
