"""What the SDK and each HTTP API make of a conversation, before anything is sent."""

import base64

import pytest

from kvrelay import InvalidRequestError, _requests
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.anthropic import request as messages_request
from kvrelay_coordinator.api.http.openai import chat as chat_request
from kvrelay_coordinator.api.http.responses import request as responses_request
from kvrelay_coordinator.api.http.responses.items import sealed
from kvrelay_coordinator.api.http.sampling import Sampling

URL, PNG = "https://images.invalid/a b.png?x=%41", b"\x89PNG\r\n"
USER, SEARCH = {"role": "user", "content": "Hi"}, {"name": "search", "input_schema": {}}
CACHED = {"cache_control": {"type": "ephemeral"}}
ROUTES = {
    "chat": chat_request.call,
    "messages": messages_request.call,
    "responses": lambda body: responses_request.call(body).call,
}


def translated(route, **body):
    return ROUTES[route](body).request


def messages(route, **body):
    return list(translated(route, **body).prompts[0].chat.messages)


def text(words, kind="text"):
    return {"type": kind, "text": words}


def said(role, content="", **fields):
    return pb.ChatMessage(role=role, content=content, **fields)


def test_a_conversation_of_claude_code():
    call = {"type": "tool_use", "id": "a", "name": "Bash", "input": {"command": "ls"}}
    thinking = [{"type": "thinking", "thinking": "Hm", "signature": "x"}, {"type": "redacted_thinking", "data": "x"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No such file", "is_error": True, **CACHED}
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    assert messages(
        "messages",
        system=[text("x-anthropic-billing-header: cc_version=2; cch=1f;"), text("One") | CACHED, text("Two")],
        messages=[
            {"role": "user", "content": [document, text("Hi")]},
            {"role": "assistant", "content": [*thinking, text("Looking"), call]},
            {"role": "user", "content": [result, text("Also")]},
            {"role": "system", "content": "Three"},
        ],
    ) == [
        said("system", "One\nTwo"),
        said("user", "T\nD\nHi"),
        said(
            "assistant",
            "Looking",
            reasoning_content="Hm",
            tool_calls=[{"id": "a", "name": "Bash", "arguments": '{"command": "ls"}'}],
        ),
        said("tool", "Error:\nNo such file", tool_call_id="a"),
        said("user", "Also"),
        said("system", "Three"),
    ]


@pytest.mark.parametrize(
    "reasoning",
    [
        {"content": [text("Hm", "reasoning_text")], "encrypted_content": None},
        {"summary": [], "encrypted_content": sealed("Hm")},
        {"summary": [text("Hm", "summary_text")], "encrypted_content": "gAAAA"},
    ],
)
def test_a_conversation_of_codex(reasoning):
    items = [
        {"type": "message", "role": "developer", "content": [text("Two", "input_text")]},
        {"role": "user", "content": "Hi"},
        {"type": "reasoning", **reasoning},
        {"type": "web_search_call", "status": "completed"},
        {"type": "message", "role": "assistant", "content": [text("Looking", "output_text")]},
        {"type": "function_call", "call_id": "a", "namespace": "git", "name": "log", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x\n"},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [text("2", "input_text")]},
    ]
    calls = [
        {"id": "a", "name": "git.log", "arguments": "{}"},
        {"id": "b", "name": "patch", "arguments": '{"input": "+x\\n"}'},
    ]
    assert messages("responses", instructions="One", input=items) == [
        said("system", "One"),
        said("developer", "Two"),
        said("user", "Hi"),
        said("assistant", "Looking", reasoning_content="Hm", tool_calls=calls),
        said("tool", "1", tool_call_id="a"),
        said("tool", "2", tool_call_id="b"),
    ]


@pytest.mark.parametrize(
    ("fields", "effort", "budget"),
    [
        ({}, "none", None),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "", 1024),
        ({"thinking": {"type": "adaptive"}}, "high", None),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low", None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, "", 0),
        ({"thinking": {"type": "between_tools"}}, "", 0),
    ],
)
def test_thinking(fields, effort, budget):
    chat = translated("messages", messages=[{"role": "user", "content": "Hi"}], **fields).prompts[0].chat
    assert (chat.reasoning_effort, chat.reasoning_budget if chat.HasField("reasoning_budget") else None) == (
        effort,
        budget,
    )


def test_tools_and_effort_may_change_along_a_conversation():
    old, new = ({"name": "f", "description": words, "input_schema": {}} for words in ("Old", "New"))
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": new}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "g"}},
    ]
    history = [{"role": "system", "content": changes, "output_config": {"effort": "low"}}]
    chat = translated("messages", messages=history, tools=[old], output_config={"effort": "max"}).prompts[0].chat
    assert ([tool.description for tool in chat.tools], chat.reasoning_effort) == (["New"], "low")
    assert chat.messages == [
        said("system", parts=[{"tool_reference": "f"}, {"text": "The tool g is no longer available."}])
    ]
    assert not chat.tools[0].deferred


def chat_of(route, **body):
    return translated(route, **{"input": "Hi", "messages": [USER]} | body).prompts[0].chat


def test_a_tool_that_comes_late_is_shown_where_it_comes():
    first, late = ({"type": "additional_tools", "tools": [{"type": "function", "name": name}]} for name in "ab")
    chat = chat_of("responses", input=[first, USER, late, USER])
    assert [(tool.name, tool.deferred) for tool in chat.tools] == [("a", False), ("b", True)]
    assert chat.messages[1] == said("system", parts=[{"tool_reference": "b"}])


@pytest.mark.parametrize(
    ("others", "choice", "deferred"),
    [
        ([SEARCH], None, True),
        ([], None, False),
        ([SEARCH, {"type": "tool_search_tool_bm25_20251119", "name": "s"}], None, False),
        ([SEARCH], {"type": "tool", "name": "f"}, False),
    ],
)
def test_a_tool_stays_deferred_only_if_the_client_can_bring_it_in(others, choice, deferred):
    tools = [{"name": "f", "input_schema": {}, "defer_loading": True}, *others]
    assert chat_of("messages", tools=tools, tool_choice=choice).tools[0].deferred is deferred


@pytest.mark.parametrize(("names", "mode"), [("b", pb.TOOL_CHOICE_AUTO), ("", pb.TOOL_CHOICE_NONE)])
def test_allowed_tools_leave_every_tool_in_the_prompt(names, mode):
    flat, allowed = ([{"type": "function", "name": name} for name in given] for given in ("ab", names + "z"))
    nested = {"mode": "auto", "tools": [{"type": "function", "function": tool} for tool in allowed]}
    for chat in (
        chat_of("responses", tools=flat, tool_choice={"type": "allowed_tools", "mode": "auto", "tools": allowed}),
        chat_of("chat", tools=flat, tool_choice={"type": "allowed_tools", "allowed_tools": nested}),
    ):
        assert (len(chat.tools), chat.allowed_tools, chat.tool_choice) == (2, list(names), mode)


@pytest.mark.parametrize("strict", [True, False, None])
def test_only_strict_asks_for_a_whole_schema_or_none(strict):
    schema, tool = {"const": 1}, {"name": "f", "input_schema": {}, "strict": strict}
    wrapped = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}, "schema": "stray"}
    flat = {"format": {"type": "json_schema", "schema": schema, "strict": strict}}
    expected = pb.Constraint(json_schema='{"const": 1}', strict=None if strict else False)
    assert translated("chat", messages=[USER], response_format=wrapped).constraint == expected
    assert translated("responses", input="Hi", text=flat).constraint == expected
    assert chat_of("messages", tools=[tool]).tools[0].strict is bool(strict)
    for route in ("chat", "responses"):
        assert chat_of(route, tools=[tool | {"type": "function"}]).tools[0].strict is bool(strict)


def test_what_no_model_can_read_in_a_result_becomes_a_line():
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    stored = {"type": "image", "source": {"type": "file", "file_id": "1"}}
    content = [text("Read"), pdf, stored, {"type": "browser_state", "tabs": []}]
    result = {"type": "tool_result", "tool_use_id": "a", "status": "failed", "content": content}
    files = [
        text("Read", "input_text"),
        {"type": "input_file", "file_id": "1"},
        {"type": "input_image", "file_id": "1"},
    ]
    told = [
        *messages("messages", messages=[{"role": "user", "content": [result, pdf]}]),
        *messages("responses", input=[{"type": "function_call_output", "call_id": "a", "output": files}]),
        *messages("chat", messages=[{"role": "tool", "content": [{"type": "file", "file": {}}]}]),
    ]
    assert [
        message.content.replace(" was left out: this model cannot read it.]", "").split("\n") for message in told
    ] == [
        ["Error:", "Read", "[A PDF or other document", "[An image", "[A block of type browser_state"],
        ["[A PDF or other document"],
        ["Read", "[A block of type input_file", "[A block of type input_image"],
        ["[A part of type file"],
    ]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({"samplers": "kpt"}, {"samplers": ["top_k", "top_p", "temperature"]}),
        ({"samplers": ["Top-K", "tfs_z", "typical_p", "temp"]}, {"samplers": ["top_k", "typ_p", "temperature"]}),
        ({"samplers": ["infill"]}, {"samplers": ["none"]}),
        ({"logit_bias": [["5", False], [5, 1]]}, {"text_bias": {"5": -100}, "logit_bias": {5: 1}}),
        ({"logit_bias": {"5": 1, " the": 2}}, {"text_bias": {" the": 2}, "logit_bias": {5: 1}}),
        ({"mirostat_mode": 2, "mirostat_tau": 3}, {"mirostat": 2, "mirostat_tau": 3}),
        ({"dry_multiplier": 0, "dry_sequence_breakers": '["a"]', "xtc_threshold": 7}, {"dry_multiplier": 0}),
        ({"dry_multiplier": 1, "dry_sequence_breakers": []}, {"dry_multiplier": 1, "dry_sequence_breakers": [""]}),
    ],
    ids=str,
)
def test_samplers_and_priority_on_every_api(route, fields, sampling):
    request = translated(route, input="Hi", messages=[USER], priority=-3, **fields)
    assert (request.sampling, request.priority) == (pb.Sampling(**sampling), -3)


def test_every_sampling_field_can_be_set():
    assert {*Sampling.model_fields, "text_bias"} == set(pb.Sampling.DESCRIPTOR.fields_by_name)


def test_images_become_parts(tmp_path):
    linked, inline = [{"text": "See"}, {"image_url": URL}], [{"image": PNG}]
    content = [text("See"), {"type": "image_url", "image_url": {"url": URL, "detail": "low"}}]
    assert messages("chat", messages=[{"role": "user", "content": content}]) == [said("user", parts=linked)]

    content = [text("See", "input_text"), {"type": "input_image", "image_url": URL}]
    items = [{"role": "user", "content": content}, {"type": "function_call_output", "call_id": "a", "output": content}]
    assert messages("responses", input=items) == [
        said("user", parts=linked),
        said("tool", parts=linked, tool_call_id="a"),
    ]

    source = {"type": "base64", "media_type": "image/png", "data": base64.encodebytes(PNG).decode()}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": source}]}
    content = [result, text("See"), {"type": "image", "source": {"type": "url", "url": URL}}]
    assert messages("messages", messages=[{"role": "user", "content": content}]) == [
        said("tool", parts=inline, tool_call_id="a"),
        said("user", parts=linked),
    ]

    def from_sdk(image):
        return _requests.chat({"messages": [{"role": "user", "content": [{"type": "image", "image": image}]}]})

    (path := tmp_path / "a.png").write_bytes(PNG)
    assert (
        from_sdk(PNG)
        == from_sdk(path)
        == pb.Chat(messages=[said("user", parts=inline)], tool_choice="TOOL_CHOICE_AUTO")
    )
    with pytest.raises(InvalidRequestError, match=r"cannot read .*b\.png"):
        from_sdk(tmp_path / "b.png")
    with pytest.raises(InvalidRequestError, match="must be bytes"):
        from_sdk(str(path))
    with pytest.raises(InvalidRequestError, match="cannot have a part of type 'image'"):
        messages("chat", messages=[{"role": "user", "content": [{"type": "image", "image": str(path)}]}])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("keep", ["keep", "n_keep"])
def test_a_window_is_passed_on(route, keep):
    body = {"input": "Hi", "messages": [{"role": "user", "content": "Hi"}]}
    assert not translated(route, **body).HasField("window")
    expected = pb.Window(size=512, keep=0)
    assert translated(route, **body, window=512, **{keep: 0}).window == expected
    assert _requests.generate("Hi", {"window": 512, "keep": 0}).window == expected
