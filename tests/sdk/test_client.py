"""The blocking client against a scripted channel: what it sends, and what it makes of each reply."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import grpc_testing
import pytest

import kvrelay
from kvrelay import errors, types
from kvrelay.v1 import inference_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]
GENERATE = SERVICE.methods_by_name["Generate"]
STARTED = pb.GenerateResponse(started=pb.Started(request_id="r", model="m", weights="w", seed=5, prompt_tokens=[3]))


def delta(**fields):
    return pb.GenerateResponse(delta=pb.Delta(**fields))


@pytest.fixture
def channel():
    return grpc_testing.channel([SERVICE], grpc_testing.strict_real_time())


@pytest.fixture
def call(channel):
    """Makes a client call in the background, and returns its future."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda *args, **options: pool.submit(kvrelay.Client(channel).generate, *args, **options)


def answer(channel, events, code=grpc.StatusCode.OK, details="", metadata=(), once=None):
    _, request, rpc = channel.take_unary_stream(GENERATE)
    sent = pb.GenerateRequest.FromString(request.SerializeToString())
    rpc.send_initial_metadata(())
    for event in events:
        rpc.send_response(event)
    assert once is None or once.wait(30)
    rpc.terminate(metadata, code, details)
    return sent


def test_options_become_the_request_and_deltas_the_answer(channel, call):
    future = call("hi", temperature=0, top_p=0.5, seed=0, stop="END", max_tokens=9, logit_bias={4: -1}, n=None)
    last = delta(tokens=[2], text="b", finish_reason=pb.FINISH_REASON_LENGTH, trace=pb.Trace(route="remote"))
    request = answer(channel, [STARTED, delta(tokens=[1], text="a"), last])
    sampling = pb.Sampling(temperature=0, top_p=0.5, seed=0, logit_bias={4: -1})
    assert request == pb.GenerateRequest(
        prompts=[{"text": "hi"}], sampling=sampling, stop=["END"], max_tokens=9, rebind=True
    )
    result = future.result()
    assert (result.text, result.tokens, result.finish_reason, result.started.seed) == ("ab", [1, 2], "length", 5)
    assert (result.trace.route, result.trace.state_bytes, result.trace.receipt) == ("remote", 0, None)


def test_a_stream_that_was_bound_again_resumes_on_its_new_weights(channel, call):
    all_read, again = threading.Event(), pb.GenerateResponse(started=pb.Started(request_id="r", weights="new"))
    future = call("hi", on_progress=lambda _: all_read.set())
    events = [STARTED, again, delta(tokens=[1], text="a"), pb.GenerateResponse(progress=pb.Progress())]
    answer(channel, events, grpc.StatusCode.UNAVAILABLE, "Socket closed", once=all_read)
    resume = answer(channel, [again, delta(tokens=[2], finish_reason=pb.FINISH_REASON_STOP)]).resume
    assert (resume.started.weights, future.result().started.weights, future.result().tokens) == ("new", "new", [1, 2])


def test_a_broken_stream_resumes_with_what_was_delivered(channel, call):
    all_read = threading.Event()  # the test channel drops unread events when a call fails
    future = call("hi", n=2, on_progress=lambda _: all_read.set())
    done = delta(choice=1, tokens=[9], text="z", finish_reason=pb.FINISH_REASON_STOP)
    events = [STARTED, delta(tokens=[1, 2], text="a"), done, pb.GenerateResponse(progress=pb.Progress())]
    answer(channel, events, grpc.StatusCode.UNAVAILABLE, "Socket closed", once=all_read)
    resume = answer(channel, [STARTED, delta(tokens=[3], text="b", finish_reason=pb.FINISH_REASON_STOP)]).resume
    assert (resume.started, list(resume.delivered[0].ids), list(resume.finished)) == (STARTED.started, [1, 2], [1])
    assert [(choice.text, choice.tokens) for choice in future.result().choices] == [("ab", [1, 2, 3]), ("z", [9])]


@pytest.mark.parametrize(
    "kind",
    [
        kvrelay.InvalidRequestError,
        kvrelay.ContextLengthError,
        kvrelay.ModelNotFoundError,
        kvrelay.OverloadedError,
        kvrelay.UnavailableError,
        kvrelay.AttemptsExhaustedError,
        kvrelay.KvrelayError,
    ],
)
def test_a_servers_error_keeps_its_type_and_is_not_retried(channel, call, kind):
    future = call("hi")
    answer(channel, [], *errors.to_rpc_status(kind("the cause", field="prompt")))
    error = future.exception(timeout=30)
    assert (type(error), error.message, error.field) == (kind, "the cause", "prompt")


def test_only_a_stream_that_has_begun_waits_for_its_keys_limit(channel, call):
    def limited(wait_s):
        return errors.to_rpc_status(kvrelay.RateLimitError("at its limit", retry_after_s=wait_s))

    future = call("hi")
    answer(channel, [], *limited(0.01))
    assert future.exception(timeout=30).retry_after_s == 0.01
    all_read = threading.Event()
    future = call("hi", on_progress=lambda _: all_read.set())
    events = [STARTED, pb.GenerateResponse(progress=pb.Progress())]
    answer(channel, events, grpc.StatusCode.UNAVAILABLE, "Socket closed", once=all_read)
    answer(channel, [], *limited(0.01))
    assert answer(channel, [], *limited(3600)).resume.started == STARTED.started
    assert future.exception(timeout=30).retry_after_s == 3600


def test_a_stream_that_ends_early_is_an_error(channel, call):
    future = call("hi")
    answer(channel, [STARTED, delta(tokens=[1], text="a")])
    with pytest.raises(kvrelay.KvrelayError, match="ended before"):
        future.result()


def test_mistakes_are_named_before_anything_is_sent(channel):
    client = kvrelay.Client(channel)
    with pytest.raises(TypeError, match="temprature"):
        client.generate("hi", temprature=0)
    with pytest.raises(kvrelay.InvalidRequestError, match="messages="):
        client.generate([{"role": "user", "content": "hi"}])
    with pytest.raises(kvrelay.InvalidRequestError, match="'role' is missing"):
        client.generate(messages=[{"content": "hi"}])


@pytest.mark.parametrize("name", ["Trace", "Status", "WorkerStatus", "Model", "Started", "Delta"])
def test_a_dataclass_has_every_field_of_its_message(name):
    message = getattr(pb, "GetStatusResponse" if name == "Status" else name)
    assert set(getattr(types, name).__annotations__) == set(message.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("kvrelay", "numpy kvrelay_common tenacity"), ("kvrelay_coordinator.server", "llama_cpp kvrelay_worker")],
)
def test_imports_stay_light(module, unwanted):
    script = f"import sys, {module}; print(sorted(sys.modules.keys() & set({unwanted!r}.split())))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
