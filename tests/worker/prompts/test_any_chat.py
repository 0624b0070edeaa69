"""Whatever conversation a client builds is rendered, with every text in it, by every template that can chat."""

import itertools
import json
import random

import pytest

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_worker.engine import builtin_templates
from kvrelay_worker.prompts import Prompter
from worker.prompts.support import refusing, template, tool, user

# They turn a text into a prompt for speech or music, with functions and formats of their own.
NOT_FOR_CHATS = {
    "MiniMaxAI-MiniMax-Music3-tts",
    "Zyphra-ZONOS3-Mini-tts",
    "hexgrad-Kokoro-82M-tts",
    "n4ze3m-tiny-voca-tts",
}
TOOLS = [tool("look", {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]})]
NATIVE = template("hermes")
# The ways in which real templates are particular.
PARTICULAR = {
    "alternating": "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('no') }}{% endif %}{% endfor %}" + NATIVE,
    "needs a user": "{% if not messages | selectattr('role', '==', 'user') | list %}{{ 1 / 0 }}{% endif %}" + NATIVE,
    "no empty reply": refusing("m.role == 'assistant' and not m.content | trim and not m.tool_calls") + NATIVE,
    "one call": refusing("m.tool_calls and m.tool_calls | length > 1") + NATIVE,
    "no stray result": refusing("m.role == 'tool' and (loop.first or loop.previtem.role == 'user')") + NATIVE,
    "drops remarks": NATIVE.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
    "drops results": NATIVE.replace("{{ m.content }}", "{{ m.content if m.role != 'tool' }}"),
    "drops late instructions": NATIVE.replace("in messages", "in messages if m.role != 'system' or m == messages[0]"),
    "no tools": "{% for m in messages if m.role != 'tool' %}<{{ m.role }}>{{ m.content }}{% endfor %}",
}


def random_chat(seed):
    """Messages in any order, and the texts that the model has to be shown."""
    rng, numbers, texts, open_calls, messages = random.Random(seed), itertools.count(), [], [], []

    def text(empty=0.0):
        if rng.random() < empty:
            return rng.choice(["", "", " \n"])
        texts.append(f"said{next(numbers)}here")
        return texts[-1]

    def call():
        open_calls.append(rng.choice([f"call_{next(numbers)}"] * 5 + [""]))
        arguments = json.dumps({"key": text()})
        return {"id": open_calls[-1], "name": "look", "arguments": arguments[: rng.choice([-2, None, None, None])]}

    for _ in range(rng.randint(1, 9)):
        kind = rng.choice(["system", "developer", "user", "user", "assistant", "call", "call", "tool"])
        if kind == "tool" or (open_calls and rng.random() < 0.75):
            call_id = open_calls.pop(rng.randrange(len(open_calls))) if open_calls else "lost"
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text(0.1)})
        elif kind in ("assistant", "call"):
            calls = [call() for _ in range(rng.choice([1, 1, 2, 3]))] if kind == "call" else []
            said, thought = text(0.5 if calls else 0.2), rng.choice(["", "Hmm."])
            messages.append({"role": "assistant", "content": said, "reasoning_content": thought, "tool_calls": calls})
        else:
            messages.append({"role": kind, "content": text(0.1)})
    return pb.Chat(messages=messages, tools=rng.choice([TOOLS, TOOLS, []]), tool_choice=pb.TOOL_CHOICE_NONE), texts


def text_of(prompter, chat):
    return prompter.prepare(wpb.PrepareRequest(prompt=pb.Prompt(chat=chat), with_text=True)).text


def failures(prompter, seeds):
    found = {}
    for seed in seeds:
        chat, texts = random_chat(seed)
        try:
            prompt = text_of(prompter, chat)
            if lost := [text for text in texts if text not in prompt]:
                found[seed] = lost
        except InvalidRequestError as error:
            found[seed] = error.message
    return found


@pytest.fixture(scope="module")
def pinned(pinned_source, vocabulary):
    """A Prompter for each of the pinned llama.cpp's templates that is for chats."""
    paths = sorted(pinned_source.glob("*.jinja"))
    sources = {path.stem: path.read_text(encoding="utf-8") for path in paths if path.stem not in NOT_FOR_CHATS}
    assert len(sources) >= 77
    return {name: Prompter(vocabulary, source) for name, source in sources.items()}


@pytest.mark.parametrize("name", PARTICULAR)
def test_any_order_of_messages_suits_a_particular_template(vocabulary, name):
    assert failures(Prompter(vocabulary, PARTICULAR[name]), range(60)) == {}


def test_any_order_of_messages_suits_every_built_in_format(vocabulary):
    found = {name: failures(Prompter(vocabulary, name), range(8)) for name in builtin_templates.names()}
    assert len(found) > 50
    assert {name: seeds for name, seeds in found.items() if seeds} == {}


@pytest.mark.optin
def test_any_order_of_messages_suits_every_pinned_template(pinned):
    found = {name: failures(prompter, range(150)) for name, prompter in pinned.items()}
    assert {name: seeds for name, seeds in found.items() if seeds} == {}


AWKWARD_SCHEMAS = [
    {"properties": {"title": {"type": "string"}, "type": {"type": "string", "enum": ["seen1"]}}},
    {"properties": {"description": {"type": "string", "description": "seen1"}, "items": {"enum": ["seen2"]}}},
    {"properties": {"at": {"$ref": "#/$defs/P"}}, "$defs": {"P": {"properties": {"seen1": {"type": "number"}}}}},
    {"properties": {"seen1": {"anyOf": [{"const": "seen2"}, {"type": "object", "properties": {"seen3": {}}}]}}},
    {"properties": {"seen1": {"type": "array", "items": {"type": "object", "properties": {"seen2": True}}}}},
    {"properties": {"seen1": {"type": ["string", "null"]}, "seen2": {"type": "array"}}, "required": None},
    {"oneOf": [{"properties": {"seen1": {"type": "string"}}}, {"properties": {"seen2": {"type": "string"}}}]},
    {"additionalProperties": {"type": "string", "description": "seen1"}},
]


def unseen(prompter):
    """The indexes of the awkward schemas of which something is not shown."""
    missing = []
    for index, schema in enumerate(AWKWARD_SCHEMAS):
        tools = [tool("look", {"type": "object"} | schema)]
        prompt = text_of(prompter, pb.Chat(messages=[user("Hi")], tools=tools, tool_choice=pb.TOOL_CHOICE_NONE))
        if any(word in json.dumps(schema) and word not in prompt for word in ("seen1", "seen2", "seen3")):
            missing.append(index)
    return missing


def test_what_a_template_hides_of_a_schema_goes_into_the_description(vocabulary):
    signatures = (
        "{% for t in tools %}{{ t.function.description }}({% for name, p in t.function.parameters.properties.items() "
        "if name not in ('type', 'description') %}{{ name + ': ' + p.type }} {{ p.description }}"
        "{% endfor %}){% endfor %}"
    )
    prompter = Prompter(vocabulary, NATIVE.replace("{{ tools | tojson }}", signatures))
    assert unseen(prompter) == []

    def shown(properties):
        tools = [tool("look", {"type": "object", "properties": properties})]
        return text_of(prompter, pb.Chat(messages=[user("Hi")], tools=tools))

    city, unit = {"type": "string", "description": "Where"}, {"type": "string", "enum": ["C", "F"]}
    assert "A tool(city: string Where)" in shown({"city": city})
    assert f"Schema: {json.dumps({'properties': {'unit': unit}})}(city" in shown({"city": city, "unit": unit})


@pytest.mark.optin
def test_every_pinned_template_shows_every_parameter(pinned):
    assert {name: missing for name, prompter in pinned.items() if (missing := unseen(prompter))} == {}


@pytest.mark.optin
@pytest.mark.parametrize("name", ["Qwen-QwQ-32B", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"])
def test_a_model_that_always_reasons_does_so_unless_told_not_to(pinned, name):
    assert text_of(pinned[name], pb.Chat(messages=[user("Hi")])).endswith("<think>\n")
    assert text_of(pinned[name], pb.Chat(messages=[user("Hi")], reasoning_effort="none")).rstrip().endswith("</think>")
