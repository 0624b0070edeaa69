"""Chats, JSON and tool calls with a trained model and its own template."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from kvrelay_worker import models
from support import Pair

pytestmark = pytest.mark.real_model


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome", "Oslo"]


@pytest.fixture(scope="module")
def module_pair(module_rig):
    (path,) = models.resolve(models.DEFAULT_MODEL).paths
    return Pair.start(module_rig, path, ctx=2048, slots=2, coordinator={"http": "127.0.0.1:0"})


def test_text_and_json(front):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in front.assembled(messages, temperature=0, max_tokens=12).choices[0].message.content
    answer = front.openai.chat.completions.parse(model="any", messages=messages, response_format=Place, temperature=0)
    assert answer.choices[0].message.parsed == Place(city="Paris")


def test_a_tool_call_and_its_result(front):
    messages = [{"role": "user", "content": "What is the weather in Rome?"}]
    options = {"tools": [openai.pydantic_function_tool(Place, name="weather")], "temperature": 0}
    choice = front.assembled(messages, tool_choice="required", parallel_tool_calls=False, **options).choices[0]
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Rome"})
    messages += [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    answer = front.chat(messages, tool_choice="none", max_tokens=8, **options)
    assert answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens > 0
