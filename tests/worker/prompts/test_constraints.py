"""Schemas, grammars and regexes bind the answer from its first token, and bad ones fail before it."""

import json

import jsonschema
import numpy as np
import pytest

from kvrelay.errors import InvalidRequestError
from kvrelay_chaos.tiny_models import FIRST_BYTE
from kvrelay_worker.prompts import Prompter
from worker.prompts.support import accepts, allowed, chat, read, template, walk

AMBIGUOUS = "root ::= root root | " + " | ".join(f"[{letter}]" for letter in "abcdefghijklmnopqrstuvwxyz")
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "next": {"anyOf": [{"type": "null"}, {"$ref": "#"}]}},
    "required": ["name", "next"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def prompter(vocabulary):
    return Prompter(vocabulary, None)


def byte(character):
    return FIRST_BYTE + ord(character)


@pytest.mark.parametrize("seed", range(5))
def test_any_answer_fits_the_schema(prompter, vocabulary, seed):
    prepared = chat(prompter, constraint={"json_schema": json.dumps(SCHEMA)})
    answer = read(vocabulary, prepared, walk(prompter, vocabulary, prepared, seed))
    jsonschema.validate(json.loads(answer.text), SCHEMA)


def test_json_may_be_indented_but_cannot_stall(prompter, vocabulary):
    schema = {"type": "object", "x-guidance": {"whitespace_pattern": " +"}}
    prepared = chat(prompter, constraint={"json_schema": json.dumps(schema)})
    for indent in (None, 4):
        assert accepts(prompter, vocabulary, prepared, json.dumps({"a": [{"b": 1}, 2]}, indent=indent))
    for stalled in ("{" + " " * 50 + "}", "{\n\n\n}", "{}\n"):
        assert not accepts(prompter, vocabulary, prepared, stalled)


@pytest.mark.parametrize(
    "constraint",
    [{"regex": r"a/\d+"}, {"grammar": 'root ::= "a/" [0-9]+'}, {"grammar": 'start: "a/" /[0-9]+/'}],
)
@pytest.mark.parametrize("reasons", [False, True])
def test_regex_gbnf_and_lark(vocabulary, constraint, reasons):
    prompter = Prompter(vocabulary, template("hermes", reasons=reasons))
    prepared = chat(prompter, constraint=constraint)
    assert accepts(prompter, vocabulary, prepared, "a/12")
    assert not accepts(prompter, vocabulary, prepared, "a/")
    assert accepts(prompter, vocabulary, prepared, "<think>hm</think>\n\na/1") == reasons


@pytest.mark.parametrize("kind", ["text", "user", "control"])
def test_open_reasoning_must_close_before_the_answer(vocabulary_with, kind):
    vocabulary = vocabulary_with(kind)
    prompter = Prompter(vocabulary, template("hermes", reasons=True))
    prepared = chat(prompter, constraint={"json_schema": '{"type": "object"}'}, kwargs={"think": "open"})
    assert accepts(prompter, vocabulary, prepared, "a </b> c\n</think>\n\n{}")
    for text in ("{}", "a</think>b", "a</think>b</think>{}"):
        assert not accepts(prompter, vocabulary, prepared, text)


@pytest.mark.parametrize(
    ("constraint", "field"),
    [
        ({"json_schema": "{"}, "response_format"),
        ({"json_schema": '{"type": "text"}'}, "response_format"),
        ({"json_schema": '{"$ref": "#/nowhere"}'}, "response_format"),
        ({"json_schema": '{"type": "array", "uniqueItems": true}'}, "response_format"),
        ({"json_schema": '{"type": "integer", "minimum": 2, "maximum": 1}'}, "response_format"),
        ({"grammar": "root ::= missing"}, "grammar"),
        ({"grammar": "start: <|no_such_token|>"}, "grammar"),
        ({"grammar": ""}, "grammar"),
        ({"grammar": 'root ::= "a"\n' + "".join(f'r{i} ::= "a"\n' for i in range(1000))}, "grammar"),
        ({"regex": "("}, "regex"),
        ({"regex": "a" * 300_000}, "regex"),
    ],
)
def test_a_bad_constraint_names_its_field(prompter, constraint, field):
    with pytest.raises(InvalidRequestError) as caught:
        chat(prompter, constraint=constraint)
    assert caught.value.field == field


def chain(length):
    definitions = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)} | {str(length): {"const": 1}}
    return {"json_schema": json.dumps({"$ref": "#/$defs/0", "$defs": definitions})}


def test_a_schema_that_would_overflow_the_stack_is_refused(prompter, vocabulary):
    assert accepts(prompter, vocabulary, chat(prompter, constraint=chain(150)), "1")
    with pytest.raises(InvalidRequestError, match="too long a chain"):
        chat(prompter, constraint=chain(5000))


@pytest.mark.optin
def test_a_regex_that_would_compile_for_too_long_is_refused(prompter):
    with pytest.raises(InvalidRequestError, match="takes more than"):
        chat(prompter, constraint={"regex": "a?" * 100_000})


@pytest.mark.timeout(20, method="thread")
def test_a_mask_does_not_read_ahead(prompter, vocabulary):
    grammar = chat(prompter, constraint={"regex": "(a{1000}){1000000}"}).grammar
    assert allowed(prompter.grammars.matcher(grammar, []), vocabulary) == {byte("a")}


def test_an_ambiguous_grammar_is_ended_once_it_is_slow(prompter, vocabulary):
    matcher = prompter.grammars.matcher(chat(prompter, constraint={"grammar": AMBIGUOUS}).grammar, [])
    with pytest.raises(InvalidRequestError, match="read in only one way"):
        for _ in range(900):
            allowed(matcher, vocabulary)
            matcher.accept(byte("a"))


def test_a_mask_keeps_allowed_logits_and_ends_with_every_end_token(prompter, vocabulary):
    matcher = prompter.grammars.matcher(chat(prompter, constraint={"regex": "[ab]"}).grammar, [])
    logits = np.arange(vocabulary.size, dtype=np.float32)
    matcher.mask(logits)
    assert logits[logits != -np.inf].tolist() == [byte("a"), byte("b")]
    matcher.accept(byte("a"))
    assert len(vocabulary.ends) > 1
    assert allowed(matcher, vocabulary) == vocabulary.ends


def test_free_text_has_no_control_token_but_the_ends(prompter, vocabulary):
    matcher = prompter.grammars.matcher(chat(prompter, constraint={"regex": "(?s:.*)"}).grammar, [])
    assert allowed(matcher, vocabulary) & vocabulary.control == vocabulary.ends


def test_a_replay_arrives_at_the_same_mask(prompter, vocabulary):
    prepared = chat(prompter, constraint={"json_schema": json.dumps(SCHEMA)})
    tokens = walk(prompter, vocabulary, prepared, 0)
    live = prompter.grammars.matcher(prepared.grammar, [])
    for index, token in enumerate(tokens):
        replayed = prompter.grammars.matcher(prepared.grammar, tokens[:index])
        assert allowed(replayed, vocabulary) == allowed(live, vocabulary)
        live.accept(token)


@pytest.mark.parametrize(("grammar", "accepted"), [("start: (", []), ('start: "a"', [byte("b")]), ('start: "a"', [-1])])
def test_a_bad_grammar_or_replay_is_refused(prompter, grammar, accepted):
    with pytest.raises(InvalidRequestError):
        prompter.grammars.matcher(grammar, accepted)
