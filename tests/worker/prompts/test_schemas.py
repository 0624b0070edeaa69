"""A valid schema never fails a request, and is narrowed or loosened only where the response says so."""

import enum
import functools
import json
import pathlib
import uuid

import pydantic
import pytest

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_worker.prompts import Prompter
from worker.prompts.families import FAMILIES
from worker.prompts.round_trip import round_trip
from worker.prompts.support import accepts, chat, template, tool

# One form for each way of writing values.
SOURCES = {
    "json": template("hermes"),
    "keyed": template("qwen_xml"),
    "marked": template("gemma4").replace("dictsort", "items"),
    "typed": FAMILIES["typed"],
}
BIG = 2**53 + 1
MANY = {f"p{number}": number for number in range(70)}
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def one(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def values(*given):
    return [{"a": value} for value in given]


def branch(**constants):
    return {"properties": {key: {"const": value} for key, value in constants.items()}, "required": list(constants)}


# Each has a schema, arguments that must be possible, and arguments that must not. All are enforced in full.
ENFORCED = {
    "a length limit": (one(TEXT | {"maxLength": 100}), values("Buy milk", "x" * 100), values("x" * 101)),
    "a huge length limit": (one(TEXT | {"maxLength": 524288}), values("Buy milk"), []),
    "a JavaScript pattern": (one(TEXT | {"pattern": r"^[^\0/]+$"}), values("a.txt"), values("a/b")),
    "an unanchored pattern": (one(TEXT | {"pattern": r"(^a$)|b\d"}), values("a", "xb1y"), values("ax")),
    "a format": (one(TEXT | {"format": "date-time"}), values("2024-02-29T10:00:00Z"), values("tomorrow")),
    "a format that only describes": (one(TEXT | {"format": "file-path"}), values("/tmp"), []),
    "int64 bounds": (
        one(WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1}),
        values(-(2**63), 0, 2**63 - 1),
        values(-(2**63) - 1, 2**63),
    ),
    "the bounds of a double": (one({"type": "number", "maximum": 1.7976931348623157e308}), values(1.5), []),
    "an old exclusive bound": (one(WHOLE | {"minimum": 1, "exclusiveMinimum": True}), values(2), values(1)),
    "large constants": (one({"enum": [BIG, "x"]}), values(BIG, "x"), values(BIG - 1)),
    "a string that reads as a number": (one({"enum": ["1", 2]}), values("1", 2), values(3)),
    "nullable": (one(WHOLE | {"nullable": True}), values(None, 1), values("x")),
    "null keywords": ({"type": "object", "properties": {}, "required": None}, [{}], values(1)),
    "a union at the root": (
        {"type": "object", "oneOf": [branch(action="off"), branch(action="dim", level=3)]},
        [{"action": "off"}, {"action": "dim", "level": 3}, {"level": 3, "action": "dim"}],
        [{"action": "dim"}],
    ),
    "alternative requirements": (
        branch(room="hall", id=7) | {"required": [], "anyOf": [{"required": ["room"]}, {"required": ["id"]}]},
        [{"room": "hall"}, {"id": 7}, {"id": 7, "room": "hall"}],
        [{}],
    ),
    "any order": (
        branch(start=1, count=2, step=3) | {"required": ["count"]},
        [{"count": 2, "start": 1}, {"step": 3, "start": 1, "count": 2}],
        [{"start": 1}],
    ),
    "many required parameters": (branch(**MANY), [MANY], [dict(list(MANY.items())[:-1])]),
    "many optional parameters": (branch(**MANY) | {"required": []}, [{"p69": 69, "p63": 63, "p0": 0}], [{"p69": 1}]),
    "extra parameters": (
        one(TEXT) | {"additionalProperties": WHOLE},
        [{"b": 1, "a": "x", "ab": 2}],
        [{"a": "x", "b": "y"}, {"b": 1}],
    ),
    "patterned parameters": (
        {"patternProperties": {"^n_": WHOLE}, "additionalProperties": False},
        [{"n_1": 1, "n_2": 2}],
        [{"m": 1}],
    ),
    "an intersection": (
        {"allOf": [one(WHOLE | {"minimum": 2}), one({"type": "number", "minimum": 1, "maximum": 3})]},
        values(2, 3),
        values(1, 4, 2.5),
    ),
    "a map with named keys": (
        {"propertyNames": {"type": "string", "enum": ["x", "y"]}, "additionalProperties": WHOLE},
        [{"y": 1, "x": 2}],
        [{"z": 1}],
    ),
}


class Colour(enum.Enum):
    RED = "red"


class Model(pydantic.BaseModel):
    """What pydantic writes for a map, a path, bytes, a tuple and a map with keys of an enum."""

    counts: dict[str, int]
    path: pathlib.Path
    data: bytes
    pair: tuple[int, str]
    by_colour: dict[Colour, float]
    id: uuid.UUID | None = None


MODEL = {"counts": {"a": 1}, "path": "/a", "data": "x", "pair": [1, "b"], "by_colour": {"red": 0.5}}
# As Zod 4 writes z.record(z.string(), z.int()) and z.base64().
SAFE = {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}
RECORD = {"type": "object", "propertyNames": TEXT, "additionalProperties": SAFE}
BASE64 = TEXT | {"format": "base64", "contentEncoding": "base64", "pattern": "^$|^(?:[0-9a-zA-Z+/]{4})*$"}
SET = {"type": "array", "items": WHOLE, "uniqueItems": True}


@pytest.fixture(scope="module")
def prompter_for(vocabulary):
    return functools.cache(lambda form: Prompter(vocabulary, SOURCES[form]))


def can_write(prompter, vocabulary, tools, arguments, name="f", **options):
    return round_trip(prompter, vocabulary, [(name, arguments)], tools=tools, **options).calls == [(name, arguments)]


@pytest.mark.parametrize("form", SOURCES)
@pytest.mark.parametrize("case", ENFORCED)
def test_a_strict_tool_allows_what_its_schema_allows(prompter_for, vocabulary, form, case):
    (schema, possible, impossible), prompter = ENFORCED[case], prompter_for(form)
    tools = [tool("f", schema)]
    tools[0].strict = True
    assert [a for a in possible + impossible if can_write(prompter, vocabulary, tools, a)] == possible


@pytest.mark.parametrize("form", SOURCES)
@pytest.mark.parametrize(
    ("schema", "value", "keyword"),
    [
        (TEXT | {"pattern": r"^(a)\1$", "maxLength": 2}, "zz", "pattern"),
        (TEXT | {"not": {"const": "a"}}, "a", "not"),
        ({"$ref": "https://example.org/thing.json"}, 1, "$ref"),
        (SET, [1], "uniqueItems"),
    ],
)
def test_what_cannot_be_enforced_is_named(prompter_for, vocabulary, form, schema, value, keyword):
    tools = [tool("g"), tool("f", one(schema))]
    assert chat(prompter_for(form), tools=tools).loosened == [f"tools[1].parameters.a: {keyword}"]
    assert can_write(prompter_for(form), vocabulary, tools, {"a": value})
    assert not can_write(prompter_for(form), vocabulary, tools, {})


@pytest.mark.parametrize(("form", "mark"), [("keyed", "\n</parameter>\n"), ("marked", '<|"|>')])
def test_a_constant_that_its_own_mark_would_cut_is_named(prompter_for, form, mark):
    tools = [tool("f", one({"enum": ["plain", f"a{mark}b"]}))]
    [note] = chat(prompter_for(form), tools=tools).loosened
    assert note.startswith("tools[0].parameters.a: a constant")
    tools[0].strict = True
    with pytest.raises(InvalidRequestError, match="a constant"):
        chat(prompter_for(form), tools=tools)


def test_a_schema_that_is_too_much_for_a_grammar_is_given_up_alone(prompter_for, vocabulary):
    chain = {str(i): one({"$ref": f"#/$defs/{i + 1}"}) for i in range(200)} | {"200": WHOLE}
    tools = [tool("deep", one({"$ref": "#/$defs/0"}) | {"$defs": chain}), tool("f", one(WHOLE))]
    assert [note.split(".")[0] for note in chat(prompter_for("json"), tools=tools).loosened] == ["tools[0]"]
    assert not can_write(prompter_for("json"), vocabulary, tools, {"a": "x"})


@pytest.mark.parametrize(
    ("schema", "possible", "impossible"),
    [
        (Model.model_json_schema(), MODEL, MODEL | {"by_colour": {"blue": 1}}),
        (RECORD, {"a": 1, "b": 2}, {"a": "x"}),
        (BASE64, "AAAA", "A"),
        ({"type": "array", "uniqueItems": False}, [1, 1], {}),
        ({"const": BIG}, BIG, BIG - 1),
        (one(TEXT | {"nullable": True}), {"a": None}, {"a": 1}),
    ],
)
def test_a_strict_answer_takes_what_generators_write(prompter_for, vocabulary, schema, possible, impossible):
    prompter = prompter_for("json")
    prepared = chat(prompter, constraint={"json_schema": json.dumps(schema)})
    assert not prepared.loosened
    assert all(accepts(prompter, vocabulary, prepared, json.dumps(possible, indent=i)) for i in (None, 2))
    assert not accepts(prompter, vocabulary, prepared, json.dumps(impossible))


def test_only_a_strict_answer_is_refused(prompter_for, vocabulary):
    prompter, constraint = prompter_for("json"), {"json_schema": json.dumps(one(SET))}
    prepared = chat(prompter, constraint=constraint | {"strict": False})
    assert prepared.loosened == ["response_format.a: uniqueItems"]
    assert accepts(prompter, vocabulary, prepared, '{"a": [1, 2]}')
    assert not accepts(prompter, vocabulary, prepared, '{"a": ["x"]}')
    with pytest.raises(InvalidRequestError, match=r"response_format\.a: uniqueItems"):
        chat(prompter, constraint=constraint)


def test_only_allowed_tools_can_be_called(prompter_for, vocabulary):
    tools, prompter = [tool("f"), tool("g")], prompter_for("json")
    assert [name for name in "fg" if can_write(prompter, vocabulary, tools, {}, name, allowed_tools=["g"])] == ["g"]


PATCH = """start: "*** Begin" LF line+ "*** End" LF?
line: ("+" | "-") /(.*)/ LF  // a change
%import common.LF"""


@pytest.mark.parametrize("form", SOURCES)
def test_a_custom_tools_text_follows_its_format(prompter_for, vocabulary, form):
    def custom(**input_format):
        schema = json.dumps({"properties": {"input": TEXT}, "required": ["input"]})
        return [pb.Tool(name="f", parameters_json=schema, input_format=input_format)]

    prompter = prompter_for(form)
    for tools, possible in ((custom(grammar=PATCH), '*** Begin\n+say "é"\n*** End'), (custom(regex=r"\d+"), "12")):
        assert not chat(prompter, tools=tools).loosened
        assert can_write(prompter, vocabulary, tools, {"input": possible})
        assert not can_write(prompter, vocabulary, tools, {"input": "other"})
    recursive = custom(grammar='start: "(" start ")" | "x"')
    assert chat(prompter, tools=recursive).loosened == ["tools[0].parameters.input: grammar"]
