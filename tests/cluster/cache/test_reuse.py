"""A prefix is computed once. Each answer is compared with a cold run, and its tokens and bytes are counted."""

import pytest

from kvrelay_chaos.rig import Rig, leaks, wait_until
from kvrelay_chaos.tiny_models import FAMILIES, N_VOCAB
from support import CHECKED, TOLERANCE, Pair, drift, fresh_prompt, other_than, reasons, worker_status

LOGITS_BYTES = 4 * N_VOCAB
CUTTABLE = ("llama", "qwen2vl")


class Site:
    """Two workers, reached by a coordinator that hands off and by one that does not."""

    def __init__(self, rig, model, family):
        self.family, self.cuttable = family, family in CUTTABLE
        folder = str(rig.folder / f"cache-{family}")
        self.pair = Pair.start(rig, model, checkpoint_every=512, cache_dir=folder)
        self.local = Pair(
            model, self.pair.prefill, self.pair.decode, rig.coordinator([self.pair.decode], route="local")
        )
        self.local.coordinator.wait_ready()

    def ask(self, route, prompt, **options):
        pair = self.pair if route == "remote" else self.local
        answer = pair.checked(prompt, **options)
        # To a coordinator that had no part in the request, the cluster also looks idle before it has heard of it.
        evaluated = pair.coordinator.wait_idle().workers[-1].evaluated_tokens
        self.pair.coordinator.wait_for(
            lambda status: status.workers[-1].evaluated_tokens >= evaluated and not leaks(status), "the index's news"
        )
        trace = answer.trace
        assert (trace.route, trace.attempts) == (route, 1)
        assert trace.cached_tokens + trace.prefill_evaluated + trace.decode_evaluated == len(prompt)
        assert (trace.decode_evaluated if route == "remote" else trace.prefill_evaluated) == 0
        return answer


@pytest.fixture(scope="module", params=FAMILIES)
def module_site(request, tmp_path_factory, tiny):
    with Rig(tmp_path_factory.mktemp("rig")) as rig:
        yield Site(rig, tiny(request.param), request.param)


@pytest.fixture
def site(module_site):
    yield module_site
    module_site.pair.settle()


@pytest.mark.parametrize("route", ["local", "remote"])
def test_extend_regenerate_edit_and_shorten(site, route):
    prompt = fresh_prompt(1300)  # checkpoints at 512, 1024, 1280 and 1300
    first = site.ask(route, prompt)
    assert first.trace.cached_tokens == 0

    again = site.ask(route, prompt)
    assert (again.trace.cached_tokens, again.tokens) == (1300, first.tokens)
    assert again.trace.receipt.sections == (2 if site.cuttable else 3) if route == "remote" else not again.trace.receipt

    # All that the decode worker evaluated is reused: the answer without its last token.
    extended = site.ask(route, prompt + first.tokens + fresh_prompt(40))
    assert extended.trace.cached_tokens == 1316

    edited = site.ask(route, prompt[:700] + other_than(prompt[700]) + prompt[701:])
    assert edited.trace.cached_tokens == (700 if site.cuttable else 512)

    shortened = site.ask(route, prompt[:1100])
    assert shortened.trace.cached_tokens == (1099 if site.cuttable else 1024)
    on_a_checkpoint = site.ask(route, prompt[:1024])  # which has no logits
    assert on_a_checkpoint.trace.cached_tokens == (1023 if site.cuttable else 512)

    moved = [answer.trace.state_bytes for answer in (first, again, extended, edited, shortened)]
    if route == "local":
        assert moved == [0] * 5
    elif site.cuttable:
        per_token = (moved[0] - moved[1]) // 1280
        # Only pages that the decode worker lacks, and for `extended` the 36 tokens that the prefill worker lacked.
        assert [(size - LOGITS_BYTES) // per_token for size in moved] == [1301, 20, 77 + 36, 788 + 1, 76]
    else:
        assert 0 < moved[1] < moved[0] / 3
        assert moved[1] < moved[4] * 1.01 < moved[3] < moved[0]


def test_checkpoints_travel_with_a_handoff(site):
    prompt = fresh_prompt(1300)
    site.ask("remote", prompt)
    edited = site.ask("local", prompt[:1100] + other_than(prompt[1100]))
    assert (edited.trace.cached_tokens, edited.trace.state_bytes) == (1100 if site.cuttable else 1024, 0)


def test_a_conversation_moves_to_another_worker(site):
    prompt = fresh_prompt(1300)
    answer = site.ask("local", prompt).tokens
    # The decode worker has it all, and the prefill worker nothing.
    moved = site.ask("remote", prompt + answer + fresh_prompt(40)).trace
    assert (moved.cached_tokens, moved.prefill_evaluated, moved.fallback_reason) == (1316, 41, "")
    assert moved.state_bytes > (0 if site.family.startswith("mamba") else 1316 * 256)


def test_with_no_checkpoint_to_go_back_to_it_starts_cold_and_says_so(site):
    prompt = fresh_prompt(1300)
    site.ask("local", prompt)
    first, second = (site.ask("local", prompt[:400] + other_than(prompt[400], n) * 50) for n in (1, 2))
    expected = (400, "") if site.cuttable else (0, "no_checkpoint")
    assert (first.trace.cached_tokens, first.trace.fallback_reason) == expected
    assert (second.trace.cached_tokens, second.trace.fallback_reason) == (400, "")


def test_the_disk_cache_survives_a_restart(site):
    prompt = fresh_prompt(1300)
    answer = site.ask("local", prompt).tokens
    assert site.pair.decode.drain() == 0
    site.pair.decode.start()
    for pair in (site.pair, site.local):
        pair.coordinator.wait_for(
            lambda status: status.workers[-1].healthy and not status.workers[-1].cache_bytes, "it"
        )
    before = worker_status(site.local.coordinator, site.pair.decode)
    assert (before.evaluated_tokens, before.disk_cache_bytes > 0) == (0, True)
    assert site.ask("local", prompt + answer + fresh_prompt(40)).trace.cached_tokens == 1316
    assert site.ask("local", prompt).trace.cached_tokens == 1300
    wait_until(lambda: worker_status(site.local.coordinator, site.pair.decode).evaluated_tokens == 41, "the count")


def test_salts_keep_tenants_apart(site):
    prompt = fresh_prompt(600)
    cached = [site.ask("remote", prompt, cache_salt=salt).trace.cached_tokens for salt in ("a", "b", "", "a")]
    assert cached == [0, 0, 0, 600]


@pytest.mark.parametrize("route", ["local", "remote"])
def test_concurrent_requests_compute_a_shared_prefix_once(site, route):
    shared = fresh_prompt(1024)
    prompts = [shared + other_than(5, n) * 100 for n in range(1, 5)]
    pair = site.pair if route == "remote" else site.local
    choices = pair.client.generate(prompts, **CHECKED).choices
    assert sum(c.trace.prefill_evaluated + c.trace.decode_evaluated for c in choices) == 1024 + 4 * 100
    for prompt, choice in zip(prompts, choices, strict=True):
        assert (drift(pair.model, prompt, choice) < TOLERANCE, reasons(choice)) == (True, [])


def test_an_edited_last_message_goes_back_to_where_it_starts(site):
    def chat(question):
        return [{"role": "system", "content": "Be brief. " * 70}, {"role": "user", "content": question}]

    client = site.local.client
    client.generate(messages=chat("What is the time? " * 20), **CHECKED)
    prompt = client.tokenize(messages=chat("Where are we?"))
    answer = client.generate(messages=chat("Where are we?"), **CHECKED)
    assert drift(site.pair.model, prompt, answer) < TOLERANCE
    assert len(prompt) - answer.trace.cached_tokens <= len("_user\nWhere are we?_\n_assistant\n")
