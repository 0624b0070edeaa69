"""A form that was learnt from a template works through every API, and goes on when its worker dies."""

import json

import pytest

from worker.prompts.families import FAMILIES

ARGUMENTS = {"city": 'Zü"rich <b>', "days": 2**53 + 1}
SCHEMA = {
    "type": "object",
    "properties": {key: {"const": value, "not": {"type": "null"}} for key, value in ARGUMENTS.items()},
    "required": list(ARGUMENTS),
}
USER = {"role": "user", "content": "Weather?"}
# A random model would reason without end.
CHAT = {
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "reasoning_effort": "none",
    "seed": 1,
}


@pytest.fixture(scope="module")
def workers(module_rig, tiny):
    started = []
    for family in ("channels", "typed", "typed"):
        path = module_rig.folder / f"{family}.jinja"
        path.write_text(FAMILIES[family])
        started.append(module_rig.worker(tiny(), "both", alias=family, chat_template=path, ctx=2048))
    return started


@pytest.fixture(scope="module")
def front(module_rig, workers, front_of):
    coordinator = module_rig.coordinator(http="127.0.0.1:0")
    coordinator.wait_ready()
    return front_of(coordinator)


def events(front, path, body):
    lines = front.http.post(path, json=body | {"stream": True}).raise_for_status().text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize("model", ["channels", "typed"])
def test_a_call_comes_through_each_api(front, model):
    written = []
    for answer in (front.chat([USER], model=model, **CHAT), front.assembled([USER], model=model, **CHAT)):
        assert (answer.choices[0].finish_reason, answer.choices[0].message.content or "") == ("tool_calls", "")
        written.append(answer.choices[0].message.tool_calls[0].function.arguments)

    body = {"model": model, "input": "Weather?", "reasoning": {"effort": "none"}}
    body |= {"tools": [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]}
    body |= {"tool_choice": {"type": "function", "name": "weather"}}
    written.append(front.http.post("/v1/responses", json=body).json()["output"][-1]["arguments"])
    deltas = (e for e in events(front, "/v1/responses", body) if e["type"] == "response.function_call_arguments.delta")
    written.append("".join(event["delta"] for event in deltas))

    body = {"model": model, "messages": [USER], "max_tokens": 500, "thinking": {"type": "disabled"}}
    body |= {"tools": [{"name": "weather", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "weather"}}
    written.append(json.dumps(front.http.post("/v1/messages", json=body).json()["content"][-1]["input"]))
    written.append("".join(e.get("delta", {}).get("partial_json", "") for e in events(front, "/v1/messages", body)))
    assert [json.loads(arguments) for arguments in written] == [ARGUMENTS] * 6


def test_a_call_goes_on_when_its_worker_dies(front, workers):
    coordinator = front.coordinator
    for worker in workers[1:]:
        worker.faults.hold("slow", 0.02)
    with coordinator.client.stream(messages=[USER], model="typed", **CHAT) as stream:
        next(delta for delta in stream if delta.tool_calls)
        (busy,) = (worker.id for worker in coordinator.client.status().workers if worker.slots_busy)
        next(worker for worker in workers if worker.name == busy).kill()
        (choice,) = stream.result().choices
    assert json.loads(choice.tool_calls[0].arguments) == ARGUMENTS
    assert choice.trace.attempts == 2
    assert sorted(choice.trace.loosened) == [f"tools[0].parameters.{key}: not" for key in ARGUMENTS]
