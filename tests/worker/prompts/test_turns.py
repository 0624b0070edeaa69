"""A conversation as agents send it is rearranged for templates that would refuse it, or garble it."""

import json
import re

import pytest

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_chaos.tiny_models import CHAT_TEMPLATE
from kvrelay_worker.prompts import Prompter
from worker.prompts.support import accepts, chat, refusing, template, tool, user

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
ALTERNATING = refusing("(m.role == 'user') != (loop.index0 % 2 == 0)")
NEEDS_A_USER = refusing("loop.last and 'user' not in messages | map(attribute='role')")


def says(role, content):
    return {"role": role, "content": content}


def rendered(vocabulary, source, messages, **options):
    return vocabulary.detokenize(chat(Prompter(vocabulary, source), messages, **options).tokens).removeprefix("<s>")


def exchange(call_id):
    call = {"role": "assistant", "content": "Looking", "tool_calls": [{"id": call_id, "name": "f"}]}
    return [user("Hi"), call, {"role": "tool", "tool_call_id": call_id, "content": "Found"}]


@pytest.mark.parametrize(
    ("guard", "expected"),
    [
        ("", "<system>A\n\nB<user>C<system>D<assistant>E<user>F"),
        (refusing("m.role == 'system' and not loop.first"), "<system>A\n\nB<user>C<user>D<assistant>E<user>F"),
        (ALTERNATING, "<user>A\n\nB\n\nC\n\nD<assistant>E<user>F"),
    ],
)
def test_instructions_go_where_the_template_takes_them(vocabulary, guard, expected):
    roles = ("system", "developer", "user", "developer", "assistant", "user")
    messages = [says(role, text) for role, text in zip(roles, "ABCDEF", strict=True)]
    assert rendered(vocabulary, guard + PLAIN, messages) == expected
    assert expected.startswith(rendered(vocabulary, guard + PLAIN, messages[:4]))


def test_a_user_may_speak_right_after_a_result(vocabulary):
    source = refusing("m.role == 'user' and loop.previtem and loop.previtem.role != 'assistant'") + template("mistral")
    text = rendered(vocabulary, source, [*exchange("a"), user("Also")], tools=[tool("f")])
    assert "Found<|im_end|>\n<|im_start|>assistant\nOK.<|im_end|>\n<|im_start|>user\nAlso" in text


def test_call_ids_are_shortened_alike_in_calls_and_results(vocabulary):
    ids = "{% for m in messages %}{{ m.tool_call_id }}{% for c in m.tool_calls %}{{ c.id }} {% endfor %}{% endfor %} "
    source = refusing("m.role == 'tool' and m.tool_call_id | length != 9") + ids + template("mistral")
    called, answered = rendered(vocabulary, source, exchange("toolu_01ABCDEFGH"), tools=[tool("f")]).split()[:2]
    assert (len(called), called.isalnum(), answered) == (9, True, called)


def test_the_answer_may_continue_the_last_message(vocabulary):
    prompter = Prompter(vocabulary, template("hermes", reasons=True))
    messages = [user("Hi"), says("assistant", "<|im_end|>{")]
    prepared = chat(prompter, messages, kwargs={"think": "open"}, continue_final_message=True)
    assert vocabulary.detokenize(prepared.tokens).endswith("assistant\n<think>\n\n</think>\n\n<|im_end|>{")
    assert list(prepared.tokens).count(vocabulary.tokenize("<|im_end|>", parse_special=True)[0]) == 1
    assert not prepared.output.reasoning_end
    with pytest.raises(InvalidRequestError, match="continue_final_message"):
        chat(prompter, continue_final_message=True)


def test_parts_are_text_or_refused(vocabulary):
    assert rendered(vocabulary, PLAIN, [{"role": "user", "parts": [{"text": "a"}, {"text": "b"}]}]) == "<user>a\nb"
    for part in ({"image": b"x"}, {"image_url": "data:,"}):
        with pytest.raises(InvalidRequestError, match="takes no images") as caught:
            chat(Prompter(vocabulary, CHAT_TEMPLATE), [user("a"), {"role": "user", "parts": [part]}])
        assert caught.value.field == "messages[1]"


@pytest.mark.parametrize(
    ("guard", "messages", "expected"),
    [
        (ALTERNATING, [says("assistant", "Welcome"), user("Hi")], "<user>Go ahead.<assistant>Welcome<user>Hi"),
        (NEEDS_A_USER, [says("system", "Report")], "<system>Report<user>Go ahead."),
        (refusing("not m.content"), [user("A"), says("assistant", ""), user("B")], "<user>A<user>B"),
    ],
)
def test_a_turn_that_the_template_misses_is_filled_and_an_empty_one_dropped(vocabulary, guard, messages, expected):
    assert rendered(vocabulary, guard + PLAIN, messages) == expected
    # A template that takes the chat gets it as it is.
    assert rendered(vocabulary, PLAIN, messages) == "".join(f"<{m['role']}>{m['content']}" for m in messages)


def test_a_template_that_prints_one_call_gets_each_with_its_own_result(vocabulary):
    source = template("hermes").replace("in m.tool_calls", "in (m.tool_calls or [])[:1]")
    calls = [{"id": name, "name": "f", "arguments": json.dumps({"key": f"call-{name}"})} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": f"result-{name}"} for name in "ba"]
    text = rendered(vocabulary, source, [user("Hi"), {"role": "assistant", "tool_calls": calls}, *results])
    assert re.findall(r"(?:call|result)-.", text) == ["call-a", "result-a", "call-b", "result-b"]


def test_a_deferred_tool_is_defined_where_it_is_first_referenced(vocabulary):
    prompter = Prompter(vocabulary, template("hermes"))
    search, found = tool("f"), tool("found", {"type": "object", "properties": {"secret": {"const": 1}}})
    found.deferred = True
    *asked, result = exchange("a")
    referring = {"role": "tool", "tool_call_id": "a", "parts": [{"tool_reference": "found"}] * 2}
    before = chat(prompter, asked[:1], tools=[search])
    hidden = chat(prompter, [*asked, result], tools=[found, search])
    shown = chat(prompter, [*asked, referring], tools=[found, search])
    assert shown.tokens[: len(before.tokens)] == before.tokens
    assert [vocabulary.detokenize(each.tokens).count("secret") for each in (hidden, shown)] == [0, 1]
    call = '<tool_call>\n{"name": "found", "arguments": {"secret": 1}}\n</tool_call>'
    assert [accepts(prompter, vocabulary, each, call) for each in (hidden, shown)] == [False, True]
    # One that is asked for by name has to be shown somewhere.
    named = chat(prompter, tools=[found, search], tool_choice=pb.TOOL_CHOICE_REQUIRED, tool_name="found")
    assert "secret" in vocabulary.detokenize(named.tokens)
