"""A coordinator moves and parks running streams: nothing is recomputed, and their logits stay right."""

import pytest

from kvrelay_chaos.rig import wait_until
from kvrelay_chaos.tiny_models import FAMILIES
from support import TOLERANCE, drift, fresh_prompt, read_tokens, reasons

LONG = {"seed": 5, "max_tokens": 200, "ignore_eos": True, "logprobs": 8, "frequency_penalty": 0.2}


class Twins:
    """Two workers alike, and their coordinator."""

    def __init__(self, rig, model, **config):
        self.model, self.workers = model, [rig.worker(model, "both", slots=2, ctx=2048, **config) for _ in range(2)]
        self.coordinator = rig.coordinator(self.workers, route="local")
        self.client = self.coordinator.client
        self.coordinator.wait_ready()

    def running(self, prompt, **options):
        """A slow stream that has begun, its worker and the other."""
        for worker in self.workers:
            worker.faults.hold("slow", 0.05)
        stream = self.client.stream(prompt, **{**LONG, **options})
        read_tokens(stream, 3)
        status = self.coordinator.wait_for(lambda status: any(w.slots_busy for w in status.workers), "its slot")
        return stream, *(self.workers if status.workers[0].slots_busy else self.workers[::-1])

    def clear(self, worker):
        self.client.drain(worker.name)
        self.client.undrain(worker.name)
        self.coordinator.wait_ready()

    def result(self, stream):
        for worker in self.workers:
            worker.faults.release("slow")
        answer = stream.result()
        self.coordinator.wait_idle()
        for node in (*self.workers, self.coordinator):
            assert "Traceback" not in node.log(), node.log()
        return answer

    def evaluated(self):
        return sum(worker.evaluated_tokens for worker in self.coordinator.wait_idle().workers)


def optin(*values):
    return pytest.param(*values, marks=pytest.mark.optin)


def there_and_back(twins, prompt):
    before = twins.evaluated()
    stream, first, second = twins.running(prompt)
    twins.clear(first)
    twins.clear(second)
    answer = twins.result(stream)
    trace = answer.trace
    assert (trace.moves, trace.attempts, reasons(answer), trace.decode_worker) == (2, 1, [], first.name)
    assert (trace.replayed, trace.decode_evaluated, twins.evaluated() - before) == (0, len(prompt), len(prompt))
    assert (trace.receipt.n_tokens > len(prompt), trace.state_bytes > 0) == (True, True)
    return answer


@pytest.mark.parametrize("family", ["qwen35", *map(optin, ["llama", "gemma3", "qwen2vl", "gemma4", "mamba", "mamba2"])])
def test_every_family_moves(rig, tiny, family):
    twins, prompt = Twins(rig, tiny(family)), fresh_prompt(505)
    assert drift(twins.model, prompt, there_and_back(twins, prompt)) < TOLERANCE
    status = twins.client.status()
    assert (status.moves, status.handoffs) == (2, 0)


@pytest.mark.optin
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_fails_over_each_way(rig, tiny, family):
    twins = Twins(rig, tiny(family))
    for dying, heir in (twins.workers, twins.workers[::-1]):
        prompt = fresh_prompt(300)
        twins.client.drain(heir.name)
        stream, *_ = twins.running(prompt)
        twins.client.undrain(heir.name)
        dying.kill()
        answer = twins.result(stream)
        trace = answer.trace
        assert (reasons(answer), trace.decode_worker, trace.replayed >= 3) == (["decode_lost"], heir.name, True)
        assert drift(twins.model, prompt, answer) < TOLERANCE
        dying.restart()
        twins.coordinator.wait_ready()


@pytest.fixture(scope="module")
def exact(module_rig, tiny):
    return Twins(module_rig, tiny(), exact=True)


def check_undisturbed(twins, prompt, answer, **options):
    calm = twins.client.generate(prompt, **{**LONG, **options})
    assert (answer.tokens, answer.text, answer.logprobs) == (calm.tokens, calm.text, calm.logprobs)
    twins.coordinator.wait_idle()


def test_an_exact_stream_is_the_same_bit_for_bit(exact):
    prompt = fresh_prompt(505)
    check_undisturbed(exact, prompt, there_and_back(exact, prompt))


@pytest.mark.optin
@pytest.mark.parametrize("family", ["qwen2vl", "qwen35", "mamba", "mamba2"])
def test_exact_streams_of_other_families(rig, tiny, family):
    twins, prompt = Twins(rig, tiny(family), exact=True), fresh_prompt(505)
    check_undisturbed(twins, prompt, there_and_back(twins, prompt))


def test_a_constrained_stream_moves(exact):
    prompt, options = fresh_prompt(30), {"regex": "[😀-😏]{45}", "ignore_eos": False, "dry_multiplier": 0.8}
    stream, first, _ = exact.running(prompt, **options)
    exact.clear(first)
    answer = exact.result(stream)
    assert (answer.trace.moves, len(answer.text)) == (1, 45)
    check_undisturbed(exact, prompt, answer, **options)


@pytest.mark.parametrize(("fault", "reason"), [("flipped_bit", "bad_checksum"), ("restore_fails", "restore_failed")])
def test_a_failed_move_is_named_and_replay_takes_its_place(exact, fault, reason):
    prompt = fresh_prompt(100)
    stream, first, second = exact.running(prompt)
    first.faults.arm(fault, section=0) if fault == "flipped_bit" else second.faults.arm(fault)
    exact.clear(first)
    answer = exact.result(stream)
    assert (answer.trace.moves, reasons(answer), answer.trace.replayed >= 3) == (0, [reason, "draining"], True)
    check_undisturbed(exact, prompt, answer)


def replayed_at_a_drain(twins, prompt, **options):
    stream, first, second = twins.running(prompt, **options)
    twins.client.drain(first.name)  # until the end, since a replay may go to any worker that takes requests
    answer = twins.result(stream)
    twins.client.undrain(first.name)
    twins.coordinator.wait_ready()
    assert (answer.trace.moves, reasons(answer)[0], answer.trace.decode_worker) == (0, "draining", second.name)
    assert len(answer.tokens) == LONG["max_tokens"]
    return answer


def test_mirostat_is_replayed(exact):
    prompt = fresh_prompt(30)
    check_undisturbed(exact, prompt, replayed_at_a_drain(exact, prompt, mirostat=2), mirostat=2)


@pytest.mark.optin
@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_an_exact_sliding_window_is_replayed(rig, tiny, family):
    twins, prompt = Twins(rig, tiny(family), exact=True), fresh_prompt(505)
    check_undisturbed(twins, prompt, replayed_at_a_drain(twins, prompt))


@pytest.mark.optin
def test_a_rotating_window_moves_only_until_it_rotates(rig, tiny):
    twins = Twins(rig, tiny())
    assert reasons(replayed_at_a_drain(twins, fresh_prompt(31), window=32)) == ["draining", "window_rebuilt"]
    stream, first, _ = twins.running(fresh_prompt(30), window=160)
    twins.clear(first)
    answer = twins.result(stream)
    assert (answer.trace.moves, reasons(answer), len(answer.tokens)) == (1, [], LONG["max_tokens"])


@pytest.mark.optin
def test_a_stream_survives_the_death_of_the_worker_that_it_moved_to(exact):
    prompt = fresh_prompt(100)
    stream, first, second = exact.running(prompt)
    exact.clear(first)
    second.restart()
    answer = exact.result(stream)
    assert [(each.reason, each.worker) for each in answer.trace.fallbacks] == [("decode_lost", second.name)]
    assert answer.trace.moves == 1
    exact.coordinator.wait_ready()
    check_undisturbed(exact, prompt, answer)


@pytest.mark.parametrize("family", ["qwen35", optin("llama"), optin("gemma3"), optin("mamba")])
def test_a_stream_that_is_parked_for_urgent_work_goes_on_from_the_cache(rig, tiny, family):
    worker, prompt = rig.worker(tiny(family), "both", slots=1), fresh_prompt(300)
    coordinator = rig.coordinator()
    coordinator.wait_ready()
    worker.faults.hold("slow", 0.05)
    with coordinator.client.stream(prompt, priority=10, **LONG) as stream:
        read_tokens(stream, 10)
        coordinator.client.generate(fresh_prompt(5), max_tokens=2)
        wait_until(lambda: coordinator.client.status().fallbacks.get("preempted"), "the parking")
        worker.faults.heal()
        answer = stream.result()
    assert (reasons(answer), answer.trace.decode_evaluated, answer.trace.replayed <= 1) == (["preempted"], 300, True)
    assert drift(tiny(family), prompt, answer) < TOLERANCE
