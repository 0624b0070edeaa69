"""Requests that are about their prompt: its logprobs, and warming the cache with it."""

import re

import pytest

from kvrelay_chaos.tiny_models import BOS
from support import TOLERANCE, fresh_prompt, text_tokens, unsplit_logprobs


def test_echo_scores_a_prompt_as_a_bare_context_does(front, pair):
    prompt = fresh_prompt(300)
    rows = unsplit_logprobs(pair.model, prompt[:1], prompt[1:])
    choice = front.complete([prompt], echo=True, logprobs=1, max_tokens=1, temperature=0).choices[0]
    values, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
    assert (len(values), values[0], tops[0]) == (301, None, None)
    assert values[1:-1] == pytest.approx(rows[range(299), prompt[1:]], abs=TOLERANCE)
    assert [max(top.values()) for top in tops[1:-1]] == pytest.approx(rows.max(axis=1), abs=TOLERANCE)


@pytest.mark.parametrize("stream", [False, True])
def test_echo_repeats_the_text_and_gives_offsets_in_it(front, stream):
    answer = front.complete("é</s>b", echo=True, logprobs=0, regex="c", stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert "".join(choice.text for choice in choices) == "é</s>bc"
    assert [offset for choice in choices for offset in choice.logprobs.text_offset] == [0, 0, 0, 1, 5, 6, 7]
    assert front.complete([BOS, *text_tokens("ab")], echo=True, max_tokens=0).choices[0].text == "<s>ab"


def test_prompt_logprobs_in_vllms_form_are_those_of_grpc(front, pair):
    messages = [{"role": "user", "content": "Hi"}]
    first, *expected = pair.client.generate(messages=messages, prompt_logprobs=2, max_tokens=0).prompt_logprobs
    nothing, *entries = front.chat(messages, prompt_logprobs=2, max_tokens=1).prompt_logprobs
    assert (first.chosen.token, nothing) == (BOS, None)
    for given, entry in zip(entries, expected, strict=True):
        assert given[str(entry.chosen.token)]["logprob"] == pytest.approx(entry.chosen.logprob, abs=TOLERANCE)
        assert sorted(other["rank"] for other in given.values() if other["rank"]) == [1, 2]


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses", "/completion"]
)
def test_no_tokens_at_all_warms_the_cache(front, path):
    text = f"{path} " * 40
    body = (
        {"prompt": text}
        if path in ("/v1/completions", "/completion")
        else {"messages": [{"role": "user", "content": text}], "input": text}
    )
    body["cache_salt"] = path
    warmed, answered = (front.http.post(path, json=body | {"max_tokens": n, "priority": 1}).json() for n in (0, 1))
    assert warmed["kvrelay"]["cached_tokens"] == 0
    assert answered["kvrelay"]["cached_tokens"] == warmed["kvrelay"]["prompt_tokens"]
    with front.http.stream("POST", path, json=body | {"max_tokens": 0, "stream": True}) as response:
        assert re.search('"(predicted_n|output_tokens)":0.*"kvrelay"', response.read().decode())
