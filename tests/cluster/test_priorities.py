"""Priorities on a real worker with one slot."""

from support import CHECKED, TOLERANCE, drift, fresh_prompt, read_tokens, reasons


def test_an_urgent_request_parks_a_stream_that_then_goes_on_from_its_state(rig, tiny):
    worker = rig.worker(tiny(), "both", slots=1)
    coordinator = rig.coordinator([worker])
    coordinator.wait_ready()
    client, prompt = coordinator.client, fresh_prompt(300)
    worker.faults.hold("slow", 0.05)
    stream = client.stream(prompt, **{**CHECKED, "max_tokens": 400, "priority": 5})
    read_tokens(stream, 3)
    assert len(client.generate(fresh_prompt(10), max_tokens=2, ignore_eos=True).tokens) == 2
    worker.faults.heal()
    answer = stream.result()
    assert reasons(answer) == ["preempted"]
    assert drift(tiny(), prompt, answer) < TOLERANCE
    # Each prompt once, and the token that the stream had not evaluated when it was parked.
    assert coordinator.wait_idle().workers[0].evaluated_tokens <= 300 + 10 + 2
