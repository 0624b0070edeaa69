"""llama-server's own routes, and the flags that make a coordinator behave as it does."""

import json
import warnings

import openai
import pytest

from kvrelay_chaos.tiny_models import BOS, EOS, FIRST_BYTE
from support import fresh_prompt

SEEDED = {"seed": 7, "ignore_eos": True}
USER = {"role": "user", "content": "Hi"}


def post(front, path, **body):
    response = front.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def each_chunk(front, path, **body):
    with front.stream(body, path) as response:
        yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def chunks(front, path, **body):
    return list(each_chunk(front, path, **body))


def test_a_completion_is_the_answer_of_grpc_whole_and_streamed(front, pair):
    prompt = fresh_prompt(300)
    whole = post(front, "/completion", prompt=prompt, n_predict=12, return_tokens=True, **SEEDED)
    *told, last = chunks(front, "/completion", prompt=prompt, n_predict=12, **SEEDED)
    expected = pair.client.generate(prompt, max_tokens=12, **SEEDED)
    assert whole["tokens"] == [token for chunk in told for token in chunk["tokens"]] == expected.tokens
    assert whole["content"] == "".join(chunk["content"] for chunk in told) == expected.text
    assert [chunk["stop"] for chunk in (*told, last)] == [False] * len(told) + [True]
    for result, cached in ((whole, 0), (last, 300)):
        assert (result["stop_type"], result["truncated"], result["tokens_evaluated"]) == ("limit", False, 300)
        assert [result["timings"][name] for name in ("cache_n", "prompt_n", "predicted_n")] == [
            cached,
            300 - cached,
            12,
        ]
        assert (result["generation_settings"]["seed"], result["generation_settings"]["n_predict"]) == (7, 12)
    timings = whole["timings"]
    assert timings["predicted_per_second"] == pytest.approx(11_000 / whole["kvrelay"]["decode_ms"])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"regex": "a\nb"}, ("a\nb", "eos", "", True)),
        ({"regex": "abc", "stop": ["bc"]}, ("a", "word", "bc", False)),
        ({"regex": "abc", "stop_token_ids": [FIRST_BYTE + ord("b")]}, ("a", "eos", "", False)),
        ({"regex": "a\n  b\n c", "n_indent": 2}, ("a\n  b\n ", "limit", "", True)),
    ],
)
def test_why_a_completion_ends(front, fields, expected):
    result = post(front, "/completion", prompt="Hi", **fields)
    assert (result["content"], result["stop_type"], result["stopping_word"], result["has_new_line"]) == expected


def test_a_full_context_is_truncated_and_a_longer_prompt_is_refused_in_llama_servers_words(front):
    assert post(front, "/completion", prompt=fresh_prompt(4090), **SEEDED)["truncated"]
    error = front.http.post("/completion", json={"prompt": fresh_prompt(4100)}).json()["error"]
    assert (error["type"], error["n_prompt_tokens"], error["n_ctx"]) == ("exceed_context_size_error", 4100, 4096)


@pytest.mark.parametrize("fields", [{"n_keep": -1}, {"n_keep": 24}, {"n_keep": 24, "window": 0}])
def test_llama_servers_fields_for_a_full_context_need_no_window(front, fields):
    assert post(front, "/completion", prompt="Hi", regex="abc", **fields)["content"] == "abc"


def test_keep_needs_a_window_and_n_keep_must_fit_one(front):
    for fields, param in (({"keep": 4}, "keep"), ({"n_keep": 60, "window": 64}, "n_keep")):
        assert front.http.post("/completion", json={"prompt": "Hi", **fields}).json()["error"]["param"] == param


def test_every_form_of_a_prompt(front):
    ids = [FIRST_BYTE + byte for byte in b"abc"]
    parts = {"content": [{"type": "text", "text": text} for text in ("a", "bc")]}
    forms = ["abc", [BOS, *ids], ["a", ids[1], "c"], [BOS, "ab", ids[2]], {"prompt_string": "abc"}, parts]
    results = post(front, "/completion", prompt=forms, n_predict=8, return_tokens=True, **SEEDED)
    assert [result["index"] for result in results] == list(range(6))
    assert [result["tokens"] for result in results] == [results[0]["tokens"]] * 6
    mixed = post(
        front,
        "/completion",
        prompt=forms[2],
        n_predict=8,
        response_fields=["content", "timings/predicted_n", "x"],
        **SEEDED,
    )
    assert mixed == {"content": results[0]["content"], "timings/predicted_n": 8}


def test_probabilities_come_one_token_to_a_chunk(front, pair):
    expected = pair.client.generate("Hi", max_tokens=9, logprobs=3, **SEEDED).logprobs
    *told, _ = chunks(front, "/completion", n_predict=9, n_probs=3, **SEEDED)
    for chunk, entry in zip(told, expected, strict=True):
        (given,) = chunk["completion_probabilities"]
        assert [given["id"], *(other["id"] for other in given["top_logprobs"])] == [
            e.token for e in (entry.chosen, *entry.top)
        ]
    sampled = post(front, "/completion", prompt="Hi", n_predict=1, n_probs=5, top_k=2, post_sampling_probs=True)
    top = sampled["completion_probabilities"][0]["top_probs"]
    assert (len(top), sum(other["prob"] for other in top)) == (2, pytest.approx(1))


def test_min_tokens_and_a_bias_by_text(front):
    result = post(front, "/completion", prompt="Hi", min_tokens=4, logit_bias=[[EOS, 100], ["z", 50]])
    assert (result["content"], result["stop_type"]) == ("zzzz", "eos")


def test_openais_client_needs_no_v1(front):
    bare, steered = (
        front.openai.copy(base_url=f"http://{front.address}"),
        {"model": "any", "extra_body": {"regex": "ok"}},
    )
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        assert bare.completions.create(prompt="Hi", **steered).choices[0].text == "ok"
    chat = bare.chat.completions.create(messages=[USER], **steered)
    assert (chat.choices[0].message.content, chat.timings["predicted_n"]) == ("ok", 3)
    assert bare.responses.create(input="Hi", **steered).output_text == "ok"
    assert [model.id for model in bare.models.list()] == [bare.models.retrieve("any").id]
    assert post(front, "/completions", prompt="Hi", regex="ok")["content"] == "ok"
    assert post(front, "/chat/completions/input_tokens", messages=[USER])["input_tokens"] == chat.usage.prompt_tokens


def test_timings_with_every_token(front, pair):
    pair.decode.faults.hold("slow", 0.01)
    options = {"timings_per_token": True, "max_tokens": 6, "regex": "a{9}"}
    for path, body in (
        ("/completion", {}),
        ("/v1/chat/completions", {"messages": [USER]}),
        ("/responses", {"input": "Hi", "prompt": None}),
    ):
        pair.decode.faults.hold("hang", True)  # tokens that come before the handoff is verified would share a chunk
        told = []
        for chunk in each_chunk(front, path, **options, **body):
            told.append(chunk)
            if "timings" in chunk:
                pair.decode.faults.release("hang")
        counts = [chunk["timings"]["predicted_n"] for chunk in told if "timings" in chunk]
        assert (counts, counts[-1], counts[0] < 6) == (sorted(counts), 6, True)
        assert not any("prompt_progress" in chunk for chunk in told)


def test_a_template_is_applied_with_or_without_the_assistants_turn(front, pair):
    turn = "<|im_start|>user\nHi<|im_end|>\n"
    opened = post(front, "/apply-template", messages=[USER])["prompt"]
    assert opened == f"{turn}<|im_start|>assistant\n" == pair.client.apply_template(messages=[USER])
    assert post(front, "/apply-template", messages=[USER], add_generation_prompt=False)["prompt"] == turn
    assert pair.client.tokenize(opened) == pair.client.tokenize(messages=[USER])


def test_props_and_slots(front, pair):
    props, described = front.http.get("/props").json(), pair.client.describe_model()
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (2, 4096)
    assert (props["model_path"], props["bos_token"]) == (str(pair.model), "<s>")
    assert "<|im_start|>" in props["chat_template"] == described.chat_template
    assert props["default_generation_settings"]["params"]["repeat_last_n"] == 64
    pair.decode.faults.hold("slow", 0.05)
    with front.connect({"prompt": "Hi", "ignore_eos": True}):
        pair.coordinator.wait_for(lambda status: status.workers[1].slots_busy == 1, "a busy slot")
        assert [slot["is_processing"] for slot in front.http.get("/slots?fail_on_no_slot=1").json()] == [True, False]


def test_the_coordinators_defaults_and_a_prefilled_answer(rig, pair, front, front_of):
    flagged = front_of(rig.coordinator([pair.decode], http="127.0.0.1:0", n_predict=5, seed=9, prefill_assistant=True))
    result, direct = (
        post(flagged, "/completion", prompt="Hi", ignore_eos=True),
        flagged.coordinator.client.generate("Hi", ignore_eos=True),
    )
    assert (
        (result["tokens_predicted"], result["kvrelay"]["seed"]) == (len(direct.tokens), direct.started.seed) == (5, 9)
    )
    result = post(flagged, "/completion", prompt="Hi", n_predict=7, **SEEDED)
    assert (result["tokens_predicted"], result["kvrelay"]["seed"]) == (7, 7)
    begun = [USER, {"role": "assistant", "content": "Well"}]
    assert post(flagged, "/apply-template", messages=begun)["prompt"].endswith("assistant\nWell")
    assert post(front, "/apply-template", messages=begun)["prompt"].endswith("Well<|im_end|>\n<|im_start|>assistant\n")
    with pytest.raises(openai.BadRequestError, match="two messages of the assistant"):
        flagged.chat([*begun, begun[1]])
