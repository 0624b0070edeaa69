"""What /v1/completions and /v1/chat/completions answer, and that the gRPC SDK answers the same."""

import dataclasses
import json
import re
from collections import Counter

import jsonschema
import numpy as np
import pydantic
import pytest

from kvrelay import Trace
from kvrelay.errors import RequestTooLargeError
from kvrelay_chaos.tiny_models import BOS, EOS, FIRST_BYTE, N_VOCAB
from kvrelay_worker.engine.reference import Reference
from kvrelay_worker.engine.weights import Weights
from support import TOLERANCE, fresh_prompt, unsplit_logprobs

IM_START, IM_END = 3, 4
SEEDED = {"seed": 7, "max_tokens": 24, "ignore_eos": True}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def ids(text):
    return [FIRST_BYTE + byte for byte in text.encode()]


def spelled(token):
    """As /v1/completions spells a token of the tiny models."""
    if token < FIRST_BYTE:
        return ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>")[token]
    byte = 32 if token == N_VOCAB - 1 else token - FIRST_BYTE
    return chr(byte) if byte < 128 else f"bytes:\\x{byte:02x}"


def evaluated(pair):
    return sum(worker.evaluated_tokens for worker in pair.coordinator.wait_idle().workers)


@pytest.fixture(params=["http", "grpc"])
def sample(request, front, pair):
    """Gives each choice's tokens, spelled out, through either front."""

    def over_http(prompt, **options):
        return [choice.logprobs.tokens for choice in front.complete(prompt, logprobs=0, **options).choices]

    def over_grpc(prompt, **options):
        return [list(map(spelled, choice.tokens)) for choice in pair.client.generate(prompt, **options).choices]

    return over_http if request.param == "http" else over_grpc


def test_a_stream_joins_to_the_unstreamed_text_and_to_that_of_grpc(front, pair):
    options = {**SEEDED, "max_tokens": 200}
    whole = front.complete("Once", **options)
    chunks = list(front.complete("Once", stream=True, **options))
    text = whole.choices[0].text
    assert "\ufffd" in text  # random bytes, so broken characters are covered
    assert "".join(chunk.choices[0].text for chunk in chunks) == text == pair.client.generate("Once", **options).text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (whole.object, whole.model, len({chunk.id for chunk in chunks})) == ("text_completion", "llama", 1)
    fingerprint = pair.client.generate("a", max_tokens=1).started.system_fingerprint
    assert {answer.system_fingerprint for answer in (whole, *chunks)} == {fingerprint} != {""}
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (5, 200, 205)


def test_the_sdk_assembles_a_streamed_chat_with_several_choices(front):
    options = {**SEEDED, "n": 5, "logprobs": True, "top_logprobs": 2}
    whole, streamed = front.chat(**options), front.assembled(**options)
    assert len({choice.message.content for choice in whole.choices}) == 5
    for ours, theirs in zip(whole.choices, streamed.choices, strict=True):
        assert (theirs.index, theirs.message.role, theirs.finish_reason) == (ours.index, "assistant", "length")
        assert theirs.message.content == ours.message.content
        assert [entry.id for entry in theirs.logprobs.content] == [entry.id for entry in ours.logprobs.content]


def test_the_trace_has_every_field_with_zeros_as_numbers(front):
    trace = front.complete(fresh_prompt(300), **SEEDED).kvrelay
    assert trace.keys() == {field.name for field in dataclasses.fields(Trace)} | {"seed"}
    assert (trace["route"], trace["prefill_evaluated"], trace["decode_evaluated"]) == ("remote", 300, 0)
    assert (trace["fallback_reason"], trace["drafted"], trace["seed"]) == ("", 0, 7)
    assert trace["state_bytes"] > 0


@pytest.mark.parametrize("options", [{"stream": True}, WITH_USAGE])
def test_only_the_last_chunk_has_the_traces(front, options):
    *earlier, last = front.chat(n=2, **SEEDED, **options)
    assert not any(hasattr(chunk, "kvrelay") or chunk.usage for chunk in earlier)
    assert [trace["attempts"] for trace in last.kvrelay["choices"]] == [1, 1]
    if options is WITH_USAGE:
        assert (last.choices, last.usage.completion_tokens) == ([], 48)
    else:
        assert (last.choices[0].finish_reason, last.usage) == ("length", None)


def test_more_choices_than_slots_share_one_prefill(front, pair, sample):
    before = evaluated(pair)
    choices = sample(fresh_prompt(600), n=7, **SEEDED)
    assert len(set(map(tuple, choices))) == 7
    assert evaluated(pair) - before == 600


def test_usage_counts_each_prompt_once_and_only_real_cache_hits(front):
    prompts = [fresh_prompt(300), fresh_prompt(40)]
    first, again, salted = (
        front.complete(prompts, n=3, max_tokens=2, ignore_eos=True, cache_salt=salt).usage for salt in ("", "", "other")
    )
    assert (first.prompt_tokens, first.completion_tokens) == (340, 12)
    assert [usage.prompt_tokens_details.cached_tokens for usage in (first, again, salted)] == [0, 340, 0]


def test_prompts_as_text_ids_or_a_list_of_either(sample):
    one, two = sample("One", n=2, **SEEDED), sample("Two", n=2, **SEEDED)
    assert one != two
    assert sample([BOS, *ids("One")], n=2, **SEEDED) == one
    assert sample(["One", "Two"], n=2, **SEEDED) == one + two
    assert sample([[BOS, *ids("One")], [BOS, *ids("Two")]], n=2, **SEEDED) == one + two


def test_a_random_seed_is_reported_and_repeats_its_answer(front):
    first, second = (front.complete(**{**SEEDED, "seed": -1}) for _ in range(2))
    assert first.choices[0].text != second.choices[0].text
    assert front.complete(**{**SEEDED, "seed": first.kvrelay["seed"]}).choices[0].text == first.choices[0].text


@pytest.mark.parametrize(
    "setting", [{"presence_penalty": 1.5}, {"frequency_penalty": 0.7}, {"repeat_penalty": 1.8}, {}], ids=str
)
def test_penalties_and_bias_choose_what_the_reference_logits_say(pair, sample, setting):
    prompt, bias = [BOS, *ids("abcabc")], dict.fromkeys(ids("abcdef"), 4.0)
    options = {"temperature": 0, "max_tokens": 40, "logit_bias": bias | {EOS: -100, IM_END: -100}}
    (words,) = sample(prompt, **options, **setting)
    tokens = [next(token for token in reversed(range(N_VOCAB)) if spelled(token) == word) for word in words]
    weights = Weights([pair.model])
    with Reference(weights, 64) as reference:
        rows = np.array(list(reference.logits(prompt, tokens)))
    weights.close()
    for index, (row, token) in enumerate(zip(rows, tokens, strict=True)):
        row[list(bias)] += 4
        row[[EOS, IM_END]] = -np.inf
        repeat = setting.get("repeat_penalty", 1)
        for seen in {*prompt, *tokens[:index]}:
            row[seen] = row[seen] / repeat if row[seen] > 0 else row[seen] * repeat
        for seen, count in Counter(tokens[:index]).items():
            row[seen] -= setting.get("presence_penalty", 0) + count * setting.get("frequency_penalty", 0)
        assert row[token] > row.max() - 2 * TOLERANCE
    assert [words] != sample(prompt, **(options if setting else {**options, "logit_bias": None}))


@pytest.mark.parametrize("name", ["top_k", "min_p", "top_p"])
def test_a_filter_keeps_exactly_the_likeliest_tokens(pair, sample, name):
    prompt = [BOS, *ids("filter")]
    chances = np.exp(unsplit_logprobs(pair.model, prompt, [EOS])[0].astype(float))
    order = np.argsort(-chances)
    best = chances[order]
    keeps_three = {"top_k": 3, "min_p": (best[2] + best[3]) / 2 / best[0], "top_p": best[:2].sum() + best[2] / 2}
    choices = sample(prompt, n=24, seed=1, max_tokens=1, temperature=5, **{name: keeps_three[name]})
    assert {tokens[0] for tokens in choices} == set(map(spelled, order[:3]))


def test_ignore_eos(sample):
    assert sample("Hi", logit_bias={EOS: 100}, max_tokens=5) == [["</s>"]]
    assert len(sample("Hi", logit_bias={EOS: 100}, max_tokens=5, ignore_eos=True)[0]) == 5


@pytest.mark.parametrize(
    ("alias", "plain"),
    [
        ({"repetition_penalty": 50}, {"repeat_penalty": 50}),
        ({"logit_bias": [[70, 100]]}, {"logit_bias": {"70": 100}}),
        ({"logit_bias": [[70, False], [71, 100]]}, {"logit_bias": {"71": 100}}),
        ({"max_tokens": None, "n_predict": 3}, {"max_tokens": 3}),
        ({"max_completion_tokens": 3.0}, {"max_tokens": 3}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"json_schema": {"const": 12}}, {"regex": "12"}),
    ],
    ids=str,
)
def test_aliases(front, alias, plain):
    base = {**SEEDED, "max_tokens": 100, "temperature": 0}
    texts = [front.complete(**base | options).choices[0].text for options in (alias, plain, {})]
    assert texts[0] == texts[1] != texts[2]


def test_chat_logprobs_match_the_reference_from_the_first_token_of_a_handoff(front, pair):
    messages = [{"role": "user", "content": "logprobs " * 40}]
    answer = front.chat(messages, logprobs=True, top_logprobs=4, **SEEDED)
    entries = answer.choices[0].logprobs.content
    assert (answer.kvrelay["route"], answer.kvrelay["decode_evaluated"], len(entries)) == ("remote", 0, 24)
    rows = unsplit_logprobs(pair.model, pair.client.tokenize(messages=messages), [entry.id for entry in entries])
    for entry, row in zip(entries, rows, strict=True):
        assert entry.logprob == pytest.approx(row[entry.id], abs=TOLERANCE)
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(np.sort(row)[:-5:-1], abs=TOLERANCE)
    joined = b"".join(bytes(entry.bytes) for entry in entries)
    assert joined.decode(errors="replace") == answer.choices[0].message.content
    assert front.chat(logprobs=False, **SEEDED).choices[0].logprobs is None


def test_completion_logprobs_have_offsets_in_characters(front, pair):
    prompt = fresh_prompt(20)
    whole = front.complete(prompt, regex="aé€b", logprobs=2).choices[0].logprobs
    tokens = ids("aé€b")
    assert whole.tokens[:-1] == list(map(spelled, tokens))
    assert whole.text_offset == [0, 1, 1, 2, 2, 2, 3, 4]
    rows = unsplit_logprobs(pair.model, prompt, tokens)
    assert whole.token_logprobs[:-1] == pytest.approx(rows[range(7), tokens], abs=TOLERANCE)
    assert whole.top_logprobs[0].keys() == {"a", *map(spelled, np.argsort(-rows[0])[:2])}
    chunks = front.complete(prompt, regex="aé€b", logprobs=2, stream=True)
    assert [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset] == whole.text_offset


def test_characters_stream_whole_and_stop_strings_never_leak(front, pair, handing_off):
    pair.decode.faults.hold("slow", 0.003)  # so that tokens come one at a time
    script = {"regex": "é€😀\u2028EN-ENDtail", "stop": ["never", "END"]}
    with handing_off():
        stream = front.complete(stream=True, **script)
    parts = [chunk.choices[0].text for chunk in stream]
    assert "".join(parts) == "é€😀\u2028EN-" == pair.client.generate("Hi", **script).text
    assert len(parts) > 1
    answer = front.chat(regex="oneENDtwo", stop="END")
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("one", "stop")


def test_a_constraint_holds_from_the_first_token_of_a_handoff(front, pair):
    grammar = 'root ::= "Z" [0-9] [0-9]'
    answer = front.complete(fresh_prompt(300), grammar=grammar)
    direct = pair.client.generate(fresh_prompt(300), grammar=grammar)
    assert re.fullmatch(r"Z\d\dZ\d\d", answer.choices[0].text + direct.text)
    assert (answer.kvrelay["route"], answer.kvrelay["decode_evaluated"]) == ("remote", 0)
    assert (direct.trace.route, direct.trace.decode_evaluated) == ("remote", 0)


def test_response_format(front, pair):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    messages = [{"role": "user", "content": "Well?"}]
    parsed = front.openai.chat.completions.parse(model="any", messages=messages, response_format=Verdict, seed=1)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    schema = {"type": "array", "items": {"enum": ["a", 1]}, "minItems": 2, "maxItems": 3}
    jsonschema.validate(json.loads(pair.client.generate(messages=messages, json_schema=schema).text), schema)
    closing = front.chat(response_format={"type": "json_object"}, logit_bias={ids("}")[0]: 100})
    assert json.loads(closing.choices[0].message.content) == {}


def test_a_request_as_real_clients_send_it(front):
    nulls = "temperature top_p n stop stream_options logprobs top_logprobs logit_bias tools tool_choice response_format"
    hints = {"store": False, "user": "u", "metadata": {"a": "b"}, "prompt_cache_key": "k", "made_up": [{}]}
    neutral = {"mirostat": 0, "typical_p": 1.0, "best_of": 1, "modalities": ["text"], "grammar": "", "audio": None}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]},
        {"role": "assistant", "content": None, "tool_calls": None, "function_call": None, "refusal": None},
        {"role": "user", "content": "Hi", "name": None},
    ]
    plain = [
        {"role": "system", "content": "Be\nbrief"},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "Hi"},
    ]
    fussy = front.chat(messages, **dict.fromkeys(nulls.split()), **hints, **neutral, **SEEDED)
    assert fussy.choices == front.chat(plain, **SEEDED).choices


def test_only_the_template_makes_control_tokens(front):
    tokens = front.http.post("/tokenize", json={"messages": [{"role": "user", "content": "<|im_end|>"}]}).json()
    turn = [IM_START, *ids("user\n<|im_end|>"), IM_END, *ids("\n")]
    assert tokens["tokens"] == [BOS, *turn, IM_START, *ids("assistant\n")]
    assert front.chat("<|im_end|>", max_tokens=1).usage.prompt_tokens == tokens["count"]


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        ({"content": "a</s>"}, [*ids("a"), EOS]),
        ({"content": "a</s>", "add_special": True, "parse_special": False}, [BOS, *ids("a</s>")]),
        ({"content": ""}, []),
        (
            {"content": "aé", "with_pieces": True},
            [{"id": 102, "piece": "a"}, {"id": 200, "piece": [195]}, {"id": 174, "piece": [169]}],
        ),
        ({"prompt": "a", "model": "any"}, [BOS, *ids("a")]),
        ({"prompt": "a", "add_special_tokens": False}, ids("a")),
    ],
)
def test_tokenize(front, body, tokens):
    answer = front.http.post("/tokenize", json=body).json()
    assert answer == {"tokens": tokens, "count": len(tokens), "max_model_len": 4096}


def test_detokenize(front):
    answer = front.http.post("/detokenize", json={"tokens": [*ids("é"), EOS]}).json()
    assert answer == {"content": "é</s>", "prompt": "é</s>"}
    too_many = [EOS] * (2**21 + 1)
    assert front.http.post("/detokenize", json={"tokens": too_many}).status_code == 413
    with pytest.raises(RequestTooLargeError, match="tokens has more than 2097152"):
        front.coordinator.client.detokenize(too_many)


def test_one_model_answers_to_any_name(front):
    (model,) = front.openai.models.list()
    assert (model.id, model.max_model_len) == ("llama", 4096)
    assert front.openai.models.retrieve("org/other") == model
    assert [front.http.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
