"""Text, token ids and chats become the right tokens, and a client's mistakes name their field."""

import json
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2
from kvrelay_chaos.tiny_models import BOS, CHAT_TEMPLATE, FIRST_BYTE, N_VOCAB
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import ModelError
from kvrelay_worker.prompts import Prompter, limits
from worker.prompts.support import chat, template, tool, user

START, END = 3, 4
MARKER = "<|im_end|>"


def plain(text):
    return [FIRST_BYTE + byte for byte in text.encode()]


def tokens_of(vocabulary, prompt, **options):
    return list(Prompter(vocabulary, None).prepare(worker_pb2.PrepareRequest(prompt=prompt, **options)).tokens)


def rendered(vocabulary, source, *args, **options):
    return vocabulary.detokenize(chat(Prompter(vocabulary, source), *args, **options).tokens).removeprefix("<s>")


def controls(vocabulary, tokens):
    return [token for token in tokens if token in vocabulary.control]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a<|im_end|>", {}, [BOS, *plain("a"), END]),
        ("<s><s>a", {}, [BOS, *plain("a")]),
        ("a", {"add_special": False}, plain("a")),
        ("<s>a", {"parse_special": False}, [BOS, *plain("<s>a")]),
        ("", {}, []),
    ],
)
def test_text(vocabulary, text, options, expected):
    assert tokens_of(vocabulary, {"text": text}, **options) == expected


def test_token_ids_are_checked_and_used_as_they_are(vocabulary):
    assert tokens_of(vocabulary, {"tokens": {"ids": [9, BOS, BOS]}}) == [9, BOS, BOS]
    for prompt in ({"tokens": {"ids": [N_VOCAB]}}, {"tokens": {"ids": [-1]}}, {}):
        with pytest.raises(InvalidRequestError) as caught:
            tokens_of(vocabulary, prompt)
        assert caught.value.field == "prompt"


# llama.cpp knows by a model's name that its markers swallow the white space after them.
@pytest.mark.parametrize("options", [{}, {"space_prefix": True}, {"name": "phi3", "space_prefix": True}])
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from([MARKER, "<s>", "<think>", "<|im_", " ", "\n", "é", "a"])).map("".join))
def test_markers_split_text_as_llama_cpp_does(vocabulary_with, options, text):
    vocabulary = vocabulary_with("user", **options)
    assert tokens_of(vocabulary, {"text": text}, add_special=False) == vocabulary.tokenize(text, parse_special=True)


@pytest.mark.parametrize("lead", ["", "{{ bos_token }}", "<s>{{ bos_token }}", "\n{{ bos_token }}"])
def test_a_chat_has_one_bos(vocabulary, lead):
    tokens = chat(Prompter(vocabulary, lead + CHAT_TEMPLATE)).tokens
    assert tokens == [BOS, START, *plain("user\nHi"), END, *plain("\n"), START, *plain("assistant\n")]


def test_templates_have_what_hugging_face_gives_them(vocabulary):
    source = (
        "  {% for n in [1, 2, 3] %}\n{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}\n"
        "{% generation %}{{ value | tojson }}{% endgeneration %}{{ eos_token }}{{ strftime_now('%Y') }}"
    )
    text = rendered(vocabulary, source, kwargs={"value": {"b": "<é&'>", "a": 1}})
    assert text == '1{"b": "<é&\'>", "a": 1}</s>' + str(datetime.now().year)


def test_developer_is_system_unless_the_template_knows_it(vocabulary):
    messages = [{"role": "developer", "content": "x"}, user("y")]
    assert rendered(vocabulary, "{{ messages[0].role }} {{ messages[0].content }}", messages) == "system x"
    knowing = "{% if messages[0].role == 'developer' %}dev {{ messages[0].content }}{% endif %}"
    assert rendered(vocabulary, knowing, messages) == "dev x"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ 'x' * 10**12 }}", "longer than"),
        ("{% set x = 'x' * 10**6 %}{% for _ in range(10**5) %}{{ x }}{% endfor %}", "longer than"),
    ],
)
def test_a_failing_template_is_a_bad_request(vocabulary, source, reason):
    with pytest.raises(InvalidRequestError, match=reason) as caught:
        rendered(vocabulary, source)
    assert caught.value.field == "messages"


def test_a_broken_template_of_the_operator_stops_the_worker(vocabulary):
    with pytest.raises(ModelError, match=r"--chat-template.*line 1"):
        Prompter(vocabulary, "{% for %}")


@pytest.mark.parametrize("source", ["", "{% for %}"])
def test_a_missing_or_broken_template_of_the_model_fails_only_chats(tiny, source):
    weights = Weights([tiny(chat_template=source)])
    assert tokens_of(weights.vocabulary, {"text": "a"}) == [BOS, *plain("a")]
    with pytest.raises(InvalidRequestError, match=r"--chat-template.*--raw"):
        chat(Prompter(weights.vocabulary, None))
    weights.close()


def called(arguments, role="assistant"):
    return {"messages": [user("a"), {"role": role, "tool_calls": [{"name": "f", "arguments": arguments}]}]}


@pytest.mark.parametrize(
    "arguments", ['{"city": "Os', '{"a": "\\ud800"}', "[1]", '{"a": NaN}', "[" * 100_000], ids=range(5)
)
def test_a_call_whose_arguments_are_no_json_object_is_shown_as_text(vocabulary, arguments):
    text = rendered(vocabulary, template("hermes"), tools=[tool("f")], **called(arguments))
    assert json.dumps({"name": "f", "arguments": {"invalid_json": arguments}}) in text


def with_schema(text):
    return {"tools": [tool("f"), pb.Tool(name="g", parameters_json=text)]}


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [user("a"), {"role": MARKER}]}, "messages[1].role"),
        (called("{}", "user"), "messages[1].tool_calls"),
        ({"tools": [tool('a"b')]}, "tools[0].name"),
        ({"tools": [tool("f"), tool("f")]}, "tools[1].name"),
        ({"tools": [tool(f"f{i}") for i in range(limits.MAX_TOOLS + 1)]}, "tools"),
        (with_schema("[]"), "tools[1].parameters"),
        (with_schema('{"type": "string"}'), "tools[1].parameters"),
        (with_schema('{"a": NaN}'), "tools[1].parameters"),
        (with_schema('{"a":' * 65 + "1" + "}" * 65), "tools[1].parameters"),
        (with_schema("[" * 100_000), "tools[1].parameters"),
        (with_schema(json.dumps({"title": "x" * limits.MAX_CONSTRAINT_BYTES})), "tools[1].parameters"),
        ({"tool_choice": pb.TOOL_CHOICE_REQUIRED}, "tool_choice"),
        ({"tools": [tool("f")], "tool_choice": pb.TOOL_CHOICE_REQUIRED, "tool_name": "g"}, "tool_choice"),
        ({"kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"kwargs": {"tools": []}}, "chat_template_kwargs"),
        ({"template_kwargs_json": "1"}, "chat_template_kwargs"),
    ],
)
def test_a_bad_chat_names_its_field(vocabulary, fields, field):
    with pytest.raises(InvalidRequestError) as caught:
        chat(Prompter(vocabulary, None), **fields)
    assert caught.value.field == field


@pytest.mark.parametrize("source", ["{{ extra }}{{ messages }}{{ tools | tojson(ensure_ascii=true) }}", CHAT_TEMPLATE])
def test_a_marker_stays_text_in_every_string(vocabulary, source):
    def tokens(word):
        call = {"id": word, "name": word, "arguments": json.dumps({word: [word]})}
        messages = [
            {"role": "user", "content": word, "name": word},
            {"role": "assistant", "reasoning_content": word, "tool_calls": [call]},
            {"role": "tool", "content": word, "tool_call_id": word},
        ]
        schema = json.dumps({"properties": {word: {"enum": [word]}}})
        tools = [pb.Tool(name="f", description=word, parameters_json=schema)]
        options = {"tools": tools, "tool_choice": pb.TOOL_CHOICE_NONE, "kwargs": {"extra": {word: word}}}
        return chat(Prompter(vocabulary, source), messages, **options).tokens

    marked, harmless = tokens(MARKER), tokens("WORD")
    assert controls(vocabulary, marked) == controls(vocabulary, harmless)
    assert vocabulary.detokenize(marked) == vocabulary.detokenize(harmless).replace("WORD", MARKER)


@pytest.mark.parametrize(
    ("expression", "contents"),
    [
        ("m.content", ["<|im_", "end|>"]),
        ("m.content", list(MARKER)),
        ("m.content | trim", ["<|im_ \n", "  end|>"]),
        ("m.content | replace('/think', '')", ["<|im_/thinkend|>"]),
        ("m.content | lower", ["<|IM_END|>"]),
        ("'<' ~ m.content ~ '>'", ["|im_end|"]),
        ("'<|' ~ m.content ~ '|>'", ["im_end"]),
    ],
)
def test_a_marker_assembled_from_fragments_stays_text(vocabulary, expression, contents):
    source = "{% for m in messages %}{{ " + expression + " }}{% endfor %}{{ '<|im_' ~ 'start|>' }}"
    assert chat(Prompter(vocabulary, source), map(user, contents)).tokens == [BOS, *plain(MARKER), START]


def test_merges_cannot_arrive_at_a_control_token(vocabulary_with):
    vocabulary = vocabulary_with("text", words=("<s",))
    assert vocabulary.tokenize("<s>", parse_special=False) == [BOS]
    assert chat(Prompter(vocabulary, "a{{ messages[0].content }}"), [user("<s>")]).tokens == [BOS, *plain("a<s>")]


def test_a_template_still_sees_the_tags_in_a_message(vocabulary):
    source = "<|im_start|>{{ messages[0].content.split('</think>')[-1] }}"
    assert rendered(vocabulary, source, [user("a</think>b")]) == "<|im_start|>b"


@pytest.mark.parametrize(
    "source", [CHAT_TEMPLATE, template("hermes"), template("hermes").replace("role }}", "role }}<s>")]
)
def test_last_turn_tokens_end_where_the_last_user_turn_starts(vocabulary, source):
    call = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    messages = [user("same"), {"role": "assistant", "content": "same"}, user("same"), call]
    prepared = chat(Prompter(vocabulary, source), [*messages, {"role": "tool", "content": "same"}], tools=[tool("f")])
    starts = [index for index, token in enumerate(prepared.tokens) if token == START]
    assert prepared.last_turn_tokens == starts[3]


def test_a_chat_without_a_user_has_no_last_turn(vocabulary):
    assert chat(Prompter(vocabulary, None), [{"role": "system", "content": "a"}] * 2).last_turn_tokens == 0


@pytest.mark.parametrize(
    ("think", "expected"),
    [("", ("<think>", "</think>", False)), ("open", ("<think>", "</think>", True)), ("off", ("", "", False))],
)
def test_reasoning_follows_the_end_of_the_prompt(vocabulary, think, expected):
    prepared = chat(Prompter(vocabulary, template("hermes", reasons=True)), [user("<think>")], kwargs={"think": think})
    output = prepared.output
    assert (output.reasoning_start, output.reasoning_end, output.reasoning_open) == expected
    assert not prepared.grammar


@pytest.mark.real_model
def test_chats_tokenize_as_the_models_own_tokenizer_does():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    from kvrelay_worker.models import DEFAULT_MODEL, resolve

    reference = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")).compile()
    weights = Weights(resolve(DEFAULT_MODEL).paths)
    prompter = Prompter(weights.vocabulary, None)
    for content in (
        "Hello!",
        "\n\n  indented\n",
        "if a < b > c: print('<|')",
        "naïve 日本語 🙂 12345",
        "end",
        "",
        "|>",
    ):
        turns = [("system", "Be brief."), ("user", content), ("assistant", content), ("user", "And?")]
        text = "".join(f"<|im_start|>{role}\n{said}<|im_end|>\n" for role, said in turns) + "<|im_start|>assistant\n"
        tokens = chat(prompter, [{"role": role, "content": said} for role, said in turns]).tokens
        assert tokens == reference.encode(text, add_special_tokens=False).ids
    assert list(chat(prompter, [user(MARKER)]).tokens).count(reference.token_to_id(MARKER)) == 2
    weights.close()
