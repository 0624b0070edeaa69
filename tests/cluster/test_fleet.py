"""Many requests and many workers: queues, full pools, several models, and workers that come late."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kvrelay
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.startup.assembly import stream_interval_ms
from support import CHECKED, TOLERANCE, Pair, drift, fresh_prompt, read_tokens, reasons

ENDLESS = {"temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
def test_a_full_pool_queues_and_preempts(rig, tiny, family):
    pair = Pair.start(rig, tiny(family), ctx=1024, slots=4)
    prompts = [fresh_prompt(n) for n in (200, 260, 150, 600, 30, 300)]
    answer = pair.client.generate(prompts, **{**CHECKED, "max_tokens": 400, "logprobs": 8})
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        assert len(choice.tokens) == 400
        assert drift(pair.model, prompt, choice) < TOLERANCE
    assert "preempted" in {reason for choice in answer.choices for reason in reasons(choice)}
    assert reasons(answer.choices[0]) == []  # the oldest never yields


def test_the_queue_is_bounded(rig, tiny):
    pair = Pair.start(rig, tiny(), slots=1, coordinator={"max_queue": 2})
    pair.decode.faults.hold("slow", 0.05)
    with ThreadPoolExecutor() as pool:
        with pair.client.stream(fresh_prompt(10), **ENDLESS) as running:
            read_tokens(running, 1)
            waiting = [pool.submit(pair.checked, fresh_prompt(10), max_tokens=2) for _ in range(2)]
            pair.coordinator.wait_for(lambda status: status.requests == 3, "a full queue")
            with pytest.raises(kvrelay.OverloadedError, match="queue is full"):
                pair.client.generate(fresh_prompt(10))
        assert [len(future.result().tokens) for future in waiting] == [2, 2]


def test_all_workers_are_used_and_models_are_kept_apart(rig, tiny):
    for family, role in [("llama", "prefill"), ("llama", "prefill"), ("llama", "decode"), ("llama", "decode")]:
        rig.worker(tiny(family), role, slots=2).faults.hold("slow", 0.02)
    rig.worker(tiny("mamba"), "both", alias="snake")
    coordinator = rig.coordinator(route="remote")
    coordinator.wait_ready()
    client = coordinator.client
    assert [(model.name, model.workers) for model in client.models()] == [("llama", 4), ("snake", 1)]

    traces = [c.trace for c in client.generate([fresh_prompt(600) for _ in range(4)], model="llama", **CHECKED).choices]
    assert sorted(trace.decode_worker for trace in traces) == ["decode-0"] * 2 + ["decode-1"] * 2
    assert sorted(trace.prefill_worker for trace in traces) == ["prefill-0"] * 2 + ["prefill-1"] * 2
    prompt = fresh_prompt(300)
    assert drift(tiny("mamba"), prompt, client.generate(prompt, model="snake", **CHECKED)) < TOLERANCE
    with pytest.raises(kvrelay.ModelNotFoundError, match="llama, snake"):
        client.generate("a", model="other")
    with pytest.raises(kvrelay.InvalidRequestError, match="name a model"):
        client.generate("a")


def test_a_request_waits_for_workers_that_start_late(rig, tiny):
    nodes = [rig.worker(tiny(), "prefill"), rig.worker(tiny(), "decode")]
    addresses = [node.address for node in nodes]
    for node in nodes:
        node.kill()
    pair = Pair(tiny(), *nodes, rig.coordinator(addresses, route="remote"))
    assert [worker.state for worker in pair.client.status().workers] == ["unreachable"] * 2
    with ThreadPoolExecutor() as pool:
        early = pool.submit(pair.checked, fresh_prompt(300))
        pair.coordinator.wait_for(lambda status: status.queued, "the request to wait")
        pair.decode.start()
        assert early.result().trace.route == "local"
    pair.prefill.start()
    pair.coordinator.wait_ready()
    assert pair.checked(fresh_prompt(300)).trace.route == "remote"


def test_two_coordinators_share_a_fleet(rig, tiny):
    first = Pair.start(rig, tiny(), slots=2)
    second = Pair(tiny(), first.prefill, first.decode, rig.coordinator(route="remote"))
    second.coordinator.wait_ready()
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda pair: pair.checked(fresh_prompt(500)), [first, second] * 6))
    assert {answer.trace.attempts for answer in answers} == {1}


def test_a_prompt_too_long_for_the_prefill_worker_stays_local(rig, tiny):
    answer = Pair.start(rig, tiny(), prefill={"ctx": 512}).checked(fresh_prompt(600))
    assert (answer.trace.route, reasons(answer)) == ("local", ["prefill_unavailable"])


def test_an_answer_that_outgrows_its_worker_moves(rig, tiny):
    small, large = rig.worker(tiny(), "decode", ctx=256), rig.worker(tiny(), "decode", ctx=1024, slots=1)
    pair = Pair(tiny(), small, large, rig.coordinator())
    pair.coordinator.wait_ready()
    large.faults.hold("slow", 0.05)
    prompt = fresh_prompt(200)
    with pair.client.stream(fresh_prompt(10), **ENDLESS) as blocker:
        read_tokens(blocker, 1)
        stream = pair.client.stream(prompt, **{**CHECKED, "max_tokens": 100})
        read_tokens(stream, 50)
    large.faults.heal()
    answer = stream.result()
    assert (answer.trace.decode_worker, reasons(answer)) == (large.name, ["preempted"])
    assert drift(tiny(), prompt, answer) < TOLERANCE


def test_a_prefill_begun_on_one_worker_finishes_on_another(rig, tiny):
    pair = Pair.start(rig, tiny(), coordinator={"route": "auto"})
    for worker in (pair.prefill, pair.decode):
        worker.faults.hold("slow", 0.15)  # which its pace shows only after some steps

    def evaluated(status):
        return [worker.evaluated_tokens for worker in status.workers]

    before = evaluated(pair.coordinator.wait_idle())
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(pair.checked, fresh_prompt(15_000))
        # Either may begin, by the paces that they measured as they started. That one stays slow.
        status = pair.coordinator.wait_for(lambda status: evaluated(status) != before, "the prefill to begin")
        began_locally = evaluated(status)[1] > before[1]
        (pair.prefill if began_locally else pair.decode).faults.heal()
        answer = asked.result()
    trace = answer.trace
    assert (reasons(answer), trace.route_reason) == (["rebalanced"], "moved")
    assert trace.prefill_worker == (pair.prefill if began_locally else pair.decode).name
    if not began_locally:
        assert trace.route == "local"
        assert trace.prefill_evaluated >= 256
    assert all(now - then >= 256 for now, then in zip(evaluated(pair.coordinator.wait_idle()), before, strict=True))
    assert trace.prefill_evaluated + trace.decode_evaluated <= 15_000
    assert pair.coordinator.wait_idle().workers[1].resets == 0


def test_tokens_may_leave_together(rig, tiny):
    pair, prompt = Pair.start(rig, tiny(), stream_interval_ms=1000), fresh_prompt(300)
    pair.decode.faults.hold("slow", 0.005)
    stream = pair.client.stream(prompt, **CHECKED)
    assert len(list(stream)) < 10
    assert (len(stream.result().tokens), drift(tiny(), prompt, stream.result()) < TOLERANCE) == (17, True)


@pytest.mark.parametrize(
    ("given", "threads", "cores", "on_gpu", "interval_ms"),
    [
        (None, 8, 8, False, 40),
        (None, 7, 8, False, 0),
        (None, 8, 8, True, 0),
        (None, 1, 1, False, 0),
        (0, 8, 8, False, 0),
    ],
)
def test_by_default_only_where_no_core_is_spare(given, threads, cores, on_gpu, interval_ms):
    config = WorkerConfig(model="m", threads=threads, stream_interval_ms=given)
    assert stream_interval_ms(config, on_gpu=on_gpu, cores=cores) == interval_ms
