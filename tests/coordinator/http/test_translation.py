"""What the SDK and each HTTP API make of a conversation, before anything is sent."""

import base64

import pytest

from kvrelay import InvalidRequestError, _requests
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.anthropic import request as messages_request
from kvrelay_coordinator.api.http.openai import chat as chat_request
from kvrelay_coordinator.api.http.responses import request as responses_request
from kvrelay_coordinator.api.http.responses.items import sealed

URL, PNG = "https://images.invalid/a b.png?x=%41", b"\x89PNG\r\n"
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
    assert chat.messages[0].content == "The tool f is available.\nThe tool g is no longer available."
    added = {"type": "additional_tools", "tools": [new | {"type": "function"}]}
    chat = translated("responses", input=[added, {"role": "user", "content": "Hi"}, added]).prompts[0].chat
    assert [tool.description for tool in chat.tools] == ["New"]


def test_allowed_tools_narrow_the_offer():
    tools = [{"type": "function", "name": name} for name in "ab"]
    choice = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}
    chat = translated("responses", input="Hi", tools=tools, tool_choice=choice).prompts[0].chat
    assert ([tool.name for tool in chat.tools], chat.tool_choice) == (["b"], pb.TOOL_CHOICE_REQUIRED)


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
