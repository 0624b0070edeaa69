"""Tool calls, reasoning and model names, on a cluster that has one tiny model for each tool form."""

import json

import openai
import pytest

from kvrelay_chaos.tiny_models import FIRST_BYTE
from worker.prompts.support import template

# The front does not care about the form, and tests/worker/prompts has them all.
FORMS = ("hermes", "qwen_xml", "llama3")
ARGUMENTS = {"city": 'Zü"rich', "days": 3}
USER = {"role": "user", "content": "Weather?"}


def tool(name, arguments):
    """Its schema leaves a model no choice."""
    properties = {key: {"enum": [value]} for key, value in arguments.items()}
    schema = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [tool("weather", ARGUMENTS), tool("clock", {})]


def saying(text):
    """Options that make a tiny model write these characters, all different: each outbids the next until it is used."""
    bias = {FIRST_BYTE + byte: 100 - 8 * index for index, byte in enumerate(text.encode())}
    return {"logit_bias": bias, "repeat_penalty": 100, "temperature": 0, "max_tokens": len(text)}


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


@pytest.fixture(scope="module")
def module_front(module_rig, tiny, front_of):
    for form in FORMS:
        # The line breaks keep the prompt's letters out of the repeat penalty's window.
        path = module_rig.folder / f"{form}.jinja"
        path.write_text(template(form, reasons=form == "hermes") + "{{ '\\n' * 64 }}")
        module_rig.worker(tiny(), "both", alias=form, chat_template=path, ctx=4096)
    coordinator = module_rig.coordinator(http="127.0.0.1:0")
    coordinator.wait_ready()
    return front_of(coordinator)


@pytest.fixture
def front(module_front):
    yield module_front
    module_front.coordinator.wait_idle()
    assert "Traceback" not in module_front.coordinator.log()


@pytest.mark.parametrize("form", FORMS)
def test_a_named_call_and_its_result(front, form):
    options = {
        "model": form,
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "chat_template_kwargs": {"think": "off"},
    }
    whole, streamed = front.chat([USER], **options).choices[0], front.assembled([USER], **options).choices[0]
    for choice in (whole, streamed):
        assert (calls(choice), choice.finish_reason) == ([("weather", ARGUMENTS)], "tool_calls")
        assert (choice.message.tool_calls[0].type, choice.message.content or None) == ("function", None)
    direct = front.coordinator.client.generate(messages=[USER], **options).choices[0]
    assert [(call.name, json.loads(call.arguments)) for call in direct.tool_calls] == calls(whole)

    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "Sunny"}
    messages = [USER, whole.message.model_dump(), result]
    tokens = front.http.post("/tokenize", json={"messages": messages, **options}).json()["tokens"]
    rendered = front.http.post("/detokenize", json={"model": form, "tokens": tokens}).json()["content"]
    assert "rich" in rendered.split("<|im_start|>assistant")[1].split("Sunny")[0]
    assert front.chat(messages, max_tokens=1, **options).usage.prompt_tokens == len(tokens)


def test_required_calls_come_one_or_several_at_a_time(front):
    options = {
        "model": "hermes",
        "tools": TOOLS[1:],
        "tool_choice": "required",
        "chat_template_kwargs": {"think": "off"},
        # Another call, whenever one may start. A line break joins them.
        "logit_bias": {FIRST_BYTE + ord("<"): 100, FIRST_BYTE + ord("\n"): 50},
        "max_tokens": 200,
    }
    several = front.assembled(**options).choices[0]
    assert [call.function.name for call in several.message.tool_calls[:2]] == ["clock", "clock"]
    assert len({call.id for call in several.message.tool_calls}) == len(several.message.tool_calls)
    assert several.finish_reason == "length"
    assert calls(front.chat(parallel_tool_calls=False, **options).choices[0]) == [("clock", {})]


def test_auto_reads_a_call_and_none_does_not(front):
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    options = {"model": "hermes", "tools": TOOLS[1:], "chat_template_kwargs": {"think": "off"}}
    script = {"regex": call.replace("{", r"\{").replace("}", r"\}"), "parallel_tool_calls": False}
    assert calls(front.chat(tool_choice="auto", **options, **script).choices[0]) == [("clock", {})]
    none = front.chat(tool_choice="none", **options, **script).choices[0]
    assert (none.message.content, calls(none), none.finish_reason) == (call, [], "stop")
    free = front.chat(**options, **saying("Sun")).choices[0]
    assert (free.message.content, calls(free)) == ("Sun", [])


@pytest.mark.parametrize(
    ("think", "text", "reasoning", "content"),
    [("open", "AB</think>Z", "AB", "Z"), (None, "<think>AB", "AB", ""), ("off", "<think>AB", "", "<think>AB")],
)
def test_reasoning(front, think, text, reasoning, content):
    options = {"model": "hermes", "chat_template_kwargs": {"think": think}, **saying(text)}
    for answer in (front.chat([USER], **options), front.assembled([USER], **options)):
        message = answer.choices[0].message
        assert (getattr(message, "reasoning_content", ""), message.content) == (reasoning, content)
    direct = front.coordinator.client.generate(messages=[USER], **options).choices[0]
    assert (direct.reasoning, direct.text) == (reasoning, content)


def test_aliases_name_the_models(front):
    assert [model.id for model in front.openai.models.list()] == sorted(FORMS)
    assert front.chat(model="llama3", max_tokens=1).model == front.openai.models.retrieve("llama3").id == "llama3"
    for ask in (lambda: front.chat(model="other", stream=True), lambda: front.openai.models.retrieve("other")):
        with pytest.raises(openai.NotFoundError) as caught:
            ask()
        assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
