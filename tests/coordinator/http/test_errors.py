"""Bad requests get a status, a message in OpenAI's shape, and the name of the field as the client wrote it."""

import json

import openai
import pytest

from bodies import places, replaced
from kvrelay_common.limits import MAX_MESSAGE_BYTES

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
USER = {"role": "user", "content": "Hi"}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
VALID = {
    CHAT: {"messages": [USER], "max_tokens": 1},
    TEXT: {"prompt": "Hi", "max_tokens": 1},
    "/tokenize": {"content": "Hi"},
    "/completion": {"prompt": "Hi", "n_predict": 1},
    "/infill": {"input_prefix": "a", "n_predict": 1},
    "/detokenize": {"tokens": [70]},
}


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


BAD = [
    *(
        (CHAT, {name: value}, name)
        for name, values in {
            "temperature": [True, "1", float("nan"), float("inf"), 10**400, -1],
            "max_completion_tokens": [-2, True, 1.5, 2**31],
            "repetition_penalty": [0],
            "seed": [2**63],
            "n": [0, 129],
            "stream": ["true", 1],
            "model": [5, "\ud800"],
            "stop": [5, [None], ["\ud800"], ["a"] * 65],
            "logit_bias": [{"a": 101}, {"9999": 1}, {"-1": 1}, {"5": 101}, {"5": True}, [5], [[1.5, 1]], "5"],
            "logprobs": [1],
            "top_logprobs": [3],
            "messages": [None, [], "Hi", [USER] * 16385],
            "tool_choice": ["required", "any", 0, {}, tool(name="")],
            "chat_template_kwargs": [[], {"messages": 1}, nested(70), {"a": float("nan")}],
            "json_schema": [{"type": "nonsense"}, 5],
            "guided_regex": ["("],
            "grammar": ["root ::= missing", "a" * 300_000],
            "metadata": [nested(200)],
            "response_format": ["json"],
            "best_of": [2],
            "reasoning_effort": ["lots", 1],
            "thinking_budget_tokens": [-2, "5"],
            "n_keep": [1.5],
            "window": [True],
            "continue_final_message": [True],
            "audio": [{}],
            "mirostat": [3, False],
            "mirostat_mode": [3],
            "typical_p": [1.5],
            "min_tokens": [-1],
            "stop_token_ids": [[9999], 5],
            "repeat_last_n": [-2],
            "samplers": [5, ["top_k"] * 33],
            "n_probs": [5000],
            "prompt_logprobs": [-1],
            "priority": ["high", 2**31],
            "functions": [[{"name": "f"}]],
            "add_generation_prompt": ["no"],
            "echo": [True],
        }.items()
        for value in values
    ),
    (CHAT, {"logprobs": True, "top_logprobs": 5000}, "top_logprobs"),
    (CHAT, {"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
    (CHAT, {"messages": [USER, "Hi"]}, "messages[1]"),
    (CHAT, {"messages": [{"role": "user", "text": "Hi"}]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
    *(
        (CHAT, {"messages": [{**USER, "content": content}]}, "messages[0]")
        for content in (5, {}, ["Hi"], "\ud800", [{"type": "image_url", "image_url": {}}], [{"type": "text"}])
    ),
    (CHAT, {"dry_multiplier": 1, "dry_sequence_breakers": ["a" * 41]}, "dry_sequence_breakers"),
    (CHAT, {"xtc_probability": 1, "xtc_threshold": "x"}, "xtc_threshold"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "messages[0]"),
    (CHAT, {"tools": [tool(name="two words")]}, "tools[0].function.name"),
    (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0]"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format.json_schema.schema"),
    (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "regex"),
    *((TEXT, {"prompt": prompt}, "prompt") for prompt in (None, "", [], 5, [True], [9999], [-1], [5, ["a"]], [[]], {})),
    (TEXT, {"echo": True, "suffix": "end"}, "suffix"),
    (TEXT, {"reasoning_effort": "low"}, "reasoning_effort"),
    (TEXT, {"prompt": {"prompt_string": "a", "multimodal_data": ["AAAA"]}}, "prompt"),
    ("/completion", {"n_predict": -2}, "n_predict"),
    ("/completion", {"ignore_eos": True, "regex": "a"}, "ignore_eos"),
    ("/infill", {"input_extra": [{"filename": "a"}]}, "input_extra[0].text"),
    (TEXT, {"logprobs": True}, "logprobs"),
    (TEXT, {"logprobs": 262, "max_tokens": 1000, "ignore_eos": True}, "logprobs"),
    ("/tokenize", {"content": "\ud800"}, "content"),
    ("/tokenize", {"content": None}, "content"),
    ("/detokenize", {"tokens": [9999]}, "tokens"),
    ("/detokenize", {"model": "\ud800"}, "model"),
]


@pytest.mark.parametrize(("path", "fields", "param"), BAD, ids=[f"{case[2]}-{i}" for i, case in enumerate(BAD)])
def test_a_bad_field_is_named(front, path, fields, param):
    error = refusal(front.http.post(path, content=json.dumps(VALID[path] | fields)))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


def test_no_value_anywhere_is_a_server_error(front):
    body = {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "name": "f", "content": "1"},
        ],
        "tools": [tool(description="A", parameters={"properties": {"a": {"type": "string"}}, "required": ["a"]})],
        "tool_choice": tool(),
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
        "logit_bias": [[5, 1]],
    }
    assert front.http.post(CHAT, json=body | {"max_tokens": 1}).status_code == 200
    for path in list(places(body))[1:]:
        for junk in (None, True, 10**30, float("nan"), "\ud800", [[]], {"a": None}):
            response = front.http.post(CHAT, content=json.dumps(replaced(body, path, junk) | {"max_tokens": 1}))
            assert response.status_code == 200 or refusal(response)["param"], (path, junk)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b"prompt=Hi", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "\xed\xa0\x80"}', "not UTF-8"),
        (b"[" * 100_000, "nested"),
        (b'{"n": ' + b"9" * 5000 + b"}", "too many digits"),
    ],
    ids=lambda value: value[:12],
)
def test_a_body_that_cannot_be_read(front, data, cause):
    assert cause in refusal(front.http.post(TEXT, content=data))["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("headers", [{}, {"content-type": "application/x-www-form-urlencoded"}])
def test_json_is_read_as_curl_and_windows_send_it(front, encoding, headers):
    response = front.http.post("/tokenize", content='{"content": "é"}'.encode(encoding), headers=headers)
    assert response.json()["tokens"] == [200, 174]


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_gives_both_numbers(front, stream):
    with pytest.raises(openai.BadRequestError, match=r"5020 tokens.* 4096 tokens") as caught:
        front.chat("a" * 5000, stream=stream)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/v1/audio/speech", ""),
        ("/api/models", ""),
        ("/v1/v1/messages", ": the route is /v1/messages, so check the client's base URL"),
        ("/messages", ": the route is /v1/messages, so check the client's base URL"),
        ("/api/v1/models", ": the route is /v1/models, so check the client's base URL"),
        (f"{CHAT}/chat/completions", ": the route is /chat/completions, so check the client's base URL"),
        ("/v1//completions/", ": write it as /v1/completions"),
    ],
)
def test_an_unknown_route_blames_the_base_url_only_if_that_is_the_cause(front, path, advice):
    error = refusal(front.http.post(path), 404)
    assert (error["code"], error["message"]) == ("not_found", f"unknown route {path}{advice}")


def test_a_wrong_method(front):
    response = front.http.get(CHAT)
    assert (refusal(response, 405)["code"], response.headers["allow"]) == ("method_not_allowed", "POST")


def test_an_oversized_body_is_refused_before_it_is_sent(front):
    with front.connect(length=MAX_MESSAGE_BYTES + 1) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_body_that_turns_out_too_large(front):
    unannounced = (b" " * (1 << 20) for _ in range(33))
    assert refusal(front.http.post(TEXT, content=unannounced), 413)["code"] == "request_too_large"
    assert "commas" in refusal(front.http.post(TEXT, content=b"[" + b"0," * (1 << 21) + b"0]"), 413)["message"]
