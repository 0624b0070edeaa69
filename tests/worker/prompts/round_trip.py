"""Takes a template's own rendering of an answer through the grammar and the parser, and back into the next prompt."""

import json
import os.path
import re
from dataclasses import dataclass

import gguf
import jsonschema

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.answer_forms import MARKER, NAME, START, TEXT, spellings
from worker.prompts.support import allowed, chat, read, tool, user, walk

CHANGE = {"type": "object", "properties": {"line": {"type": "integer"}, "text": {"type": ["string", "null"]}}}
EDIT = {
    "changes": {"type": "array", "items": CHANGE, "description": "What to change"},
    "dry": {"type": "boolean", "description": "Only try"},
    "limit": {"type": "number", "description": "Seconds"},
    "path": {"type": "string", "description": "The file"},
}
COMMAND = {"command": {"type": "string", "description": "A command"}}
TOOLS = [
    tool("shell", {"type": "object", "properties": COMMAND, "required": ["command"]}),
    tool("edit", {"type": "object", "properties": EDIT, "required": ["path"]}),
    tool("edit_all", {"type": "object", "properties": {}, "required": []}),
]
SHELL = ("shell", {"command": "grep -n \"naïve {x}\" a.py <b\necho 'c' \\ & done"})
CHANGES = [{"line": 3, "text": "x = [1, 2]"}, {"line": 4}]
EDITING = ("edit", {"changes": CHANGES, "dry": False, "limit": -1.5, "path": "12"})
NOTHING = ("edit_all", {})
# Every value of it comes to an end, whatever a model prefers.
BOUNDED = {
    "properties": {
        "code": {"type": "string", "pattern": r"^\d{2}$"},
        "short": {"type": "string", "minLength": 1, "maxLength": 3},
        "unit": {"enum": ["c", "7", 8, None]},
        "count": {"type": "integer", "minimum": -5, "maximum": 99},
        "exact": {"type": "boolean"},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        "pair": {"type": "array", "prefixItems": [{"const": "x"}, {"type": "boolean"}], "items": False, "minItems": 1},
    },
    "required": ["code", "count"],
    "$defs": {"point": {"type": "object", "properties": {"x": {"const": 1}}, "additionalProperties": False}},
}


def write_vocabulary(path, template, kind):
    """A vocabulary of bytes, in which the template's markers are "control" tokens, "user"-defined ones, or "text"."""
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL, "\u2581": kinds.NORMAL}
    tokens["<|im_end|>"] = kinds.CONTROL
    if kind != "text" and "<|calls|>" in template:  # Without this one, llama.cpp takes Solar's <|end|> for the end.
        tokens["<|flush|>"] = kinds.CONTROL
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    # Tags such as <item> are data, and never tokens.
    for marker in (m for m in MARKER.findall(template) if m not in tokens and not re.search(r"^</?[a-z]+>$|'", m)):
        if kind != "text" or "\u2581" in marker:  # As text, llama.cpp would read that character as a space.
            tokens[marker] = kinds.CONTROL if kind == "control" else kinds.USER_DEFINED
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_add_space_prefix(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@dataclass
class Trip:
    """What came of one answer."""

    written: str
    text: str
    reasoning: str
    calls: list
    # The prompt and the answer are the start of the next prompt.
    is_cached: bool
    # The answer's calls come again in the next prompt, though the template may have dropped something before them.
    recurs: bool


def exchange(calls, ids, **fields):
    made = [{"id": id_, "name": name, "arguments": json.dumps(a)} for id_, (name, a) in zip(ids, calls, strict=True)]
    results = [{"role": "tool", "tool_call_id": id_, "content": "Outcome"} for id_ in ids]
    return [user("Fix a.py"), {"role": "assistant", "tool_calls": made, **fields}, *results]


def round_trip(prompter, vocabulary, calls, *, said="", thought="", tools=TOOLS, **options):
    """A model writes what its template makes of these calls, for as long as the grammar lets it and it may then end."""

    def prepare(messages):
        prepared = chat(prompter, messages, tools=tools, **options)
        return prepared, vocabulary.detokenize(prepared.tokens)

    prepared, prompt = prepare([user("Fix a.py")])
    thought = thought if prepared.output.reasoning_end else ""
    ids = [f"toolu_{index}" for index in range(len(calls))]
    _, longer = prepare(exchange(calls, ids, content=said, reasoning_content=thought))
    written = _turn(prompt, longer.partition("Outcome")[0], prepared.output, thought)
    tokens = _accepted(prompter, vocabulary, prepared, vocabulary.tokenize(written, parse_special=True))

    answer = read(vocabulary, prepared, tokens, tools)
    parsed = [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]
    ids = [call.id for call in answer.tool_calls]
    again, text = prepare(exchange(parsed, ids, content=answer.text, reasoning_content=answer.reasoning))
    written, both = vocabulary.detokenize(tokens), [*prepared.tokens, *tokens]
    is_cached = vocabulary.detokenize(again.tokens).startswith(vocabulary.detokenize(both))
    return Trip(written, answer.text, answer.reasoning, parsed, is_cached, written[written.find(calls[0][0]) :] in text)


def check_random_calls(prompter, vocabulary, seeds):
    """Whatever call the grammar lets a model write is read as one that fits the schema."""
    tools = [tool("pick", BOUNDED)]
    prepared = chat(prompter, tools=tools, tool_choice=pb.TOOL_CHOICE_REQUIRED, parallel_tool_calls=False)
    output = prepared.output
    opening = spellings(output.form, TEXT if output.form.text_open else START, NAME)[0]
    start = output.reasoning_end * output.reasoning_open + re.sub("⟨.*?⟩", "1", opening) + "pick"
    for seed in seeds:
        tokens = walk(prompter, vocabulary, prepared, seed, start=start)
        answer = read(vocabulary, prepared, tokens, tools)
        assert (answer.text, answer.reasoning, len(answer.tool_calls)) == ("", "", 1), vocabulary.detokenize(tokens)
        jsonschema.validate(json.loads(answer.tool_calls[0].arguments), BOUNDED)


def _turn(prompt, longer, output, thought):
    """What a model writes after the prompt, if the next prompt is to be `longer`."""
    if longer.startswith(prompt):
        return longer[len(prompt) :]
    # The template has dropped the end of the prompt: reasoning that it opened or closed, or an instruction.
    prompt, longer = (text.partition("Fix a.py")[2] for text in (prompt, longer))
    shared = os.path.commonprefix([prompt, longer]).removesuffix("<")  # noqa: RUF071 (these are not paths)
    cut = next((m.start() for m in MARKER.finditer(longer) if m.start() < len(shared) < m.end()), len(shared))
    rest = longer[cut:]
    if ends := [m for m in MARKER.finditer(rest) if prompt.rstrip().endswith(m[0])]:
        rest = rest[ends[0].end() :]
    is_missing = output.reasoning_open and output.reasoning_end not in rest
    return f"{thought}{output.reasoning_end}{rest}" if is_missing else rest


def _accepted(prompter, vocabulary, prepared, tokens):
    """The longest start of the tokens after which the grammar allows the end."""
    matcher, length = prompter.grammars.matcher(prepared.grammar, []), 0
    for index, token in enumerate([*tokens, None]):
        choices = allowed(matcher, vocabulary)
        if vocabulary.ends & choices:
            length = index
        if token not in choices or token in vocabulary.ends:
            break
        matcher.accept(token)
    return tokens[:length]
