"""Requests at their edges: how they end, what is refused, and what a client that leaves frees."""

import asyncio
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import kvrelay
from kvrelay_chaos.tiny_models import BOS, EOS, N_VOCAB
from support import CHECKED, fresh_prompt, read_tokens, text_tokens, unsplit_logprobs

ENDLESS = {"temperature": 0, "ignore_eos": True}


def test_a_first_token_that_is_eos(pair):
    answer = pair.client.generate(fresh_prompt(300), logit_bias={EOS: 100})
    assert (answer.text, answer.tokens, answer.finish_reason) == ("", [EOS], "stop")
    assert (answer.trace.route, answer.trace.decode_evaluated) == ("remote", 0)


def test_one_token(pair):
    prompt = fresh_prompt(300)
    answer = pair.checked(prompt, max_tokens=1, ignore_eos=False)
    assert answer.tokens == [unsplit_logprobs(pair.model, prompt, [0])[0].argmax()]
    assert (answer.trace.route, answer.trace.decode_evaluated) == ("remote", 0)


def test_a_full_context_ends_with_length(pair):
    answer = pair.checked(fresh_prompt(4090), max_tokens=100)
    assert (len(answer.tokens), answer.finish_reason, answer.trace.attempts) == (6, "length", 1)


def test_text_chat_and_ids_are_one_prompt(pair):
    chat = [{"role": "user", "content": "héllo"}]
    ids = [BOS, 3, *text_tokens("user\nhéllo"), 4, *text_tokens("\n"), 3, *text_tokens("assistant\n")]
    text = "<|im_start|>user\nhéllo<|im_end|>\n<|im_start|>assistant\n"
    assert pair.client.tokenize(messages=chat) == pair.client.tokenize(text) == ids
    assert pair.client.detokenize(ids[1:]) == text
    expected = pair.checked(ids).tokens
    assert pair.client.generate(text, **CHECKED).tokens == expected
    assert pair.client.generate(messages=chat, **CHECKED).tokens == expected


def test_a_stop_string_split_over_tokens(pair):
    answer = pair.client.generate("x", regex="one two END three", stop=["END", "never"])
    assert (answer.text, answer.finish_reason) == ("one two ", "stop")


def test_a_seed_repeats_an_answer(pair):
    prompt, options = fresh_prompt(40), {"max_tokens": 24, "ignore_eos": True, "top_k": 40, "top_p": 0.95}
    first = pair.client.generate(prompt, **options)
    assert pair.client.generate(prompt, seed=first.started.seed, **options).tokens == first.tokens
    assert pair.client.generate(prompt, seed=first.started.seed + 1, **options).tokens != first.tokens


@pytest.mark.parametrize(
    ("prompt", "options", "field", "words"),
    [
        ("", {}, "prompt", "empty"),
        ([], {}, "prompt", "empty"),
        ([5, N_VOCAB], {}, "prompt", f"token id {N_VOCAB} is out of range"),
        ([-1], {}, "prompt", "token id -1 is out of range"),
        ([2**40], {}, "prompt", "range"),
        ("\ud800", {}, "prompt", "not valid"),
        (None, {"messages": []}, "messages", "messages"),
        ("a", {"max_tokens": -1}, "max_tokens", "0 or more"),
        ("a", {"temperature": float("nan")}, "temperature", "nan"),
        ("a", {"top_p": 1.5}, "top_p", "from 0 to 1"),
        ("a", {"logit_bias": {N_VOCAB: 1}}, "logit_bias", "out of range"),
        ("a", {"stop": [""]}, "stop", "1 to 1024"),
        ("a", {"n": 0}, "n", "from 1"),
    ],
)
def test_bad_input_names_its_cause(pair, prompt, options, field, words):
    with pytest.raises(kvrelay.InvalidRequestError, match=words) as caught:
        pair.client.generate(prompt, **options)
    assert caught.value.field == field
    assert all(worker.healthy for worker in pair.client.status().workers)


def test_an_over_long_prompt_gives_both_numbers(pair):
    with pytest.raises(kvrelay.ContextLengthError, match=r"4096 tokens.*4096 tokens"):
        pair.client.generate(fresh_prompt(4096))
    with pytest.raises(kvrelay.ContextLengthError, match=r"100001 tokens.*4096 tokens"):
        pair.client.generate("x" * 100000)
    with pytest.raises(kvrelay.RequestTooLargeError):
        pair.client.generate("x" * (33 << 20))
    with pytest.raises(kvrelay.InvalidRequestError, match="out of range"):
        pair.client.detokenize([N_VOCAB])


def test_a_client_leaves_during_prefill(pair):
    pair.prefill.faults.hold("slow", 0.3)

    def leave(progress):
        if progress.done_tokens >= 256:
            pair.prefill.faults.hold("hang", True)
            stream.cancel()

    stream = pair.client.stream(fresh_prompt(4000), on_progress=leave, cache_salt="left")
    with pytest.raises(kvrelay.CancelledError):
        stream.result()
    # The call ends while the engine is held in a step, and before it counts as stuck.
    status = pair.coordinator.wait_for(lambda s: s.workers[0].healthy and not s.workers[0].open_calls, "the call's end")
    pair.prefill.faults.heal()
    # The step that was under way, and no other.
    assert pair.coordinator.wait_idle().workers[0].evaluated_tokens - status.workers[0].evaluated_tokens <= 256


def test_a_client_leaves_during_the_restore(pair):
    with pair.client.stream(fresh_prompt(10), **ENDLESS) as other:
        pair.decode.faults.hold("slow", 0.3)  # pages now wait for the other stream's steps
        read_tokens(other, 1)

        def leave(progress):
            if progress.done_tokens == progress.total_tokens:
                stream.cancel()

        stream = pair.client.stream(fresh_prompt(2500), on_progress=leave)
        assert list(stream) == []
        pair.coordinator.wait_for(lambda status: [w.slots_busy for w in status.workers] == [0, 1], "the slots")


def test_a_client_leaves_during_decode(pair):
    pair.decode.faults.hold("slow", 0.05)  # 4000 tokens would outlast the leak check
    with pair.client.stream(fresh_prompt(10), **ENDLESS) as stream:
        read_tokens(stream, 3)
    pair.coordinator.wait_idle()
    dropped = pair.client.stream(fresh_prompt(10), **ENDLESS)
    read_tokens(dropped, 3)
    del dropped
    pair.coordinator.wait_idle()


def test_a_client_leaves_the_queue(pair):
    pair.decode.faults.hold("slow", 0.05)
    with pair.client.stream(fresh_prompt(10), n=4, **ENDLESS) as holders:
        read_tokens(holders, 12)
        queued = threading.Event()

        def leave(progress):
            if progress.phase == "queued":
                queued.set()
                stream.cancel()

        stream = pair.client.stream(fresh_prompt(10), on_progress=leave)
        assert (list(stream), queued.is_set()) == ([], True)
        pair.coordinator.wait_for(lambda status: (status.queued, status.running) == (0, 4), "an empty queue")


@pytest.mark.parametrize("slow", ["prefill", "decode"])
def test_a_deadline_reaches_both_workers(pair, slow):
    getattr(pair, slow).faults.hold("slow", 0.3)
    with pytest.raises(kvrelay.DeadlineExceededError):
        pair.client.generate(fresh_prompt(3000), timeout=0.7, **ENDLESS)
    pair.coordinator.wait_idle()


def test_a_client_that_stops_reading_gives_up_its_slot(pair):
    prompt = fresh_prompt(10)
    options = [("grpc.http2.bdp_probe", 0)]  # or gRPC would buffer the whole answer
    with grpc.insecure_channel(pair.coordinator.address, options) as channel:
        stream = kvrelay.Client(channel).stream(prompt, **{**CHECKED, "max_tokens": 2500})
        next(stream)
        pair.coordinator.wait_for(lambda status: status.fallbacks.get("slow_reader"), "the reader to be noticed")
        pair.coordinator.wait_idle()
        answer = stream.result()
    assert (len(answer.tokens), answer.trace.fallback_reason) == (2500, "slow_reader")


def test_the_async_client(pair):
    prompt = fresh_prompt(300)

    async def use():
        async with kvrelay.AsyncClient(pair.coordinator.address) as client:
            deltas = [delta async for delta in client.stream(prompt, **CHECKED)]
            assert await client.detokenize(await client.tokenize("a b", add_special=False)) == "a b"
            assert [(m.name, m.context_tokens, m.workers) for m in await client.models()] == [("llama", 4096, 2)]
            assert [worker.role for worker in (await client.status()).workers] == ["prefill", "decode"]
            with pytest.raises(kvrelay.ContextLengthError):
                await client.generate(fresh_prompt(5000))
            pair.decode.faults.hold("slow", 0.05)
            stream = client.stream(prompt, **ENDLESS)
            await anext(stream)
            stream.cancel()
            with pytest.raises(kvrelay.CancelledError):
                await stream.result()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.generate(prompt, **ENDLESS), 0.3)
            await asyncio.to_thread(pair.coordinator.wait_idle)
            return [token for delta in deltas for token in delta.tokens]

    assert asyncio.run(use()) == pair.checked(prompt).tokens


def test_health_and_reflection(pair):
    for node, service in ((pair.coordinator, "InferenceService"), (pair.decode, "WorkerService")):
        with grpc.insecure_channel(node.address) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health_pb2.HealthCheckResponse.SERVING
            requests = [
                reflection_pb2.ServerReflectionRequest(list_services=""),
                reflection_pb2.ServerReflectionRequest(file_containing_symbol=f"kvrelay.v1.{service}"),
            ]
            listed, described = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter(requests))
            assert f"kvrelay.v1.{service}" in [entry.name for entry in listed.list_services_response.service]
            assert described.file_descriptor_response.file_descriptor_proto
