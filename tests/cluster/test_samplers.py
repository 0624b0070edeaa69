"""Samplers and limits, from a client's options to its answer: each has its effect, and survives a failover unchanged.

The worker is exact, so answers must be equal.
"""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from support import read_tokens, reasons, text_tokens

PROMPT = "one two three one two three one two"
# So few letters are likely that the answer repeats itself, which DRY and the penalties need.
BASE = {"seed": 3, "max_tokens": 60, "ignore_eos": True, "logit_bias": dict.fromkeys(text_tokens("abcd"), 12.0)}
SAMPLERS = {
    "dry": {"dry_multiplier": 2.0, "dry_allowed_length": 1, "dry_penalty_last_n": -1, "dry_sequence_breakers": ["d"]},
    "xtc": {"xtc_probability": 0.5, "xtc_threshold": 0.05, "min_keep": 1},
    "typical": {"typical_p": 0.4},
    "top_n_sigma": {"top_n_sigma": 0.3},
    "dynamic_temperature": {"dynatemp_range": 3.0, "dynatemp_exponent": 0.5, "temperature": 3.0},
    "mirostat_1": {"mirostat": 1, "mirostat_tau": 1.0, "mirostat_eta": 0.5},
    "mirostat_2": {"mirostat": 2, "mirostat_tau": 1.0, "mirostat_eta": 0.5},
    "order": {"samplers": ["temperature", "top_p"], "temperature": 4.0, "top_p": 0.7},
    "repeat_last_n": {"repeat_penalty": 1.5, "repeat_last_n": 3},
    "min_tokens": {"min_tokens": 40, "stop_token_ids": text_tokens("abc")},
    "text_bias": {"text_bias": {"xy": 13.0}},
}


class Site:
    def __init__(self, rig, model):
        self.worker = rig.worker(model, "both", exact=True, slots=len(SAMPLERS), ctx=4096, hang_timeout=60)
        self.coordinator = rig.coordinator()
        self.client = self.coordinator.client
        self.coordinator.wait_ready()

    def generate(self, **options):
        return self.client.generate(PROMPT, **{**BASE, **options})


@pytest.fixture(scope="module")
def site(module_rig, tiny):
    return Site(module_rig, tiny())


@pytest.fixture(scope="module")
def failed_over(site):
    """An answer for each sampler. One death of their worker has interrupted them all."""
    site.worker.faults.hold("slow", 0.01)
    streams = {name: site.client.stream(PROMPT, **{**BASE, **options}) for name, options in SAMPLERS.items()}
    # They begin together, or the first could end before the last has its tokens.
    site.worker.faults.hold("hang", True)
    before = site.client.status().requests
    with ThreadPoolExecutor(len(streams)) as pool:
        reads = [pool.submit(read_tokens, stream, 10) for stream in streams.values()]
        try:
            site.coordinator.wait_for(lambda status: status.requests == before + len(streams), "every stream")
        finally:
            site.worker.faults.release("hang")
        for read in reads:
            read.result()
    site.worker.kill()
    site.worker.faults.heal()
    site.worker.start()
    return {name: stream.result() for name, stream in streams.items()}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_survives_a_failover(site, failed_over, name):
    answer, options = failed_over[name], SAMPLERS[name]
    assert (reasons(answer)[0], answer.trace.replayed >= 10) == ("decode_lost", True)
    assert answer.tokens == site.generate(**options).tokens
    # Without its first option the answer is another, so that option was in force.
    assert answer.tokens != site.generate(**dict(list(options.items())[1:])).tokens


def test_mirostat_survives_a_resume(site):
    sampling = pb.Sampling(seed=3, ignore_eos=True, **SAMPLERS["mirostat_2"])
    request = pb.GenerateRequest(prompts=[{"text": PROMPT}], sampling=sampling, max_tokens=40)
    with grpc.insecure_channel(site.coordinator.address) as channel:
        generate = InferenceServiceStub(channel).Generate
        whole = [token for event in generate(request) for token in event.delta.tokens]
        request.max_tokens = 15
        first, *events = generate(request)
        request.max_tokens = 40
        delivered, mu = {0: pb.TokenIds(ids=whole[:15])}, {0: events[-1].delta.mirostat_mu}
        request.resume.CopyFrom(pb.Resume(started=first.started, delivered=delivered, mirostat_mu=mu))
        assert [token for event in generate(request) for token in event.delta.tokens] == whole[15:]


def test_a_bias_by_text_reaches_each_of_its_tokens(site):
    assert set(site.generate(logit_bias={}, text_bias={"xy": 100}).text) == {"x", "y"}


def test_a_stop_token_ends_the_answer_and_adds_no_text(site):
    answer = site.generate(stop_token_ids=text_tokens("c"), min_tokens=5)
    assert (answer.finish_reason, answer.tokens[-1:], "c" in answer.text) == ("stop", text_tokens("c"), False)
    assert 5 < len(answer.tokens) == len(answer.text) + 1


def test_what_a_schema_could_not_enforce_is_in_the_trace(site):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2, "uniqueItems": True}
    (loosened,) = site.generate(json_schema=schema, strict=False, ignore_eos=False).trace.loosened
    assert "uniqueItems" in loosened


def test_an_answer_ends_before_a_line_with_too_little_indentation(site):
    answer = site.generate(regex=r"a\n  b\n  c\n d\n  e", n_indent=2, ignore_eos=False)
    assert (answer.text.rstrip(), answer.finish_reason) == ("a\n  b\n  c", "length")


@pytest.mark.parametrize(
    ("limit_ms", "text", "reason"), [(1, "abcdefgh\n", "length"), (600_000, "abcdefgh\ni", "stop")]
)
def test_an_answer_that_is_out_of_time_ends_with_its_line(site, limit_ms, text, reason):
    site.worker.faults.hold("slow", 0.05)
    answer = site.generate(regex=r"abcdefgh\ni", t_max_predict_ms=limit_ms, ignore_eos=False)
    site.worker.faults.heal()
    assert (answer.text, answer.finish_reason) == (text, reason)
