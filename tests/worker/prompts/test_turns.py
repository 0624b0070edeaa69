"""A conversation as agents send it is rearranged for templates that would refuse it, or garble it."""

import pytest

from kvrelay.errors import InvalidRequestError
from kvrelay_chaos.tiny_models import CHAT_TEMPLATE
from kvrelay_worker.prompts import Prompter
from worker.prompts.support import chat, template, tool, user

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


def refusing(condition):
    return "{% for m in messages %}{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}{% endfor %}"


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
        (refusing("(m.role == 'user') != (loop.index0 % 2 == 0)"), "<user>A\n\nB\n\nC\n\nD<assistant>E<user>F"),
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
