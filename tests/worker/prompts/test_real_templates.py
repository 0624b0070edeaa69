"""An agent's conversation, with the chat templates that real models ship, as the pinned llama.cpp source has them."""

import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from kvrelay_worker.prompts import Prompter
from llama_source import source_archive
from worker.prompts.support import accepts, chat, read, tool, user

pytestmark = pytest.mark.optin


@dataclass
class Model:
    template: str
    # The archive has no vocabulary of Mistral's, so those get a small one in which their markers are control tokens.
    vocabulary: str | None
    form: str
    # How it opens and closes its reasoning, after the prompt.
    thought: tuple[str, str] | None = None


MODELS = [
    Model("Qwen3.5-4B", "qwen35", "qwen_xml", ("", "\n</think>\n\n")),
    Model("google-gemma-4-31B-it", "gemma-4", "gemma4", ("<|channel>thought\n", "\n<channel|>")),
    Model("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe", "llama3"),
    Model("meta-llama-Llama-3.3-70B-Instruct", "llama-bpe", "llama3"),
    Model("mistralai-Mistral-Nemo-Instruct-2407", None, "mistral_json"),
    Model("Mistral-Small-3.2-24B-Instruct-2506", None, "mistral"),
    Model("unsloth-mistral-Devstral-Small-2507", None, "mistral"),
    Model("mistralai-Ministral-3-14B-Reasoning-2512", None, "mistral", ("[THINK]", "[/THINK]")),
]
CHANGE = {"type": "object", "properties": {"line": {"type": "integer"}, "text": {"type": ["string", "null"]}}}
EDIT = {
    "changes": {"type": "array", "items": CHANGE},
    "dry": {"type": "boolean"},
    "path": {"type": "string", "description": "The file"},
}
TOOLS = [
    tool("shell", {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}),
    tool("edit", {"type": "object", "properties": EDIT, "required": ["path"]}),
]
CALLS = [
    ("shell", {"command": 'grep -n "naïve {x}" a.py\necho \\ done'}),
    ("edit", {"changes": [{"line": 3, "text": "x = [1, 2]"}, {"line": 4, "text": None}], "dry": False, "path": "a.py"}),
]
# Where the model's own text ends in a rendered turn.
ENDS = ("<|im_end|>", "<|tool_response>", "<|eot_id|>", "</s>")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    wanted = {name for model in MODELS for name in (f"{model.template}.jinja", f"ggml-vocab-{model.vocabulary}.gguf")}
    with tarfile.open(source_archive(folder)) as files:
        for member in files:
            if (name := Path(member.name).name) in wanted:
                (folder / name).write_bytes(files.extractfile(member).read())
    return folder


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.template)
def test_a_tool_conversation_renders_and_parses(source, vocabulary_in, vocabulary_with, model):
    path = source / f"ggml-vocab-{model.vocabulary}.gguf"
    vocabulary = vocabulary_in(path) if model.vocabulary else vocabulary_with("control")
    prompter = Prompter(vocabulary, (source / f"{model.template}.jinja").read_text(encoding="utf-8"))

    def prepare(messages, effort="high"):
        prepared = chat(prompter, messages, tools=TOOLS, reasoning_effort=effort)
        return prepared, vocabulary.detokenize(prepared.tokens)

    def turn(number, calls, **fields):
        ids = [f"toolu_{number}{index}" for index in range(len(calls))]
        made = [{"id": id_, "name": n, "arguments": json.dumps(a)} for id_, (n, a) in zip(ids, calls, strict=True)]
        results = [{"role": "tool", "tool_call_id": id_, "content": f"Result {number}"} for id_ in ids]
        return [{"role": "assistant", "tool_calls": made, **fields}, *results]

    messages = [{"role": "system", "content": "Rule 1"}, {"role": "developer", "content": "Rule 2"}]
    messages += [user("Context"), user("Fix a.py")]
    for number, calls in enumerate([CALLS[:1], CALLS[1:], *[CALLS] * (model.form != "llama3")]):
        prepared, prompt = prepare(messages)
        assert prepared.output.tool_form == model.form
        # What the model is to write is what its own template makes of those calls.
        messages += turn(number, calls, reasoning_content="Plan")
        _, longer = prepare(messages)
        assert longer.startswith(prompt)
        written = min((longer[len(prompt) :].partition(end)[0] for end in ENDS), key=len)
        if model.thought and "Plan" not in written:
            written = "Plan".join(model.thought) + written
        assert accepts(prompter, vocabulary, prepared, written), written
        answer = read(vocabulary, prepared, vocabulary.tokenize(written, parse_special=True), TOOLS)
        assert [(call.name, json.loads(call.arguments)) for call in answer.tool_calls] == calls
        assert (answer.text, answer.reasoning) == ("", "Plan" * bool(model.thought))

    # A remark beside a call must not keep the model from going on after the result.
    silent, remarked = (prepare(messages + turn(7, CALLS[:1], content=said))[1] for said in ("", "Looking"))
    assert remarked.partition("Result 7")[2] == silent.partition("Result 7")[2]

    messages += [user("Besides"), {"role": "assistant", "content": "Fixed"}]
    messages += [{"role": "developer", "content": "Rule 3"}, user("Thanks"), {"role": "system", "content": "Rule 4"}]
    prepared, prompt = prepare(messages)
    said = ["Rule 1", "Rule 2", "Context", "Fix a.py", "Result 0", "Result 1", "Besides", "Fixed", "Rule 3", "Thanks"]
    places = [prompt.index(text) for text in (*said, "Rule 4")]
    assert places == sorted(places)
    assert accepts(prompter, vocabulary, prepared, "Plan".join(model.thought or ()) + "You're welcome.")

    # With no effort, the template closes the block, or else the budget does.
    prepared, _ = prepare(messages, "none")
    assert not prepared.output.reasoning_end or prepared.reasoning_limit.close
    assert prepared.reasoning_limit.max_tokens == 0
