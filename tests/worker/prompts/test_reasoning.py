"""A model's defaults, reasoning effort, and the budget: which any worker can take up at any token."""

import asyncio
import json
from types import SimpleNamespace

import numpy as np
import pytest

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_worker.config.answers import AnswerConfig
from kvrelay_worker.errors import ModelError
from kvrelay_worker.prompts.setup import prompter_maker
from kvrelay_worker.rpc.sampling import open_sampler
from worker.prompts.support import chat, read, template, tool

SHOWING = "{{ enable_thinking }}/{{ reasoning_effort }}/{{ extra }}<think>"
THINKING = template("hermes", reasons=True)
TOOLS = [tool("f", {"properties": {"a": {"const": 1}}, "required": ["a"]})]


@pytest.fixture
def prompter_with(tmp_path):
    def make(vocabulary, source, metadata=None, **settings):
        path = tmp_path / "template.jinja"
        path.write_text(source)
        weights = SimpleNamespace(vocabulary=vocabulary, metadata=(metadata or {}).get)
        return prompter_maker(AnswerConfig(chat_template=str(path), **settings))(weights)

    return make


@pytest.mark.parametrize(
    ("settings", "fields", "variables", "budget"),
    [
        ({}, {}, "//", None),
        ({}, {"reasoning_effort": "low"}, "True/low/", None),
        ({}, {"reasoning_effort": "none", "reasoning_budget": 5}, "False/none/", 0),
        ({}, {"reasoning_budget": 0}, "False/none/", 0),
        ({"reasoning": "on", "reasoning_budget": 9}, {}, "True//", 9),
        ({"reasoning_budget": 9}, {"reasoning_budget": -1}, "//", None),
        ({"reasoning_budget": 0}, {"reasoning_effort": "high"}, "False/none/", 0),
        ({"reasoning": "off"}, {}, "False/none/", 0),
        ({"reasoning": "off"}, {"reasoning_budget": 5}, "True//", 5),
        ({"reasoning": "off"}, {"kwargs": {"enable_thinking": True, "reasoning_effort": "x"}}, "True/x/", None),
        ({"reasoning_effort": "high"}, {}, "True/high/", None),
        ({"reasoning_effort": "high"}, {"reasoning_effort": "low"}, "True/low/", None),
        (
            {"chat_template_kwargs": '{"enable_thinking": false, "extra": 1}'},
            {"kwargs": {"extra": 2}},
            "False//2",
            None,
        ),
        ({"chat_template_kwargs": '{"enable_thinking": false}'}, {"reasoning_effort": "max"}, "True/max/", None),
    ],
)
def test_a_request_goes_over_the_defaults(vocabulary, prompter_with, settings, fields, variables, budget):
    prepared = chat(prompter_with(vocabulary, SHOWING, **settings), **fields)
    assert vocabulary.detokenize(prepared.tokens) == f"<s>{variables}<think>"
    assert (prepared.reasoning_limit.max_tokens if prepared.HasField("reasoning_limit") else None) == budget


@pytest.mark.parametrize(("asked", "given"), [("minimal", "low"), ("medium", "high"), ("max", "high"), ("none", "")])
def test_an_effort_that_the_template_refuses_becomes_the_nearest(vocabulary, prompter_with, asked, given):
    picky = "{% if reasoning_effort | default('low') not in ('low', 'high') %}{{ raise_exception('no') }}{% endif %}"
    prepared = chat(prompter_with(vocabulary, picky + SHOWING), reasoning_effort=asked)
    assert vocabulary.detokenize(prepared.tokens).split("/")[1] == given


@pytest.mark.parametrize("fields", [{"reasoning_effort": "lots"}, {"reasoning_budget": -2}])
def test_a_bad_wish_names_its_field(vocabulary, prompter_with, fields):
    with pytest.raises(InvalidRequestError) as caught:
        chat(prompter_with(vocabulary, SHOWING), **fields)
    assert [caught.value.field] == list(fields)


def test_flags_go_over_what_the_gguf_recommends(vocabulary, prompter_with, caplog):
    values = {"temp": "0.600000", "top_k": "20", "top_p": "7", "min_p": "0.5", "penalty_repeat": "1.25"}
    metadata = {f"general.sampling.{key}": value for key, value in values.items()}
    prepared = chat(prompter_with(vocabulary, SHOWING, metadata, min_p=0, presence_penalty=1.5))
    assert prepared.sampling == pb.Sampling(
        temperature=0.6, top_k=20, min_p=0, repeat_penalty=1.25, presence_penalty=1.5
    )
    assert "general.sampling.top_p" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [{"temp": float("nan")}, {"chat_template_kwargs": "{'a': 1}"}, {"chat_template_kwargs": '{"tools": []}'}],
)
def test_a_bad_default_stops_the_worker_before_it_loads(settings):
    with pytest.raises(ModelError, match="--" + next(iter(settings)).replace("_", "-")):
        prompter_maker(AnswerConfig(**settings))


def answered(prompter, vocabulary, prepared, wish, accepted=()):
    """The tokens of a model that wants to write `wish` over and over, and ends as soon as it may after reasoning."""
    opening = wpb.DecodeOpen(
        sampling={"temperature": 0},
        grammar=prepared.grammar,
        reasoning_limit=prepared.reasoning_limit,
        accepted=accepted,
    )
    sampler, tokens = asyncio.run(open_sampler(vocabulary, prompter.grammars, opening)), list(accepted)
    wished = vocabulary.tokenize(wish, parse_special=True)
    while len(tokens) < 150 and vocabulary.eos not in tokens:
        row = np.zeros(vocabulary.size, np.float32)
        row[wished[len(tokens) % len(wished)]] = 1
        row[vocabulary.eos] = 2 if "</think>" in vocabulary.detokenize(tokens) else -1
        tokens.append(sampler.sample(row))
    return tokens


@pytest.mark.parametrize("think", ["open", "model"])
@pytest.mark.parametrize(
    "options",
    [{}, {"constraint": {"regex": "yes"}}, {"tools": TOOLS, "tool_choice": pb.TOOL_CHOICE_REQUIRED, "tool_name": "f"}],
    ids=["free", "regex", "tool"],
)
def test_a_budget_closes_the_block_and_can_be_taken_up_anywhere(marked, prompter_with, think, options):
    prompter = prompter_with(marked, THINKING, reasoning_budget_message=" Enough.")
    prepared = chat(prompter, reasoning_budget=6, kwargs={"think": think}, **options)
    wish = "<think>" * (think == "model") + "abcde日本語"
    tokens = answered(prompter, marked, prepared, wish)
    answer = read(marked, prepared, tokens, TOOLS)
    # The sixth token starts a character, which is finished first.
    assert (answer.reasoning, tokens[-1]) == ("abcde日 Enough.", marked.eos)
    assert answer.text == "yes" * ("constraint" in options)
    assert [json.loads(call.arguments) for call in answer.tool_calls] == [{"a": 1}] * ("tools" in options)
    for count in range(1, min(len(tokens), 36), 2):
        assert answered(prompter, marked, prepared, wish, tokens[:count]) == tokens


@pytest.mark.parametrize("wish", ["No <think> here. ", "<think>a</think>"])
def test_a_budget_leaves_other_answers_alone(marked, prompter_with, wish):
    prompter = prompter_with(marked, THINKING)
    tokens = answered(prompter, marked, chat(prompter, reasoning_budget=9), wish)
    assert marked.detokenize(tokens).removesuffix("</s>") in wish * 150
