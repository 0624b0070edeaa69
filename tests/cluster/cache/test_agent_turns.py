"""An answer that was parsed into reasoning and a tool call, and is then sent back, is found in the cache."""

import pytest

from kvrelay_chaos.tiny_models import FIRST_BYTE, N_VOCAB
from support import CHECKED, TOLERANCE, Pair, drift, text_tokens
from worker.prompts.support import template

THOUGHT = "AB</think>"
# Each character outbids the next until it is used. The line breaks keep the prompt out of the penalty's window.
SCRIPT = {token: 100 - 8 * index for index, token in enumerate(text_tokens(THOUGHT))} | {text_tokens("\n")[0]: -99}
SCRIPT[FIRST_BYTE + ord(" ")] = -100  # the tokenizer spells a space with another token, and so would a trained model
SCRIPT[N_VOCAB - 1] = -50  # that token: a call may follow a space, which the template would not write back
OPENING = "<think>{{ '\\n' * 64 }}"
TEMPLATE = (
    template("hermes").replace(
        "{{ m.content }}",
        "{% if m.reasoning_content %}" + OPENING + "{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
    )
    + OPENING
)
TOOL = {"name": "weather", "parameters": {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}}


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
def test_reasoning_and_a_call_sent_back_hit_the_cache(rig, tiny, family):
    pair = Pair.start(rig, tiny(family, chat_template=TEMPLATE), coordinator={"route": "auto"})
    chat = {"messages": [{"role": "user", "content": "Weather? " * 40}], "tools": [TOOL]}
    script = {"logit_bias": SCRIPT, "repeat_penalty": 100, "temperature": 0, "max_tokens": 200}
    (first,) = pair.client.generate(**chat, **script, tool_choice="required", parallel_tool_calls=False).choices
    assert (first.reasoning, [call.name for call in first.tool_calls]) == ("AB", ["weather"])
    pair.coordinator.wait_idle()

    chat["messages"] += [first.message, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "Rain"}]
    second = pair.client.generate(**chat, **CHECKED, tool_choice="none")
    assert second.trace.cached_tokens == first.trace.prompt_tokens + len(first.tokens) - 1
    assert drift(pair.model, pair.client.tokenize(**chat, tool_choice="none"), second) < TOLERANCE
