"""A form that no code names is learnt from its template, and its grammar and its parser agree."""

import functools
import json
import re

import pytest

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.worker_pb2 import Token
from kvrelay_coordinator.output import Transcript
from kvrelay_worker.prompts import Prompter
from worker.prompts.families import FAMILIES
from worker.prompts.round_trip import (
    EDITING,
    NOTHING,
    SHELL,
    TOOLS,
    check_random_calls,
    round_trip,
    write_vocabulary,
)
from worker.prompts.support import accepts, chat, read, user
from worker.prompts.test_reasoning import answered

ANALYSIS = "<|channel|>analysis<|message|>Easy sum.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def model(tmp_path_factory, vocabulary_in):
    """model("pairs", "control") is a prompter and its vocabulary, in which the family's markers are of that kind."""

    @functools.cache
    def make(family, kind):
        path = write_vocabulary(tmp_path_factory.mktemp("family") / "vocabulary.gguf", FAMILIES[family], kind)
        return Prompter(vocabulary_in(path), FAMILIES[family]), vocabulary_in(path)

    return make


def said(model, text, **options):
    """The text, the reasoning and the calls of an answer that the grammar, if there is one, allows."""
    prompter, vocabulary = model
    prepared = chat(prompter, **options)
    assert not prepared.grammar or accepts(prompter, vocabulary, prepared, text)
    answer = read(vocabulary, prepared, vocabulary.tokenize(text, parse_special=True), options.get("tools", ()))
    return answer.text, answer.reasoning, [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]


@pytest.mark.parametrize("kind", ["text", "control"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_templates_own_answer_is_allowed_read_back_and_cached(model, family, kind):
    is_single = family == "channels"
    for calls, remark, thought in (
        ([SHELL], "", ""),
        ([EDITING] if is_single else [EDITING, NOTHING, SHELL], "" if is_single else "Looking.", "Plan"),
    ):
        trip = round_trip(*model(family, kind), calls, said=remark, thought=thought)
        assert (trip.text, trip.reasoning, trip.calls, trip.is_cached) == (remark, thought, calls, True)


@pytest.mark.parametrize("kind", ["text", "control"])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_call_that_the_grammar_allows_fits_its_schema(model, family, kind):
    check_random_calls(*model(family, kind), range(3))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_that_is_cut_off_has_the_start_of_its_arguments(model, family):
    prompter, vocabulary = model(family, "control")
    prepared = chat(prompter, tools=TOOLS)
    tokens = vocabulary.tokenize(round_trip(prompter, vocabulary, [EDITING]).written, parse_special=True)
    whole = read(vocabulary, prepared, tokens, TOOLS).tool_calls[0].arguments
    for length in range(len(tokens) // 2, len(tokens), 7):
        transcript, delta = Transcript(prepared.output, [], TOOLS, "seed"), pb.Delta()
        for token in tokens[:length]:
            transcript.feed(Token(piece=vocabulary.piece(token)), delta)
        transcript.finish(delta)
        # Half of a closing mark, or of a literal, can only be taken for text.
        settled = re.sub(r'(<[^"]*|"[a-z-]{0,4})$', "", delta.tool_calls[0].arguments)
        assert (delta.text, whole[: len(settled)]) == ("", settled)


@pytest.mark.parametrize("kind", ["text", "user", "control"])
def test_channels_sort_an_answer(model, kind):
    channels, call = model("channels", kind), "<|channel|>commentary to=functions.shell <|constrain|>json<|message|>"
    assert said(channels, f"{ANALYSIS}{FINAL}4") == ("4", "Easy sum.", [])
    assert said(channels, f"{ANALYSIS}{ANALYSIS}{FINAL}4")[0] == "4"
    assert said(channels, f"{ANALYSIS}<|channel|>fin") == ("", "Easy sum.", [])
    assert said(channels, f"{ANALYSIS}{FINAL}4", tools=TOOLS) == ("4", "Easy sum.", [])
    aside = "<|channel|>commentary<|message|>Checking.<|end|><|start|>assistant"
    answer = said(channels, ANALYSIS + aside + call + '{"command": "ls"}', tools=TOOLS)
    assert answer == ("Checking.", "Easy sum.", [("shell", {"command": "ls"})])
    assert said(channels, f"{ANALYSIS}{FINAL}[1]", constraint={"json_schema": '{"type": "array"}'})[0] == "[1]"


def test_a_regex_that_spells_the_markers_describes_the_whole_answer(model):
    prompter, vocabulary = channels = model("channels", "text")
    regex = {"regex": re.escape(f"{ANALYSIS}{FINAL}4").replace("\\ ", " ")}
    assert said(channels, f"{ANALYSIS}{FINAL}4", constraint=regex) == ("4", "Easy sum.", [])
    assert not accepts(prompter, vocabulary, chat(prompter, constraint=regex), f"{ANALYSIS}{ANALYSIS}{FINAL}4")


def test_a_budget_closes_a_channel(model):
    prompter, vocabulary = model("channels", "control")
    prepared = chat(prompter, reasoning_budget=3, constraint={"regex": "yes"})
    tokens = answered(prompter, vocabulary, prepared, ANALYSIS)
    answer = read(vocabulary, prepared, tokens)
    assert (answer.reasoning, answer.text) == ("Eas", "yes")


@pytest.mark.parametrize(("family", "opening"), [("channels", FINAL), ("wrapped", "<|say|>")])
def test_a_continued_answer_starts_inside_its_text(model, family, opening):
    prompter, vocabulary = model(family, "control")
    options = {"messages": [user("Count"), {"role": "assistant", "content": "One,"}], "continue_final_message": True}
    assert vocabulary.detokenize(chat(prompter, **options).tokens).endswith(f"{opening}One,")
    assert said((prompter, vocabulary), " two", tools=TOOLS, **options) == (" two", "", [])
    assert chat(prompter, tools=TOOLS, tool_choice=pb.TOOL_CHOICE_REQUIRED, **options).grammar


def test_the_markers_around_text_are_no_part_of_it(model):
    wrapped = model("wrapped", "text")
    for options in (
        {},
        {"tools": TOOLS},
        {"constraint": {"regex": "H."}},
        {"tools": TOOLS, "tool_choice": pb.TOOL_CHOICE_NONE},
    ):
        assert said(wrapped, "<|muse|>Hm<|/muse|><|say|>Hi<|/say|>", **options) == ("Hi", "Hm", [])
