"""Requests that are about their prompt: warming the cache, the prompt's logprobs, and an outdated state file."""

import grpc
import numpy as np
import pytest

import kvrelay
from kvrelay import state_file
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from kvrelay_common.pages import fingerprint_digest
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from support import TOLERANCE, fresh_prompt, reasons, unsplit_logprobs


@pytest.mark.parametrize("named", [{}, {"decode_worker": "decode-0"}], ids=["handed_off", "local"])
def test_no_tokens_are_asked_for_and_the_cache_is_warm(pair, named):
    prompt = fresh_prompt(600)
    warming = pair.client.generate(prompt, max_tokens=0, **named)
    trace = warming.trace
    assert (warming.tokens, warming.text, warming.finish_reason, reasons(warming)) == ([], "", "length", [])
    assert (trace.prefill_evaluated, trace.decode_evaluated) == ((0, 600) if named else (600, 0))
    seen = []
    trace = pair.checked(prompt, decode_worker="decode-0", on_progress=seen.append).trace
    assert (trace.cached_tokens, trace.decode_evaluated, seen[-1].cached_tokens) == (600, 0, 600)
    assert pair.client.generate(prompt, max_tokens=0, n=2).trace.cached_tokens == 600


def check_scores(pair, prompt, entries, n_top):
    rows = unsplit_logprobs(pair.model, prompt[:1], prompt[1:])
    assert [entry.chosen.token for entry in entries] == prompt
    assert [len(entry.top) for entry in entries] == [0] + [n_top] * len(rows)
    scores = [entry.chosen.logprob for entry in entries]
    np.testing.assert_allclose(scores, [0, *rows[np.arange(len(rows)), prompt[1:]]], atol=TOLERANCE)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_cached_prompt_is_scored_in_full(pair, max_tokens):
    prompt = fresh_prompt(300)
    pair.client.generate(prompt, max_tokens=1)
    answer = pair.client.generate(prompt, max_tokens=max_tokens, prompt_logprobs=2, n=2, ignore_eos=True)
    for choice in answer.choices:
        assert len(choice.tokens) == max_tokens
        check_scores(pair, prompt, choice.prompt_logprobs, 2)


def test_a_resumed_stream_gets_only_the_scores_that_it_lacks(pair):
    prompt = fresh_prompt(300)
    request = pb.GenerateRequest(prompts=[{"tokens": {"ids": prompt}}], max_tokens=1, prompt_logprobs=1)
    with grpc.insecure_channel(pair.coordinator.address) as channel:
        generate = InferenceServiceStub(channel).Generate
        first, *events = generate(request)
        entries = [entry for event in events for entry in event.delta.prompt_logprobs]
        for n_delivered in (123, 300):
            request.resume.CopyFrom(pb.Resume(started=first.started, prompt_logprobs={0: n_delivered}))
            rest = [entry for event in generate(request) for entry in event.delta.prompt_logprobs]
            check_scores(pair, prompt, entries[:n_delivered] + rest, 1)


def test_scores_survive_the_loss_of_their_worker(pair):
    prompt = fresh_prompt(1200)
    for node in (pair.prefill, pair.decode):
        node.faults.hold("slow", 0.2)
    with pair.client.stream(prompt, max_tokens=2, prompt_logprobs=0, ignore_eos=True) as stream:
        assert 0 < len(next(stream).prompt_logprobs) < 1200
        status = pair.coordinator.wait_for(lambda status: any(w.slots_busy for w in status.workers), "its slot")
        (pair.prefill if status.workers[0].slots_busy else pair.decode).restart()
        for node in (pair.prefill, pair.decode):
            node.faults.heal()
        answer = stream.result()
    assert (reasons(answer)[0], len(answer.tokens)) == ("decode_lost", 2)
    check_scores(pair, prompt, answer.prompt_logprobs, 0)
    pair.coordinator.wait_ready()


def test_a_prompt_that_is_cut_has_no_scores(pair):
    with pytest.raises(kvrelay.InvalidRequestError, match="does not fit the window") as caught:
        pair.client.generate(fresh_prompt(100), window=32, prompt_logprobs=0)
    assert caught.value.field == "prompt_logprobs"


def write_unpaged(path, pair, prompt, listed=None, **parts):
    """A file as from a worker that kept this model's state whole. Its one frame has nothing that could be loaded."""
    fingerprint = pair.client.status().workers[0].fingerprint
    fingerprint |= {"layout": fingerprint["layout"].replace("dense", "whole"), **parts}
    key = PromptKeys(listed or prompt, "").under(fingerprint_digest(fingerprint)).pages[-1]
    with state_file.writing(path) as write:
        write(pb.StateRecord(header=pb.StateHeader(fingerprint=fingerprint, tokens=prompt)))
        write(pb.StateRecord(frame=wpb.TransferRequest(payload=b"state").SerializeToString()))
        write(pb.StateRecord(manifest=wpb.Manifest(state={"last_page_key": key}).SerializeToString()))
    return path


def test_a_file_with_an_outdated_layout_is_rebuilt_from_its_tokens(pair, tmp_path):
    prompt = fresh_prompt(400)
    loaded = pair.client.load_state(write_unpaged(tmp_path / "old", pair, prompt))
    assert (loaded.rebuilt, loaded.n_tokens, pair.client.status().fallbacks["outdated_state"]) == (True, 400, 1)
    trace = pair.checked(prompt, decode_worker=loaded.worker).trace
    assert (trace.cached_tokens, trace.decode_evaluated) == (400, 0)


@pytest.mark.parametrize(
    ("prompt", "changes", "words"),
    [
        ([5, 6], {"weights": "other"}, "differ in"),
        ([5, 6], {"layout": "whole, other attention, pages of 256"}, "differ in"),
        ([5, 6], {"listed": [5, 7]}, "damaged"),
        ([5, -6, 7], {"listed": [5]}, "images"),
        ([5, 99999], {}, "out of range"),
    ],
)
def test_only_a_sound_file_of_the_same_model_is_rebuilt(pair, tmp_path, prompt, changes, words):
    with pytest.raises(kvrelay.KvrelayError, match=words):
        pair.client.load_state(write_unpaged(tmp_path / "old", pair, prompt, **changes))
