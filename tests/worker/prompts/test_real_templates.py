"""An agent's conversation, with the chat templates that real models ship, as the pinned llama.cpp source has them."""

import json
from dataclasses import dataclass

import pytest

from kvrelay_common.answer_forms import ARGUMENTS, NAME, spellings
from kvrelay_worker.prompts import Prompter
from worker.prompts import round_trip as trips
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


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.template)
def test_a_tool_conversation_renders_and_parses(pinned_source, vocabulary_in, vocabulary_with, model):
    path = pinned_source / f"ggml-vocab-{model.vocabulary}.gguf"
    vocabulary = vocabulary_in(path) if model.vocabulary else vocabulary_with("control")
    prompter = Prompter(vocabulary, (pinned_source / f"{model.template}.jinja").read_text(encoding="utf-8"))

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


# These end a prompt with something that they leave out of the next one, so no answer to them stays in the cache whole.
FORGETFUL = {
    "Apriel-1.6-15b-Thinker-fixed",
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "NVIDIA-Nemotron-Nano-v2",
    "Qwen-QwQ-32B",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "llama-cpp-deepseek-r1",
}
# These render no calls, and are told to write Hermes'.
DESCRIBED = {
    "HuggingFaceTB-SmolLM3-3B",
    "Qwen3-ASR",
    "google-gemma-2-2b-it",
    "google-translategemma-4b-it",
    "llama-cpp-rwkv-world",
    "microsoft-Phi-3.5-mini-instruct",
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["text", "control"])
def test_every_templates_own_calls_are_allowed_read_back_and_cached(pinned_source, vocabulary_in, tmp_path, kind):
    paths = [path for path in sorted(pinned_source.glob("*.jinja")) if not path.stem.endswith("-tts")]
    uncached, described = set(), set()
    for path in paths:
        source = path.read_text(encoding="utf-8")
        vocabulary = vocabulary_in(trips.write_vocabulary(tmp_path / f"{path.stem}.gguf", source, kind))
        prompter = Prompter(vocabulary, source)
        prepared = chat(prompter, tools=trips.TOOLS)
        several = [trips.EDITING, trips.NOTHING][: 2 if spellings(prepared.output.form, ARGUMENTS, NAME) else 1]
        cached = []
        for calls, thought, effort in (
            ([trips.SHELL], "", ""),
            (several, "Plan", "high"),
            ([trips.NOTHING], "", "none"),
        ):
            trip = trips.round_trip(prompter, vocabulary, calls, thought=thought, reasoning_effort=effort)
            assert (trip.text, trip.calls, trip.recurs) == ("", calls, True), (path.stem, trip)
            assert trip.reasoning == (thought if "Plan" in trip.written else ""), (path.stem, trip)
            cached.append(trip.is_cached)
        # Some templates are consistent only while the model reasons, and some only while it does not.
        if not any(cached):
            uncached.add(path.stem)
        if "To use one, write the following" in vocabulary.detokenize(prepared.tokens):
            described.add(path.stem)
        trips.check_random_calls(prompter, vocabulary, range(2))
    assert (len(paths), uncached, described) == (78, FORGETFUL, DESCRIBED)
