"""Any sequence of edits to a conversation, on a cache small enough to evict, gives a cold run's logits."""

import itertools

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from kvrelay_worker.engine.context import Run
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.layout import EngineOptions
from kvrelay_worker.engine.weights import Weights
from support import CHECKED, TOLERANCE, Pair, drift, fresh_prompt, other_than, reasons, worker_status

MAX_TOKENS = 1500
near_a_boundary = st.builds(lambda page, offset: 256 * page + offset, st.integers(0, 5), st.integers(-2, 2))
positions = st.one_of(near_a_boundary, st.integers(0, MAX_TOKENS))
routes = st.sampled_from(["remote", "local", "elsewhere"])


@pytest.mark.parametrize("family", ["llama", "gemma3", "mamba2", "qwen35"])
def test_any_sequence_of_operations(rig, tiny, tmp_path, family):
    cache = {"cache_ram": 1 << 20, "cache_disk": 3 << 20, "cache_dir": str(tmp_path / "cache"), "checkpoint_every": 512}
    remote = Pair.start(rig, tiny(family), **cache)
    pairs = {"remote": remote}
    for route, worker in (("local", remote.decode), ("elsewhere", remote.prefill)):
        pairs[route] = Pair(remote.model, worker, worker, rig.coordinator([worker]))
    salts, cached_tokens = itertools.count(), []

    class Conversation(RuleBasedStateMachine):
        @initialize(length=positions, route=routes)
        def begin(self, length, route):
            self.salt, self.seen = str(next(salts)), []
            self.ask(fresh_prompt(max(length, 1)), route)

        def ask(self, prompt, route):
            answer = pairs[route].checked(prompt, cache_salt=self.salt, max_tokens=6)
            trace = answer.trace
            assert trace.cached_tokens + trace.prefill_evaluated + trace.decode_evaluated == len(prompt)
            assert set(reasons(answer)) <= {"no_checkpoint", "decode_unavailable", "cache_damaged", "pull_failed"}
            shared = [len(list(itertools.takewhile(bool, map(int.__eq__, prompt, old)))) for old in self.seen]
            assert trace.cached_tokens <= max(shared, default=0)
            cached_tokens.append(trace.cached_tokens)
            self.prompt, self.answer = prompt, answer.tokens
            self.seen.append(prompt + answer.tokens)

        @rule(length=st.integers(0, 300), route=routes)
        def extend(self, length, route):
            self.ask((self.prompt + self.answer + fresh_prompt(length))[:MAX_TOKENS], route)

        @rule(at=positions, route=routes)
        def edit(self, at, route):
            at %= len(self.prompt)
            self.ask(self.prompt[:at] + other_than(self.prompt[at]) + self.prompt[at + 1 :], route)

        @rule(length=positions, route=routes)
        def shorten(self, length, route):
            self.ask(self.prompt[: max(length, 1)], route)

        @rule(route=routes)
        def regenerate(self, route):
            self.ask(self.prompt, route)

    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(
        Conversation, settings=settings(derandomize=True, max_examples=8, stateful_step_count=10, **options)
    )
    assert sum(count > 0 for count in cached_tokens) > len(cached_tokens) / 5


def test_pages_of_a_hybrid_are_read_without_its_recurrent_state(tiny):
    """With 60 MiB of recurrent state, all that is read for a handoff stays within twice the state."""
    engine = Engine(Weights([tiny("qwen35", state=1408)]), "digest", EngineOptions(slots=1, threads=1, ctx=512))
    context, read_bytes = engine.context, []
    read = context.read
    context.read = lambda *args, **options: (blob := read(*args, **options), read_bytes.append(len(blob)))[0]
    engine.evaluate([Run(0, [5] * 16, 0, False)])
    pages = [engine.export_page(0, start, start + 2) for start in range(0, 16, 2)]
    checkpoint = engine.export_checkpoint(0)
    assert len(checkpoint) > 60 << 20
    assert sum(read_bytes) == len(checkpoint) + sum(map(len, pages))


@pytest.mark.optin
@pytest.mark.timeout(3000)
def test_a_conversation_of_80000_tokens_with_an_edit_in_the_middle(rig, tiny):
    pair = Pair.start(rig, tiny("qwen35"), ctx=81_000)
    prompt = []
    while len(prompt) < 80_000:
        known = max(len(prompt) - 1, 0)
        prompt = prompt + fresh_prompt(4000 - 17)
        answer = pair.client.generate(prompt, **CHECKED)
        pair.coordinator.wait_idle()
        assert (answer.trace.cached_tokens, answer.trace.decode_evaluated) == (known, 0)
        prompt = prompt + answer.tokens
    assert drift(pair.model, prompt[:-17], answer) < TOLERANCE
    edited = pair.checked(prompt[:41_000] + other_than(prompt[41_000]) + prompt[41_001:]).trace
    # The newest checkpoint before the edit is the tenth at intervals of 4,096.
    assert (edited.cached_tokens, edited.decode_evaluated) == (40_960, 0)
    assert worker_status(pair.coordinator, pair.decode).evaluated_tokens == 0
