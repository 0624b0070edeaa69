"""The sampler against llama.cpp's own samplers, against the laws of chance, and across a failover."""

import ctypes
import itertools
import struct
from types import SimpleNamespace

import llama_cpp as lc
import numpy as np
import pytest
import xxhash

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_chaos import tiny_models
from kvrelay_common.sampling import lookback_tokens, merged, needs_full_sampling
from kvrelay_worker.engine.pickers import Pickers
from kvrelay_worker.engine.sampler import NonFiniteLogitsError, Sampler, log_softmax, top_logprobs
from support import text_tokens, weights_of

WIDE = 20_011  # a prime, so that no block of a row is whole
CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def vocabulary(size=WIDE):
    return SimpleNamespace(size=size, ends=frozenset([2]), suppressed=frozenset(), check=lambda *_: None)


def random_row(seed, spread=4.0, size=WIDE):
    return (np.random.default_rng(seed).standard_normal(size) * spread).astype(np.float32)


def sampler(size=WIDE, exact=False, **settings):
    return Sampler(vocabulary(size), pb.Sampling(**{"seed": 7, **settings}), 0, [], [], exact=exact)


def through_llama_cpp(row, samplers, history=()):
    """The candidates that llama.cpp's samplers leave, and the index of the one that they chose, if any."""
    data = np.zeros(len(row), CANDIDATE)
    data["id"], data["logit"] = np.arange(len(row)), row
    array = lc.llama_token_data_array(data.ctypes.data_as(lc.llama_token_data_p), len(row), -1, False)
    for one in samplers:
        for token in history:
            lc.llama_sampler_accept(one, token)
        lc.llama_sampler_apply(one, ctypes.byref(array))
        lc.llama_sampler_free(one)
    start = (ctypes.addressof(array.data.contents) - data.ctypes.data) // CANDIDATE.itemsize
    return data[start : start + array.size], array.selected


def probabilities_of(left, size):
    weights = np.zeros(size)
    weights[left["id"]] = np.exp(left["logit"].astype(float) - left["logit"].max())
    return weights / weights.sum()


def reported(one, row):
    ids, logprobs = zip(*one.pick(row, len(row)).logprobs[1:], strict=True)
    probabilities = np.zeros(len(row))
    probabilities[list(ids)] = np.exp(logprobs)
    return probabilities


top_k, top_p, min_p = lc.llama_sampler_init_top_k, lc.llama_sampler_init_top_p, lc.llama_sampler_init_min_p
temp, typical, xtc = lc.llama_sampler_init_temp, lc.llama_sampler_init_typical, lc.llama_sampler_init_xtc
BASIC = [
    ({}, list),
    ({"temperature": 1.7}, lambda: [temp(1.7)]),
    ({"top_k": 40}, lambda: [top_k(40)]),
    ({"top_k": 9000}, lambda: [top_k(9000)]),
    ({"top_p": 0.95, "temperature": 0.7}, lambda: [top_p(0.95, 1), temp(0.7)]),
    ({"top_p": 0.0}, lambda: [top_p(0, 1)]),
    ({"min_p": 0.01}, lambda: [min_p(0.01, 1)]),
    ({"top_k": 40, "top_p": 0.9, "min_p": 0.05}, lambda: [top_k(40), top_p(0.9, 1), min_p(0.05, 1)]),
]
FULL = [
    ({"top_p": 0.1, "min_keep": 30}, lambda: [top_k(0), top_p(0.1, 30)]),
    ({"min_p": 0.9, "min_keep": 30}, lambda: [min_p(0.9, 30)]),
    ({"typical_p": 0.6}, lambda: [typical(0.6, 1)]),
    ({"typical_p": 0.01, "min_keep": 50}, lambda: [typical(0.01, 50)]),
    ({"top_n_sigma": 1.2}, lambda: [lc.llama_sampler_init_top_n_sigma(1.2)]),
    ({"xtc_probability": 1, "xtc_threshold": 0.02}, lambda: [xtc(1, 0.02, 1, 0)]),
    ({"dynatemp_range": 0.8, "dynatemp_exponent": 2}, lambda: [lc.llama_sampler_init_temp_ext(1, 0.8, 2)]),
    (
        {"samplers": ["temperature", "top_p"], "temperature": 0.5, "top_p": 0.9, "top_k": 1},
        lambda: [temp(0.5), top_p(0.9, 1)],
    ),
    (
        {"temperature": 0, "xtc_probability": 1, "xtc_threshold": 0.02},
        lambda: [xtc(1, 0.02, 1, 0), temp(0)],
    ),
]


@pytest.mark.parametrize(("settings", "chain"), BASIC + FULL, ids=[str(case[0]) for case in BASIC + FULL])
def test_the_distribution_is_that_of_llama_cpp(settings, chain):
    for seed, spread in enumerate([0.5, 2, 4, 8]):
        row = random_row(seed, spread)
        expected = probabilities_of(through_llama_cpp(row, chain())[0], WIDE)
        ours = reported(sampler(post_sampling_probs=True, **settings), row)
        assert np.abs(ours - expected).sum() < 2e-3
        assert (row == random_row(seed, spread)).all()


@pytest.mark.parametrize(("settings", "chain"), [BASIC[0], BASIC[4], BASIC[7]], ids=["plain", "top_p", "top_k"])
def test_draws_follow_the_distribution(settings, chain):
    row, draws, one = random_row(1, 3, 3001), 4000, sampler(3001, **settings)
    expected = probabilities_of(through_llama_cpp(row, chain())[0], len(row)) * draws
    counts = np.bincount([one.sample(row) for _ in range(draws)], minlength=len(row))
    assert not counts[expected == 0].any()
    order = np.argsort(-expected)
    _, bins = np.unique(np.cumsum(expected[order]) // 50, return_inverse=True)

    def excess(expected):
        """How many standard deviations chi-squared is above its mean."""
        seen, due = np.bincount(bins, counts[order]), np.bincount(bins, expected[order])
        return (((seen - due) ** 2 / due).sum() - len(due) + 1) / np.sqrt(2 * len(due))

    warmer = expected ** (1 / 1.3)
    assert excess(expected) < 4 < excess(warmer * draws / warmer.sum())


@pytest.mark.parametrize(("settings", "chain"), BASIC, ids=[str(case[0]) for case in BASIC])
def test_a_seed_gives_the_tokens_of_the_first_release(settings, chain):
    """Always with `exact`, and otherwise unless rounding decides."""
    exact, fast, differences = sampler(exact=True, **settings), sampler(**settings), 0
    for index in range(30):
        row, seed = random_row(index), xxhash.xxh32_intdigest(struct.pack("<qII", 7, 0, index))
        left, chosen = through_llama_cpp(row, [*chain(), lc.llama_sampler_init_dist(seed)])
        assert exact.sample(row) == left["id"][chosen]
        differences += fast.sample(row) != left["id"][chosen]
    assert differences <= 1


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.5}, {"top_k": 3000}])
def test_equal_logits_are_drawn_alike_and_banned_ones_never(settings):
    one = sampler(4001, logit_bias=dict.fromkeys(range(0, 4001, 2), -100), **settings)
    tokens = [one.sample(np.zeros(4001, np.float32)) for _ in range(300)]
    assert all(token % 2 for token in tokens)
    assert len(set(tokens)) > 230


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_cuts_and_learns_as_llama_cpp_does(version):
    for seed, mu in enumerate([3.0, 6.0, 9.0]):
        row, settings = random_row(seed, 3), pb.Sampling(mirostat=version, post_sampling_probs=True)
        theirs = (
            lc.llama_sampler_init_mirostat(WIDE, 0, mu / 2, 0.1, 100)
            if version == 1
            else lc.llama_sampler_init_mirostat_v2(0, mu / 2, 0.1)
        )
        pick = Sampler(vocabulary(), settings, 0, [], [], mirostat_mu=mu).pick(row, WIDE)
        assert {token for token, _ in pick.logprobs} == set(through_llama_cpp(row, [theirs])[0]["id"])
        assert pick.mirostat_mu == pytest.approx(mu - 0.1 * (-pick.logprobs[0][1] / np.log(2) - 5), abs=1e-4)


@pytest.mark.parametrize(("window", "allowed", "breakers"), [(64, 2, ["\n"]), (12, 1, ["ab", "c"]), (-1, 3, [""])])
def test_dry_and_the_repeat_window_penalize_as_llama_cpp_does(tiny, window, allowed, breakers):
    words, rng = weights_of(tiny()).vocabulary, np.random.default_rng(allowed)
    dry = {"dry_multiplier": 0.8, "dry_allowed_length": allowed, "dry_sequence_breakers": breakers}
    settings = pb.Sampling(
        repeat_penalty=1.3, repeat_last_n=window, dry_penalty_last_n=window, post_sampling_probs=True, **dry
    )
    history = text_tokens("".join(rng.choice(["abcd", "dde", "\n", "ebd"], 30, p=[0.3, 0.3, 0.1, 0.3])))
    one, texts = Sampler(words, settings, 0, history, []), (ctypes.c_char_p * 2)(*map(str.encode, breakers))
    window, changed = 4096 if window < 0 else window, 0
    for index in range(60):
        row = random_row(index, 0.3, words.size)
        row[text_tokens("abde")] += 8
        repeat = [lc.llama_sampler_init_penalties(words.size, window, 1.3, 0, 0) for _ in range(2)]
        theirs = lc.llama_sampler_init_dry(words.handle, 0.8, 1.75, allowed, window, texts, len(breakers))
        expected = probabilities_of(through_llama_cpp(row, [repeat[0], theirs], history)[0], words.size)
        changed += (
            np.abs(expected - probabilities_of(through_llama_cpp(row, repeat[1:], history)[0], words.size)).max() > 0.01
        )
        pick = one.pick(row, words.size)
        ids, logprobs = zip(*pick.logprobs, strict=True)
        assert np.exp(logprobs) == pytest.approx(expected[list(ids)], abs=1e-5)
        history.append(pick.token)
    assert changed > 5


STATEFUL = [
    {"dry_multiplier": 2, "dry_penalty_last_n": 20, "dry_allowed_length": 1, "dry_sequence_breakers": ["ab"]},
    {"dry_multiplier": 2, "dry_penalty_last_n": -1},
    {"repeat_penalty": 1.5, "repeat_last_n": 100, "frequency_penalty": 0.2},
    {"samplers": ["top_k", "penalties", "dry"], "top_k": 3, "presence_penalty": 2, "dry_multiplier": 1},
    {"xtc_probability": 0.5},
    {"mirostat": 1, "mirostat_tau": 1},
    {"mirostat": 2, "mirostat_tau": 1},
    {"min_tokens": 20, "stop_token_ids": text_tokens("a")},
]


@pytest.mark.parametrize("settings", STATEFUL, ids=str)
def test_any_worker_goes_on_from_any_token(tiny, settings):
    words, settings = weights_of(tiny()).vocabulary, pb.Sampling(seed=3, **settings)
    prompt = text_tokens("abcdeedcba" * 20)[-lookback_tokens(settings) :]
    rows = np.stack([random_row(index, 1, words.size) for index in range(40)])
    rows[:, text_tokens("abcde")] += 8
    whole, plain = (Sampler(words, given, 0, prompt, []) for given in (settings, pb.Sampling(seed=3)))
    picks = [whole.pick(row) for row in rows]
    tokens = [pick.token for pick in picks]
    assert tokens != [plain.sample(row) for row in rows]
    for cut in range(1, 40, 3):
        resumed = Sampler(words, settings, 0, prompt, tokens[:cut], mirostat_mu=picks[cut - 1].mirostat_mu)
        assert [resumed.pick(row) for row in rows[cut:]] == picks[cut:]


def test_xtc_strikes_with_its_probability():
    row, one = np.log(np.float32([0.6, 0.4])), sampler(2, xtc_probability=0.3)
    assert np.mean([one.sample(row) for _ in range(1500)]) == pytest.approx(0.3 + 0.7 * 0.4, abs=0.04)


def test_no_end_comes_before_min_tokens_unless_a_grammar_is_finished():
    row, one = np.float32([0, 0, 9, 8, 7]), sampler(5, temperature=0, min_tokens=2, stop_token_ids=[3])
    assert ([one.sample(row) for _ in range(3)], one.ends) == ([4, 4, 2], {2, 3})
    finished = SimpleNamespace(mask=lambda row: np.put(row, [0, 1, 3, 4], -np.inf), accept=lambda _: None)
    assert Sampler(vocabulary(5), pb.Sampling(min_tokens=2), 0, [], [], finished).sample(row) == 2


def test_a_stop_token_outside_the_vocabulary_is_refused(tiny):
    with pytest.raises(InvalidRequestError, match="out of range"):
        Sampler(weights_of(tiny()).vocabulary, pb.Sampling(stop_token_ids=[tiny_models.N_VOCAB]), 0, [], [])


def test_extreme_settings_still_give_an_allowed_token(tiny):
    words = weights_of(tiny()).vocabulary
    extremes = [
        {"temperature": 1e-5, "dry_multiplier": 1e30, "dry_base": 1e30, "dry_allowed_length": 0},
        {"temperature": 100, "dynatemp_range": 100, "dynatemp_exponent": 0, "min_keep": 10**6, "top_p": 0},
        {"typical_p": 0, "min_p": 1, "top_n_sigma": 1e-9, "xtc_probability": 1, "xtc_threshold": 0},
        *({"mirostat": version, "mirostat_tau": tau, "mirostat_eta": 10} for version in (1, 2) for tau in (0, 100)),
    ]
    bias = dict.fromkeys(range(3, words.size), -100)
    for settings, spread in itertools.product(extremes, (0, 1, 300)):
        one = Sampler(words, pb.Sampling(logit_bias=bias, post_sampling_probs=True, **settings), 0, [0, 1, 2] * 9, [])
        picks = [one.pick(random_row(index, spread, words.size), 5) for index in range(20)]
        assert all(pick.token < 3 and pick.logprobs[0][0] == pick.token for pick in picks)


def test_logprobs_are_those_of_plain_arithmetic():
    row = random_row(0)
    row[[900, 50]] = row.max() + 1
    expected = row.astype(float) - np.log(np.exp(row.astype(float)).sum())
    assert log_softmax(row) == pytest.approx(expected, abs=1e-5)
    ids = [5, *np.argsort(-row, kind="stable")[:20]]
    assert top_logprobs(row, 5, 20) == list(zip(ids, log_softmax(row)[ids], strict=True))


def test_a_batch_on_threads_is_picked_as_one_by_one_and_errors_stay_with_their_rows():
    rows = [random_row(index) for index in range(14)]
    rows[3][7], rows[12][0], rows[13][-1] = np.nan, np.inf, -np.inf
    outcomes = Pickers(3).pick_all([(sampler(seed=index), row, 2) for index, row in enumerate(rows)])
    for index, (row, outcome) in enumerate(zip(rows, outcomes, strict=True)):
        if index in (3, 12, 13):
            assert isinstance(outcome, NonFiniteLogitsError)
        else:
            assert outcome == sampler(seed=index).pick(row, 2)


def test_only_settings_with_an_effect_need_a_newer_worker():
    off = {"typical_p": 1, "dry_base": 2, "xtc_threshold": 0.2, "top_n_sigma": -1, "repeat_last_n": 256, "min_keep": 1}
    assert not needs_full_sampling(pb.Sampling(top_k=5, top_p=0.5, samplers=["top_k", "xtc", "top_p"], **off))
    for settings in [*STATEFUL, *(settings for settings, _ in FULL), {"repeat_penalty": 2, "repeat_last_n": 0}]:
        assert needs_full_sampling(pb.Sampling(**settings))


def test_a_requests_lists_replace_the_models():
    settings = merged(
        pb.Sampling(samplers=["top_k"], top_k=4, dry_sequence_breakers=["a"]), pb.Sampling(samplers=["xtc"])
    )
    assert settings == pb.Sampling(samplers=["xtc"], top_k=4, dry_sequence_breakers=["a"])
