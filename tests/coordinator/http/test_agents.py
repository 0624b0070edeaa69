"""Messages and Responses through the official packages, on a tiny model that reasons until its budget stops it."""

import json
from typing import get_args

import anthropic
import openai
import pytest

from bodies import places, replaced
from kvrelay_chaos.tiny_models import FIRST_BYTE
from support import read_tokens
from worker.prompts.support import template

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
USER = {"role": "user", "content": "Weather?"}
ARGUMENTS = {"city": 'Zü"rich', "days": 3}
# It leaves a model no choice.
SCHEMA = {"type": "object", "properties": {k: {"enum": [v]} for k, v in ARGUMENTS.items()}, "required": list(ARGUMENTS)}
CLAUDE_TOOLS = [{"type": "web_search_20250305", "name": "web_search"}, {"name": "weather", "input_schema": SCHEMA}]
CODEX_TOOLS = [
    {"type": "web_search"},
    {"type": "namespace", "name": "sky", "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}]},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": 'a"\\nb'}},
]
# It says "a" wherever it may, and starts another call whenever it may.
MONOTONE = {"logit_bias": {FIRST_BYTE + ord("a"): 100, FIRST_BYTE + ord("<"): 50}}
THINKING = {"type": "enabled", "budget_tokens": 5}
ENDLESS = {"ignore_eos": True, **MONOTONE}


@pytest.fixture(scope="module")
def module_front(module_rig, tiny, front_of):
    path = module_rig.folder / "template.jinja"
    path.write_text("{% set think = 'open' if enable_thinking else 'off' %}" + template("hermes", reasons=True))
    for _ in range(2):
        module_rig.worker(tiny(), "both", chat_template=path, ctx=4096, slots=1, exact=True, temp=0, reasoning_budget=3)
    coordinator = module_rig.coordinator(http="127.0.0.1:0", worker_wait=0.5)
    coordinator.wait_ready()
    return front_of(coordinator)


@pytest.fixture
def front(module_front, module_rig):
    yield module_front
    for worker in module_rig.workers:
        worker.faults.heal()
    module_front.coordinator.wait_idle()
    assert "Traceback" not in module_front.coordinator.log()


@pytest.fixture
def claude(front):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(
        base_url=f"http://{front.address}", api_key="none", max_retries=0, http_client=transport
    ) as client:
        yield client


def messages(claude, **options):
    """The same message, whole and as the SDK assembles it from a stream."""
    options = {"model": "claude-any", "messages": [USER], "max_tokens": 200, "extra_body": MONOTONE} | options
    with claude.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    return claude.messages.create(**options), streamed


def responses(front, **options):
    options = {"model": "gpt-any", "input": [USER], "store": False, "extra_body": MONOTONE} | options
    with front.openai.responses.stream(**options) as stream:
        *_, last = stream
    return front.openai.responses.create(**options), last.response


def events(front, path, body):
    """Each has the name of its type."""
    with front.http.stream("POST", path, json=body | {"stream": True}) as response:
        assert response.status_code == 200
        for line in (lines := response.iter_lines()):
            if line:
                event = json.loads(next(lines).removeprefix("data: "))
                assert line == f"event: {event['type']}"
                yield event


def test_a_message_thinks_calls_and_goes_on(claude):
    options = {"tools": CLAUDE_TOOLS, "system": [{"type": "text", "text": "Rules " * 50}], "thinking": THINKING}
    for message in messages(claude, tool_choice={"type": "any", "disable_parallel_tool_use": True}, **options):
        thought, call = message.content
        assert (thought.thinking, bool(thought.signature)) == ("aaaaa", True)
        assert (call.name, call.input, message.stop_reason) == ("weather", ARGUMENTS, "tool_use")
        assert message.usage.output_tokens_details.thinking_tokens == len("aaaaa\n</think>")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny", "cache_control": {"type": "ephemeral"}}
    history = [USER, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    count = claude.beta.messages.count_tokens(model="any", messages=history, **options).input_tokens
    for message in messages(claude, messages=history, max_tokens=20, metadata={"user_id": "a"}, **options):
        usage = message.usage
        assert (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) == (count, 20)
        assert usage.cache_read_input_tokens >= 512
        assert (message.content[1].text, message.stop_reason) == ("aaaaaa", "max_tokens")


def test_calls_come_in_blocks_of_their_own(claude):
    for message in messages(claude, tools=CLAUDE_TOOLS, tool_choice={"type": "any"}, max_tokens=250):
        assert [call.input for call in message.content[:2]] == [ARGUMENTS] * 2
        assert (len({call.id for call in message.content}), message.stop_reason) == (3, "max_tokens")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop_sequences": ["x", "cd"], "extra_body": {"regex": "abcde"}}, ("ab", "stop_sequence", "cd")),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"const": 7}}}}, ("7", "end_turn", None)),
        ({"messages": [USER, {"role": "assistant", "content": "{"}], "max_tokens": 2}, ("aa", "max_tokens", None)),
    ],
)
def test_why_a_message_ends(claude, options, expected):
    for message in messages(claude, **options):
        assert (*(block.text for block in message.content), message.stop_reason, message.stop_sequence) == expected


def test_a_response_reasons_calls_and_goes_on(front):
    options = {"tools": CODEX_TOOLS, "instructions": "Rules", "reasoning": {"effort": "low"}}
    first = {"tool_choice": {"type": "function", "name": "sky.weather"}, "include": ["reasoning.encrypted_content"]}
    for response in responses(front, **options, **first):
        thought, call = response.output
        assert (thought.content[0].text, response.status) == ("aaa", "completed")
        assert (call.namespace, call.name, json.loads(call.arguments)) == ("sky", "weather", ARGUMENTS)
    sent_back = [
        item.model_dump(exclude={"content", "parsed_arguments"}, exclude_none=True) for item in response.output
    ]
    history = [USER, *sent_back, {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}]
    count = front.openai.responses.input_tokens.count(input=history, **options).input_tokens
    assert count == front.openai.responses.input_tokens.count(input=[USER, *history[2:]], **options).input_tokens + len(
        "<think>\naaa\n</think>\n\n"
    )
    for response in responses(front, input=history, tool_choice={"type": "custom", "name": "patch"}, **options):
        call, usage = response.output[1], response.usage
        assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", 'a"\nb')
        assert (usage.input_tokens, usage.output_tokens_details.reasoning_tokens) == (count, len("aaa\n</think>"))
        assert usage.input_tokens_details.cached_tokens > 256


def test_a_response_has_a_format_and_a_limit(front):
    form = {"format": {"type": "json_schema", "name": "x", "schema": {"const": 7}}}
    for response in responses(front, input="Hi", text=form, reasoning={"effort": "low", "summary": "auto"}):
        assert (response.output[0].summary[0].text, response.output_text) == ("aaa", "7")
    for response in responses(front, max_output_tokens=2):
        assert (response.output_text, response.incomplete_details.reason) == ("aa", "max_output_tokens")


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "Hello", "tool_choice": "none", "reasoning": {"effort": "low", "summary": "auto"}},
        {"tool_choice": {"type": "custom", "name": "patch"}, "reasoning": {"effort": "low"}},
        {"tool_choice": {"type": "function", "name": "sky.weather"}},
    ],
)
def test_response_events_fit_openais_types_and_add_up(front, fields):
    tools = [CODEX_TOOLS[1] | {"description": ""}, CODEX_TOOLS[2]]
    told = list(events(front, RESPONSES, {"input": "Hi", "tools": tools, **MONOTONE, **fields}))
    assert [event["sequence_number"] for event in told] == list(range(len(told)))
    told = [event for event in told if event["type"] != "keepalive"]
    kinds = get_args(get_args(openai.types.responses.ResponseStreamEvent)[0])
    by_type = {get_args(kind.model_fields["type"].annotation)[0]: kind for kind in kinds}
    for event in told:
        by_type[event["type"]].model_validate(event)
    output = told[-1]["response"]["output"]
    assert [event["item"] for event in told if event["type"] == "response.output_item.done"] == output
    for item in output:
        whole = item.get("arguments") or item.get("input") or (item.get("content") or item["summary"])[0]["text"]
        assert "".join(event.get("delta", "") for event in told if event.get("item_id") == item["id"]) == whole


def test_a_call_that_is_cut_off_is_never_done(front):
    body = {"input": "Hi", "tools": CODEX_TOOLS[1:2], "tool_choice": "required", "max_output_tokens": 60, **MONOTONE}
    *told, last = events(front, RESPONSES, body)
    assert (last["type"], last["response"]["output"][0]["status"]) == ("response.incomplete", "incomplete")
    assert "response.output_item.done" not in [event["type"] for event in told]


def test_a_call_that_is_cut_off_can_be_sent_back(front, claude):
    function = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
    cut = front.chat([USER], tools=[function], tool_choice="required", max_tokens=60, **MONOTONE).choices[0].message
    (call,) = cut.tool_calls
    with pytest.raises(json.JSONDecodeError):
        json.loads(call.function.arguments)
    history = [USER, cut.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Not JSON"}]
    assert front.chat(history, tools=[function], max_tokens=1).usage.completion_tokens == 1

    for message in messages(claude, tools=CLAUDE_TOOLS, tool_choice={"type": "any"}, max_tokens=60):
        assert (message.content[0].type, message.stop_reason) == ("tool_use", "max_tokens")
        history = [USER, {"role": "assistant", "content": message.content}]
        assert claude.messages.create(model="any", messages=history, tools=CLAUDE_TOOLS, max_tokens=1).content

    for response in responses(front, tools=CODEX_TOOLS[1:2], tool_choice="required", max_output_tokens=60):
        (call,) = response.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Not JSON"}
        history = [USER, call.model_dump(exclude_none=True), result]
        assert front.openai.responses.create(model="any", input=history, max_output_tokens=1).usage.output_tokens == 1


def test_a_chat_calls_the_one_custom_tool_that_is_allowed(front):
    form = {"type": "grammar", "grammar": {"syntax": "regex", "definition": 'a"\\nb'}}
    patch = {"type": "custom", "custom": {"name": "patch", "format": form}}
    tools = [{"type": "function", "function": {"name": "a"}}, patch]
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [patch]}}
    options = {"tools": tools, "tool_choice": only, "parallel_tool_calls": False, **MONOTONE}
    answer = front.chat([USER], **options)
    (call,) = answer.choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", 'a"\nb')
    (streamed,) = [
        part for chunk in front.chat([USER], stream=True, **options) for part in chunk.choices[0].delta.tool_calls or ()
    ]
    assert (streamed.type, streamed.custom) == ("custom", {"name": "patch", "input": 'a"\nb'})
    assert answer.usage.prompt_tokens == front.chat([USER], tools=tools, max_tokens=1).usage.prompt_tokens
    history = [
        USER,
        answer.choices[0].message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "Done"},
    ]
    prompt = front.http.post("/apply-template", json={"messages": history, "tools": tools}).json()["prompt"]
    assert json.dumps({"name": "patch", "arguments": {"input": 'a"\nb'}}) in prompt


def test_integers_of_any_size_survive_a_schema_and_a_call(front, claude):
    big = 2**63 - 25
    tool = {"name": "f", "input_schema": {"type": "object", "properties": {"id": {"const": big}}, "required": ["id"]}}
    for message in messages(claude, tools=[tool], tool_choice={"type": "tool", "name": "f"}):
        assert message.content[0].input == {"id": big}


def test_defaults_and_reasoning_are_the_same_in_chats_and_over_grpc(front):
    client = front.coordinator.client
    greedy = client.generate("Hi", max_tokens=12, temperature=0).tokens
    assert client.generate("Hi", max_tokens=12).tokens == greedy
    assert client.generate("Hi", max_tokens=12, temperature=5, seed=1).tokens != greedy
    options = {"reasoning_effort": "low", "regex": "ok", **MONOTONE}
    assert client.generate(messages=[USER], **options).choices[0].reasoning == "aaa"
    answer = front.chat([USER], thinking_budget_tokens=4, **options)
    assert (answer.choices[0].message.reasoning_content, answer.choices[0].message.content) == ("aaaa", "ok")
    assert answer.usage.completion_tokens_details.reasoning_tokens == len("aaaa\n</think>")


def test_a_full_context_is_told_as_each_agent_understands_it(front, claude):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 5\d+ tokens > 4096 maximum"):
        messages(claude, system="a" * 5000)
    *_, last = events(front, RESPONSES, {"input": "a" * 5000})
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    with pytest.raises(openai.APIError, match="maximum context length"):
        responses(front, input="a" * 5000)
    filled = claude.messages.create(model="any", system="a" * 4000, messages=[USER], max_tokens=99, extra_body=ENDLESS)
    assert filled.stop_reason == "model_context_window_exceeded"


def asking(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("path", "fields", "field"),
    [
        (MESSAGES, {"messages": []}, "messages"),
        (MESSAGES, {"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        (
            MESSAGES,
            asking({"type": "image", "source": {"type": "base64", "data": "!"}}),
            "messages[0].content[0].source.data",
        ),
        (
            MESSAGES,
            {"system": "a", **asking({"type": "image", "source": {"type": "url", "url": "data:,"}})},
            "messages[0]",
        ),
        (MESSAGES, asking({"type": "document", "source": {"type": "base64"}}), "messages[0].content[0].source.type"),
        (MESSAGES, {"tools": CLAUDE_TOOLS[:1]}, "tools[0].type"),
        (MESSAGES, {"tools": [*CLAUDE_TOOLS, {"name": "f", "input_schema": {"type": "string"}}]}, "tools[2]"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
        (MESSAGES, {"stop_sequences": ["a"] * 65}, "stop_sequences"),
        (MESSAGES, {"n": 2}, "n"),
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        (RESPONSES, {"input": None}, "input"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        (RESPONSES, {"tools": CODEX_TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        (RESPONSES, {"reasoning": {"effort": "lots"}}, "reasoning.effort"),
        (RESPONSES, {"max_output_tokens": -2}, "max_output_tokens"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
        (RESPONSES, {"metadata": {"a": float("nan")}}, "metadata"),
    ],
)
def test_a_bad_field_is_named_as_the_client_wrote_it(front, path, fields, field):
    response = front.http.post(path, content=json.dumps({"messages": [USER], "input": "Hi", "max_tokens": 1} | fields))
    body = response.json()
    assert (response.status_code, body["error"]["type"]) == (400, "invalid_request_error")
    if path == MESSAGES:
        assert (body["type"], body["error"]["message"].split()[0].rstrip(":")) == ("error", field)
    else:
        assert body["error"]["param"] == field


@pytest.mark.parametrize("path", [f"{MESSAGES}/count_tokens", f"{RESPONSES}/input_tokens"])
def test_no_value_anywhere_is_a_server_error(front, path):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "1"}]}
    messages_body = {
        "system": "Rules",
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, call]},
            {"role": "user", "content": [result]},
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": THINKING,
    }
    responses_body = {
        "input": [
            {"type": "reasoning", "encrypted_content": "kvrelay:SG0="},
            {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "x"},
            {"type": "custom_tool_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "1"}]},
        ],
        "tools": CODEX_TOOLS[2:],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "patch"}]},
        "include": ["x"],
    }
    body = messages_body if path.startswith(MESSAGES) else responses_body
    assert front.http.post(path, json=body).json()["input_tokens"] > 100
    for place in list(places(body))[1:]:
        for junk in (None, float("nan"), "\ud800", [[]], {"a": None}):
            response = front.http.post(path, content=json.dumps(replaced(body, place, junk)))
            assert response.status_code in (200, 400), (place, junk)


def test_anthropics_client_lists_models_and_misses_routes(claude):
    assert [model.max_input_tokens for model in claude.models.list()] == [4096]
    with pytest.raises(anthropic.NotFoundError) as caught:
        claude.messages.batches.list()
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "not_found_error")


def test_a_budget_outlives_a_worker_and_streams_end_in_errors_with_the_last(front, module_rig):
    client, options = front.coordinator.client, {"messages": [USER], "reasoning_budget": 60, "regex": "ok", **MONOTONE}
    expected = client.generate(**options)
    front.coordinator.wait_idle()  # or its worker could still seem to be the busy one
    for worker in module_rig.workers:
        worker.faults.hold("slow", 0.02)
    with client.stream(**options) as stream:
        read_tokens(stream, 5)
        busy = next(worker.id for worker in client.status().workers if worker.slots_busy)
        first, second = sorted(module_rig.workers, key=lambda worker: worker.name != busy)
        first.kill()
        answer = stream.result()
    assert (answer.tokens, answer.choices[0].reasoning, answer.trace.attempts) == (expected.tokens, "a" * 60, 2)

    streams = [events(front, path, {"messages": [USER], "input": "Hi", **ENDLESS}) for path in (MESSAGES, RESPONSES)]
    assert [next(stream)["type"] for stream in streams] == ["message_start", "response.created"]
    second.freeze()
    for stream, ping in zip(streams, ("ping", "keepalive"), strict=True):
        assert any(event["type"] == ping for event in stream)
    second.kill()
    (*_, message), (*_, response) = streams
    assert (message["type"], message["error"]["type"]) == ("error", "overloaded_error")
    assert (response["type"], response["response"]["error"]["code"]) == ("response.failed", "unavailable")
    for worker in module_rig.workers:
        worker.start()
    front.coordinator.wait_ready()
