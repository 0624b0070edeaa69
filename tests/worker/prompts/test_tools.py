"""Each tool form is detected, its grammar agrees with its parser, and an answer renders back to itself."""

import json

import jsonschema
import pytest

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_chaos.tiny_models import CHAT_TEMPLATE
from kvrelay_worker.prompts import Prompter
from worker.prompts.support import FORMS, accepts, chat, read, template, tool, user, walk

REQUIRED = pb.TOOL_CHOICE_REQUIRED
SCHEMAS = {
    "now": {"type": "object", "properties": {}, "additionalProperties": False},
    "find": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
    "find_all": {
        "type": "object",
        "properties": {
            "code": {"type": "string", "pattern": r"^\d{2}$"},
            "short": {"type": "string", "minLength": 1, "maxLength": 3},
            "unit": {"enum": ["c", "f", 7]},
            "limit": {"type": "integer", "minimum": 1, "maximum": 99},
            "exact": {"type": "boolean"},
            "note": {"type": ["string", "null"]},
            "near": {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]},
            "path": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        },
        "required": ["code", "limit", "near"],
        "$defs": {
            "point": {"type": "object", "properties": {"x": {"const": 1}}, "additionalProperties": False},
        },
    },
}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
CALL = {
    "hermes": '<tool_call>\n{"name": "find", "arguments": {"query": "a"}}\n</tool_call>',
    "qwen_xml": "<tool_call>\n<function=find>\n<parameter=query>\na\n</parameter>\n</function>\n</tool_call>",
    "llama3": '{"name": "find", "parameters": {"query": "a"}}',
    "gemma4": '<|tool_call>call:find{query:<|"|>a<|"|>}<tool_call|>',
    "mistral": '[TOOL_CALLS]find[ARGS]{"query": "a"}',
    "mistral_json": '[TOOL_CALLS][{"name": "find", "arguments": {"query": "a"}}]',
}


def twice(form):
    call = CALL[form]
    return f"{call[:-1]}, {call.removeprefix('[TOOL_CALLS][')}" if form == "mistral_json" else f"{call}\n{call}"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("choice", [pb.TOOL_CHOICE_AUTO, pytest.param(REQUIRED, marks=pytest.mark.optin)])
def test_any_call_that_the_grammar_allows_fits_its_schema(marked, form, choice):
    prompter = Prompter(marked, template(form, reasons=True))
    prepared = chat(prompter, tools=TOOLS, tool_choice=choice)
    assert prepared.output.tool_form == form
    opening = CALL[form][: CALL[form].index("find")]
    for seed, name in enumerate(["now", "find", "find", *["find_all"] * 5]):
        start = "<think>hm</think>\n" * (seed % 2) + opening + name
        answer = read(marked, prepared, walk(prompter, marked, prepared, seed, start=start), TOOLS)
        assert answer.tool_calls[0].name.startswith(name)
        assert (answer.text, answer.reasoning) == ("", "hm" * (seed % 2))
        for call in answer.tool_calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("reasons", [pytest.param(False, marks=pytest.mark.optin), True])
def test_what_each_tool_choice_allows(marked, form, reasons):
    prompter, call = Prompter(marked, template(form, reasons=reasons)), CALL[form]
    answers = {
        "empty": "",
        "text": 'Use {braces} and <tool> "freely"',
        "json": '{"answer": 1}',
        "call": call,
        "two": twice(form),
        "undeclared": call.replace("find", "lose"),
        "malformed": call.replace("query", "other"),
        "cut": call[:-2],
    }

    def allows(**options):
        prepared = chat(prompter, tools=TOOLS, **options)
        found = {name for name, text in answers.items() if accepts(prompter, marked, prepared, text)}
        if reasons:
            thought = "<think>\nhm\n</think>\n\n"
            assert found == {
                name for name, text in answers.items() if accepts(prompter, marked, prepared, thought + text)
            }
        return found

    calls = {"call"} if form == "llama3" else {"call", "two"}
    assert allows() == {"empty", "text", "json"} | calls
    assert allows(parallel_tool_calls=False) == {"empty", "text", "json", "call"}
    assert allows(tool_choice=REQUIRED) == calls
    assert allows(tool_choice=REQUIRED, tool_name="find") == {"call"}
    assert allows(tool_choice=REQUIRED, tool_name="now") == set()
    constraint = {"json_schema": '{"properties": {"answer": {}}, "type": "object", "additionalProperties": false}'}
    assert allows(constraint=constraint) == {"json"} | calls
    assert allows(constraint=constraint, tool_choice=REQUIRED) == calls
    none = chat(prompter, tools=TOOLS, tool_choice=pb.TOOL_CHOICE_NONE)
    assert (none.grammar, none.output.tool_form) == ("", "")


def test_gemma_values_nest_and_recur(marked):
    node = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/node"}}}}
    properties = {
        "tree": {"$ref": "#/$defs/node"},
        "Env": {"type": "object", "additionalProperties": {"type": "string"}},
        "any": {},
        "xml:lang": {"const": {"b": [1, "x"], "a": None}},
        "pair": {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2},
    }
    tools = [tool("f", {"properties": properties, "$defs": {"node": node}})]
    prompter = Prompter(marked, template("gemma4"))
    prepared = chat(prompter, tools=tools)

    def said(members):
        text = f"<|tool_call>call:f{{{members}}}<tool_call|>".replace("'", '<|"|>')
        if not accepts(prompter, marked, prepared, text):
            return None
        (call,) = read(marked, prepared, marked.tokenize(text, parse_special=True), tools).tool_calls
        return json.loads(call.arguments)

    assert said("") == {}
    assert said("""any:[None,true,-1.5e3,{k:''}],Env:{A b:'"}\n,é\\'},tree:{kids:[{kids:[]},{}]}""") == {
        "any": [None, True, -1500, {"k": ""}],
        "Env": {"A b": '"}\n,é\\'},
        "tree": {"kids": [{"kids": []}, {}]},
    }
    assert said("pair:[1,2],'xml:lang':{a:null,b:[1,'x']}") == {"pair": [1, 2], "xml:lang": {"a": None, "b": [1, "x"]}}
    for wrong in ("pair:[1]", "pair:[1,2,3]", "Env:{a:1}", "tree:{kids:[1]}", "any:1,", ",any:1", "any:1,any:1", "x:1"):
        assert said(wrong) is None, wrong


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("mistral", CALL["mistral"].replace("[ARGS]", "[CALL_ID]a1B2c3D4e[ARGS]") * 2),
        ("mistral_json", twice("mistral_json").replace("}}", '}, "id": "a1B2c3D4e"}')),
    ],
)
def test_mistral_calls_may_have_ids_and_get_unique_ones(marked, form, text):
    prompter = Prompter(marked, template(form))
    prepared = chat(prompter, tools=TOOLS)
    assert accepts(prompter, marked, prepared, text)
    answer = read(marked, prepared, marked.tokenize(text, parse_special=True), TOOLS)
    assert (answer.text, [call.arguments for call in answer.tool_calls]) == ("", ['{"query": "a"}'] * 2)
    assert len({call.id for call in answer.tool_calls}) == 2


def test_a_llama3_answer_may_start_like_a_call(vocabulary):
    prompter = Prompter(vocabulary, template("llama3"))
    schema = {"type": "object", "properties": {"name": {}, "age": {}}, "additionalProperties": False}
    prepared = chat(prompter, tools=TOOLS, constraint={"json_schema": json.dumps(schema)})
    for text in ('{"name": "finder", "age": 3}', '{"name": "find"}', CALL["llama3"]):
        assert accepts(prompter, vocabulary, prepared, text)


def test_llama3_calls_may_have_a_tag_or_a_type(vocabulary_with):
    vocabulary = vocabulary_with("control")
    prompter = Prompter(vocabulary, template("llama3"))
    prepared = chat(prompter, tools=TOOLS)
    for text in ("<|python_tag|>" + CALL["llama3"], '{"type": "function", ' + CALL["llama3"][1:]):
        assert accepts(prompter, vocabulary, prepared, text)
        answer = read(vocabulary, prepared, vocabulary.tokenize(text, parse_special=True), TOOLS)
        assert (answer.text, answer.tool_calls[0].arguments) == ("", '{"query": "a"}')


@pytest.mark.parametrize("form", [*FORMS, "described"])
def test_an_answer_sent_back_extends_the_prompt(vocabulary_with, form):
    vocabulary = vocabulary_with("user")
    prompter = Prompter(vocabulary, CHAT_TEMPLATE if form == "described" else template(form, reasons=True))
    text = {
        "described": f"Looking.\n{CALL['hermes']}\n{CALL['hermes']}",
        "llama3": f"<think>\nhm\n</think>\n\n{CALL['llama3']}",
    }.get(form) or "<think>\nhm\n</think>\n\nLooking." + "\n" * (form != "mistral_json") + twice(form)
    first, tokens = chat(prompter, tools=TOOLS), vocabulary.tokenize(text, parse_special=True)
    assert accepts(prompter, vocabulary, first, text)
    answer = read(vocabulary, first, tokens, TOOLS)
    calls = [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in answer.tool_calls]
    assert calls
    said = {"role": "assistant", "content": answer.text, "reasoning_content": answer.reasoning, "tool_calls": calls}
    second = chat(prompter, [user("Hi"), said, {"role": "tool", "content": "found"}], tools=TOOLS)
    assert second.tokens[: len(first.tokens) + len(tokens)] == [*first.tokens, *tokens]


def test_a_template_without_tools_gets_them_described(vocabulary):
    results = [{"role": "tool", "content": text} for text in ("one", "two")]
    prepared = chat(Prompter(vocabulary, None), [{"role": "system", "content": "Rules"}, *results], tools=TOOLS)
    system, reply, _ = vocabulary.detokenize(prepared.tokens).split("<|im_end|>\n")
    assert system.startswith("<s><|im_start|>system\nRules\n\n")
    assert json.dumps(SCHEMAS["find"]) in system
    assert reply == "<|im_start|>user\n<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>"
    assert prepared.output.tool_form == "hermes"


def test_without_a_system_role_the_user_describes_the_tools(vocabulary):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}" + CHAT_TEMPLATE
    text = vocabulary.detokenize(chat(Prompter(vocabulary, strict), tools=TOOLS).tokens)
    assert text.startswith("<s><|im_start|>user\n")
    assert text.index("find_all") < text.index("Hi<|im_end|>")


def test_a_form_without_a_name_is_learnt(vocabulary):
    prompter, text = Prompter(vocabulary, template("unknown")), 'Well.\nCALL find WITH {"query": "a"}'
    prepared = chat(prompter, tools=TOOLS)
    assert accepts(prompter, vocabulary, prepared, text)
    answer = read(vocabulary, prepared, vocabulary.tokenize(text, parse_special=True), TOOLS)
    assert (answer.text, json.loads(answer.tool_calls[0].arguments)) == ("Well.", {"query": "a"})


def test_a_form_that_cannot_be_read_back_gives_way_to_described_tools(vocabulary):
    source = template("unknown").replace("{{ f.arguments }}", "{{ f.arguments.values() | join(' ') }}")
    prepared = chat(Prompter(vocabulary, source), tools=TOOLS)
    assert prepared.output.tool_form == "hermes"
    assert "<tool_call>" in vocabulary.detokenize(prepared.tokens)


@pytest.mark.parametrize("form", FORMS)
def test_a_bad_schema_names_its_tool(vocabulary, form):
    """What is no schema is always refused. What merely cannot be enforced is refused only in a strict tool."""
    prompter = Prompter(vocabulary, template(form))
    invalid, unenforceable = [{"type": "text"}, {"enum": 3}], [{"$ref": "#/nowhere"}, {"pattern": "("}, False]
    for bad in invalid + unenforceable:
        tools = [TOOLS[0], tool("bad", {"properties": {"a": bad}, "required": ["a"]})]
        if bad in unenforceable:
            assert chat(prompter, tools=tools).loosened[0].startswith("tools[1].parameters")
            tools[1].strict = True
        with pytest.raises(InvalidRequestError) as caught:
            chat(prompter, tools=tools)
        assert caught.value.field == "tools[1].parameters"
        assert "%json" not in caught.value.message


@pytest.mark.parametrize("form", FORMS)
def test_keywords_that_cannot_be_enforced_do_not_cost_an_agent_its_tool(vocabulary, form):
    properties = {
        "set": {"type": "array", "items": {"enum": [1]}, "uniqueItems": True, "maxItems": 1},
        "mail": {"type": "string", "pattern": r"^(?!\.)\w+$", "format": "house-style"},
        "either": {"oneOf": [{"type": "integer"}, {"minimum": 0}]},
        "again": {"$ref": "#/properties/set"},
    }
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": properties}
    tools = [tool("f", schema | {"required": list(properties)})]
    prompter = Prompter(vocabulary, template(form))
    prepared = chat(prompter, tools=tools, tool_choice=REQUIRED, tool_name="f")
    (call,) = read(vocabulary, prepared, walk(prompter, vocabulary, prepared, 0), tools).tool_calls
    assert sorted(json.loads(call.arguments)) == sorted(properties)
    notes = {note.removeprefix("tools[0].parameters") for note in prepared.loosened}
    assert notes >= {".mail: pattern", ".either: oneOf"}
    assert not any(note.startswith((".set", ".again")) for note in notes)
