"""A small template for each tool form, and ways to answer under a grammar without a model."""

import json

import numpy as np

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2
from kvrelay_coordinator.output import Transcript

_CALLS = {
    "hermes": '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
    "qwen_xml": "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}<parameter={{ k }}>\n"
    "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "llama3": '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    "gemma4": "<|tool_call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments | dictsort %}"
    "{{ ',' if not loop.first }}{{ k }}:{{ '<|\"|>' ~ v ~ '<|\"|>' if v is string else v | tojson }}"
    "{% endfor %}}<tool_call|>",
    "mistral": "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "mistral_json": "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ f | tojson }}{{ ']' if loop.last }}",
    "unknown": "CALL {{ f.name }} WITH {{ f.arguments }}",
}
FORMS = ("hermes", "qwen_xml", "llama3", "gemma4", "mistral", "mistral_json")


def template(form, *, reasons=False):
    """With `reasons`, the variable `think` is "open", "off" or left to the model."""
    header = "<|end_header_id|>" if form == "llama3" else "{{ '\\n' }}"
    thought = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    think = "{% if think == 'open' %}<think>\n{% elif think == 'off' %}<think></think>\n{% endif %}"
    before_call = "" if form == "mistral_json" else "{{ '\\n' if m.content or not loop.first }}"
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}" + header + thought * reasons + "{{ m.content }}"
        "{% for call in m.tool_calls %}{% set f = call.function %}"
        + before_call
        + _CALLS[form]
        + "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant"
        + header
        + think * reasons
    )


def refusing(condition):
    """The start of a template that fails if the condition holds for any message `m`."""
    return "{% for m in messages %}{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}{% endfor %}"


def tool(name, schema=None):
    return pb.Tool(name=name, description="A tool", parameters_json=json.dumps(schema) if schema else "")


def user(content):
    return {"role": "user", "content": content}


def chat(prompter, messages=({"role": "user", "content": "Hi"},), *, constraint=None, kwargs=None, **fields):
    if kwargs:
        fields["template_kwargs_json"] = json.dumps(kwargs)
    prompt = pb.Prompt(chat=pb.Chat(messages=messages, **fields))
    return prompter.prepare(worker_pb2.PrepareRequest(prompt=prompt, constraint=constraint))


def allowed(matcher, vocabulary):
    logits = np.zeros(vocabulary.size, np.float32)
    matcher.mask(logits)
    return set(np.flatnonzero(logits == 0).tolist())


def accepts(prompter, vocabulary, prepared, text):
    """Whether the grammar lets a model write the text and then end."""
    matcher = prompter.grammars.matcher(prepared.grammar, [])
    for token in [*vocabulary.tokenize(text, parse_special=True), vocabulary.eos]:
        if token not in allowed(matcher, vocabulary):
            return False
        matcher.accept(token)
    return True


def walk(prompter, vocabulary, prepared, seed, *, start=""):
    """The tokens of a random answer that begins with `start`. It leans to punctuation, and so comes to an end."""
    random = np.random.default_rng(seed)
    lean = np.zeros(vocabulary.size, np.float32)
    for token in range(vocabulary.size):
        lean[token] = 2 * (vocabulary.piece(token) in (b'"', b"}", b"]", b",", b"\\", b"\n", b"<", b"{"))
    tokens = vocabulary.tokenize(start, parse_special=True)
    matcher = prompter.grammars.matcher(prepared.grammar, tokens)
    wanted, is_gemma = [], prepared.output.tool_form == "gemma4"
    while not tokens or tokens[-1] not in vocabulary.ends:
        assert len(tokens) < 5000, vocabulary.detokenize(tokens)
        logits = random.gumbel(size=vocabulary.size).astype(np.float32) + lean
        # Chance alone would never spell the tag that ends a bare string.
        if not wanted and random.random() < 0.05:
            wanted = vocabulary.tokenize('<|"|>' if is_gemma else "\n</parameter>", parse_special=True)
        if wanted:
            logits[wanted.pop(0)] += 100
        matcher.mask(logits)
        tokens.append(int(logits.argmax()))
        matcher.accept(tokens[-1])
    return tokens


def read(vocabulary, prepared, tokens, tools=()):
    transcript, delta = Transcript(prepared.output, [], tools, "seed"), pb.Delta()
    for token in tokens:
        piece, control, end = vocabulary.piece(token), token in vocabulary.control, token in vocabulary.ends
        transcript.feed(worker_pb2.Token(id=token, piece=piece, control=control, end=end), delta)
    transcript.finish(delta)
    assert transcript.called_tools == bool(delta.tool_calls)
    return delta
