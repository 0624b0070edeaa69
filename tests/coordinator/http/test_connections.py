"""Waiting, leaving and stopping: what a connection sees, and that it frees what it held."""

import json
import socket
from contextlib import ExitStack

import openai
import pytest

from kvrelay.errors import ClusterStartError
from support import fresh_prompt

ENDLESS = {"prompt": "Hi", "ignore_eos": True}
ANY_PORT = "127.0.0.1:0"


def chunks(lines):
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


@pytest.fixture
def full(front, pair):
    """Both slots are taken until this is closed: their answers would take minutes."""
    pair.decode.faults.hold("slow", 0.05)
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(front.connect(ENDLESS))
        pair.coordinator.wait_for(lambda status: status.running == 2, "full slots")
        yield stack


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_frees_its_slots(front, pair, stream):
    pair.decode.faults.hold("slow", 0.05)
    with front.connect({**ENDLESS, "stream": stream, "n": 3}):
        pair.coordinator.wait_for(lambda status: sum(w.slots_busy for w in status.workers) == 2, "busy slots")
    pair.coordinator.wait_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_leaves_the_queue(front, pair, full, stream):
    with front.connect({**ENDLESS, "stream": stream}):
        pair.coordinator.wait_for(lambda status: status.queued == 1, "a queued request")
    assert pair.coordinator.wait_for(lambda status: not status.queued, "an empty queue").running == 2


def test_a_connection_closed_in_mid_body_is_no_failure(front):
    front.connect(ENDLESS, length=1000).close()
    assert front.complete(max_tokens=1).usage.completion_tokens == 1  # the fixture then reads the log


def test_a_full_queue_is_a_429_with_retry_after(front, pair, full):
    admitted = pair.client.status().requests
    with front.connect(ENDLESS), front.connect(ENDLESS):
        # `queued` alone also counts a request that is being tokenized, which the next one could overtake.
        pair.coordinator.wait_for(lambda status: (status.queued, status.requests) == (2, admitted + 2), "a full queue")
        with pytest.raises(openai.RateLimitError) as caught:
            front.chat(stream=True)
    assert (caught.value.code, caught.value.response.headers["retry-after"]) == ("overloaded", "1")


def test_a_queued_stream_gets_pings_and_then_its_answer(front, full):
    with front.stream({"regex": "ok"}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        lines = response.iter_lines()
        assert next(lines) == ": ping"
        full.close()
        rest = [line for line in lines if line]
    assert ("".join(chunk["choices"][0]["text"] for chunk in chunks(rest)), rest[-1]) == ("ok", "data: [DONE]")


def test_prefill_progress_comes_on_request(front, pair):
    pair.prefill.faults.hold("slow", 0.02)
    asked, unasked = (
        list(front.complete(fresh_prompt(1500), stream=True, max_tokens=1, return_progress=wanted))
        for wanted in (True, False)
    )
    reports = [chunk.prompt_progress for chunk in asked[:-1]]
    done = [report["processed"] for report in reports]
    assert {report["total"] for report in reports} == {1500}
    assert done == sorted(done)
    assert any(0 < count < 1500 for count in done)
    assert len(unasked) == 1


def test_without_a_worker_requests_wait_and_then_get_a_503(rig, front_of):
    with socket.socket() as absent:
        absent.bind(("127.0.0.1", 0))
        workers = [f"127.0.0.1:{absent.getsockname()[1]}"]
        nodes = [rig.coordinator(workers, http=ANY_PORT, worker_wait=wait_s) for wait_s in (600, 0.1)]
        patient, hasty = map(front_of, nodes)
        assert [hasty.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
        with pytest.raises(openai.InternalServerError) as caught:
            hasty.chat(stream=True)
        assert (caught.value.status_code, caught.value.code) == (503, "unavailable")
        with patient.connect(ENDLESS):
            patient.coordinator.wait_for(lambda status: status.queued == 1, "a waiting request")
        patient.coordinator.wait_idle()


def test_losing_every_worker_in_mid_stream_is_an_error_event(rig, tiny, front_of):
    worker = rig.worker(tiny(), "both")
    worker.faults.hold("slow", 0.02)
    front = front_of(rig.coordinator(http=ANY_PORT, worker_wait=0.5))
    front.coordinator.wait_ready()
    stream = front.complete(stream=True, ignore_eos=True)
    next(stream)
    worker.kill()
    with pytest.raises(openai.APIError) as caught:
        list(stream)
    assert caught.value.code == "unavailable"


def test_a_stopping_coordinator_ends_its_requests_with_errors(rig, pair, front_of):
    front = front_of(rig.coordinator([pair.decode], http=ANY_PORT))
    pair.decode.faults.hold("slow", 0.05)
    with front.stream(ENDLESS) as response, front.connect(ENDLESS) as unstreamed:
        front.coordinator.wait_for(lambda status: status.running == 2, "two requests")
        assert front.coordinator.drain() == 0
        assert chunks(response.iter_lines())[-1]["error"]["code"] == "unavailable"
        assert unstreamed.recv(4096).startswith(b"HTTP/1.1 503")


def test_a_stopping_coordinator_lets_answers_end_within_its_grace(rig, pair, front_of):
    front = front_of(rig.coordinator([pair.decode], http=ANY_PORT, shutdown_grace=60))
    pair.decode.faults.hold("slow", 0.05)  # the answer takes longer than the default grace
    with front.stream({**ENDLESS, "max_tokens": 70}) as response:
        front.coordinator.wait_for(lambda status: status.running == 1, "a request")
        assert front.coordinator.drain() == 0
        assert chunks(response.iter_lines())[-1]["choices"][0]["finish_reason"] == "length"


def test_a_port_in_use_is_one_clear_line(rig, front, pair):
    node = rig.coordinator([pair.decode], http=front.address)
    with pytest.raises(ClusterStartError, match=f"cannot listen on {front.address}: Address already in use"):
        assert node.address
    assert node.child.process.wait(30) == 1
