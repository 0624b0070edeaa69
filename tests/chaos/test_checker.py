"""The checker on made-up histories: a sound one passes, and each way of spoiling it is caught."""

from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from kvrelay_chaos import checker, history, subjects
from kvrelay_chaos.history import Answer, Fault, Fleet, Healed, Incident, Memory, Offer, Request
from kvrelay_chaos.oracle import Oracle
from kvrelay_chaos.settings import TINY_TOLERANCE
from kvrelay_chaos.tiny_models import FIRST_BYTE
from kvrelay_chaos.workload import TOOLS
from kvrelay_worker import models
from kvrelay_worker.engine.sampler import Sampler, top_logprobs

LETTERS = {FIRST_BYTE + byte: 30.0 for byte in b"abcdefgh"}
GREEDY = {"prompt": "The river", "max_tokens": 12, "logprobs": 4, "seed": 1, "temperature": 0, "logit_bias": LETTERS}
SEEDED = {**GREEDY, "temperature": 1.0}
KILL = Fault("kill", "process", "decode-0", 1.0, 3.0, True, ["decode-0"])


@pytest.fixture(scope="module")
def model(tiny):
    return models.resolve(str(tiny()))


@pytest.fixture(scope="module")
def oracle(model):
    with closing(Oracle(model, TINY_TOLERANCE)) as oracle:
        yield oracle


def served(oracle, options, *, choice=0, forced=None):
    """What a cluster would answer. After a `forced` token, the logprobs are right for the tokens as they stand."""
    asked, prepared = oracle.prepare(options)
    prompt, answer = list(prepared.tokens), Answer(finish_reason="length", route="remote")
    sampler = Sampler(oracle.vocabulary, asked.sampling, choice, prompt, [])
    oracle.reference.clear()
    row = oracle.reference.prefill(prompt)
    for index in range(asked.max_tokens):
        token = (forced or {}).get(index, sampler.sample(row))
        answer.tokens.append(token)
        answer.logprobs.append(top_logprobs(row, token, asked.logprobs))
        row = oracle.reference.step([token])[0]
    answer.text = bytes(token - FIRST_BYTE for token in answer.tokens).decode(errors="replace")
    return Request("0.0.0", "short", 0, options, 0.5, 2.0, "answered", "", "", "", "id", "ours", len(prompt), [answer])


def sound(oracle):
    fleet = Fleet({"decode-0": "ours", "decode-1": "ours", "both-0": "theirs"}, ["coordinator-0"])
    return [fleet, served(oracle, SEEDED), KILL, Healed(4.0), replace(served(oracle, GREEDY), kind="probe")]


def verdict(oracle, *more):
    return checker.check([*more, *sound(oracle)], {"ours": oracle})


def assert_wrong(oracle, request, why):
    report = verdict(oracle, request)
    assert (report.ok, report.wrong) == (False, 1)
    assert why in report.problems[0]


def test_a_sound_history_passes_after_a_trip_through_its_file(oracle, tmp_path):
    with history.History(tmp_path / "history") as file:
        for record in sound(oracle):
            file.add(record)
    report = checker.check(history.read(tmp_path / "history"), {"ours": oracle})
    assert (report.problems, report.requests, report.faults) == ([], 2, 1)


@pytest.mark.parametrize("order", [[0, 1, 2, 4, 5], [0, 1, 2, 2, 3]], ids=["lost", "repeated"])
def test_a_lost_or_repeated_token(oracle, order):
    request = served(oracle, SEEDED)
    whole = request.answers[0]
    request.outcome = "cancelled"
    request.answers = [Answer([whole.tokens[i] for i in order], [whole.logprobs[i] for i in order])]
    assert_wrong(oracle, request, "token 3")


def test_a_lost_last_token(oracle):
    request = served(oracle, {**SEEDED, "max_tokens": 11})
    assert_wrong(oracle, replace(request, options=SEEDED), "finish reason")


@pytest.mark.parametrize("options", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_a_changed_token_with_honest_logprobs(oracle, options):
    right = served(oracle, options).answers[0].tokens[5]
    for other in LETTERS.keys() - {right}:
        assert_wrong(oracle, served(oracle, options, forced={5: other}), "token 5 is")


def test_a_forgotten_penalty(oracle):
    assert_wrong(oracle, replace(served(oracle, GREEDY), options={**GREEDY, "presence_penalty": 2}), "settings choose")


def test_two_choices_with_the_same_draws(oracle):
    request = served(oracle, {**SEEDED, "n": 2})
    second = served(oracle, SEEDED, choice=1).answers
    assert verdict(oracle, replace(request, answers=request.answers + second)).ok
    assert_wrong(oracle, replace(request, answers=request.answers * 2), "choice 1")


def test_a_token_outside_the_schema(oracle):
    request = replace(served(oracle, GREEDY), options={**GREEDY, "json_schema": {"type": "object"}})
    assert_wrong(oracle, request, "token 0 is")


@pytest.mark.parametrize(("drift", "ok"), [(0.002, True), (0.01, False), (float("nan"), False)])
def test_drifting_logprobs(oracle, drift, ok):
    request = served(oracle, GREEDY)
    token, logprob = request.answers[0].logprobs[7][-1]
    request.answers[0].logprobs[7][-1] = token, logprob + drift
    assert verdict(oracle, request).ok is ok


def test_exact_mode_allows_no_drift(model):
    with closing(Oracle(model, 0.0)) as exact:
        request = served(exact, SEEDED)
        assert verdict(exact, request).ok
        token, logprob = request.answers[0].logprobs[7][-1]
        request.answers[0].logprobs[7][-1] = token, logprob + 5e-7
        assert_wrong(exact, request, "off by")


def test_an_answer_from_other_weights(oracle, model, tmp_path):
    with closing(Oracle(subjects.look_alike(model, tmp_path / "other"), 0.0)) as other:
        assert_wrong(oracle, served(other, GREEDY), "off by")
    assert_wrong(oracle, replace(served(oracle, GREEDY), weights="unheard of"), "unknown weights")


@pytest.fixture(scope="module")
def hosted(model, tmp_path_factory):
    """Oracles for what one host offers: hosted-0, the weights that replace it, and hosted-1."""
    offered = subjects.hosted_models(model, 1, tmp_path_factory.mktemp("hosted"))
    versions = zip(("old", "new", "other"), [*offered["hosted-0"], *offered["hosted-1"]], strict=True)
    with ExitStack() as stack:
        yield {name: stack.enter_context(closing(Oracle(each.files, TINY_TOLERANCE))) for name, each in versions}


def verdict_with_hosts(oracle, hosted, *requests):
    """From 10 s to 20 s, the weights of hosted-0 are replaced."""
    fleet, *rest = sound(oracle)
    offers = [Offer(0, "main", ["ours"]), Offer(0, "hosted-0", ["old"]), Offer(0, "hosted-1", ["other"])]
    offers += [Offer(10, "hosted-0", ["old", "new"]), Offer(20, "hosted-0", ["new"])]
    records = [replace(fleet, model="main"), *offers, *requests, *rest]
    return checker.check(records, {"ours": oracle, **hosted})


@pytest.mark.parametrize(
    ("asked", "start_s", "source", "claimed", "why"),
    [
        ("hosted-1", 1, "other", "other", None),
        ("hosted-1", 1, "old", "old", "it asked for hosted-1, and was served from the weights of hosted-0"),
        ("hosted-1", 1, "ours", "ours", "it asked for hosted-1, and was served from the weights of main"),
        (None, 1, "other", "other", "it asked for main, and was served from the weights of hosted-1"),
        ("hosted-1", 1, "old", "other", "off by"),
        ("hosted-0", 15, "old", "old", None),
        ("hosted-0", 15, "new", "new", None),
        ("hosted-0", 15, "new", "old", "off by"),
        ("hosted-0", 21, "old", "old", "weights that had been replaced"),
    ],
)
def test_an_answer_must_come_from_the_model_that_was_asked(oracle, hosted, asked, start_s, source, claimed, why):
    request = served({"ours": oracle, **hosted}[source], {**GREEDY, "model": asked} if asked else GREEDY)
    report = verdict_with_hosts(oracle, hosted, replace(request, weights=claimed, start_s=start_s, end_s=30))
    assert (report.wrong, [why in problem for problem in report.problems]) == ((1, [True]) if why else (0, []))


@pytest.mark.parametrize("weights", ["", "other"])
def test_no_fault_excuses_an_error_of_a_hosted_model(oracle, hosted, weights):
    request = replace(served(oracle, {**GREEDY, "model": "hosted-1"}), weights=weights, answers=[Answer()])
    request.outcome, request.error_code = "error", "unavailable"
    report = verdict_with_hosts(oracle, hosted, request, replace(KILL, disabled=["decode-0", "decode-1", "both-0"]))
    assert (report.failed, report.excused) == (1, 0)


@pytest.mark.parametrize("spoil", [lambda text: text[:-1], lambda text: text + text[-1], str.upper])
def test_text_that_is_not_its_tokens(oracle, spoil):
    request = served(oracle, SEEDED)
    request.answers[0].text = spoil(request.answers[0].text)
    assert_wrong(oracle, request, "its text")


def test_a_stop_string_ends_the_answer_and_stays_out_of_its_text(oracle):
    text = served(oracle, SEEDED).answers[0].text
    options = {**SEEDED, "stop": [text[3:7]]}
    assert_wrong(oracle, served(oracle, options), "after its end")
    request = replace(served(oracle, {**SEEDED, "max_tokens": 7}), options=options)
    request.answers[0].finish_reason = "stop"
    assert_wrong(oracle, request, "its text")
    request.answers[0].text = text[:3]
    assert verdict(oracle, request).ok


def test_tool_calls_that_are_not_their_tokens(oracle):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "prompt": None}
    request = served(oracle, {**GREEDY, **chat})
    assert verdict(oracle, request).ok
    request.answers[0].tool_calls = [["call_0", "forecast", "{}"]]
    assert_wrong(oracle, request, "tool calls")


@pytest.mark.parametrize(
    ("code", "end_s", "down", "excused"),
    [
        ("unavailable", 50, ["decode-0", "decode-1"], True),
        ("unavailable", 50, ["decode-0"], False),
        ("unavailable", 70, ["decode-0", "decode-1"], False),
        ("internal", 50, ["decode-0", "decode-1"], False),
    ],
)
def test_an_error_is_excused_only_while_no_worker_could_serve(oracle, code, end_s, down, excused):
    request = replace(served(oracle, GREEDY), outcome="error", error_code=code, end_s=end_s, answers=[Answer()])
    report = verdict(oracle, request, replace(KILL, start_s=10, end_s=60, disabled=down))
    assert (report.ok, report.excused, report.failed) == (excused, excused, not excused)


def test_a_request_that_never_ends(oracle):
    report = verdict(oracle, replace(served(oracle, GREEDY), outcome="hung", answers=[Answer()]))
    assert (report.ok, report.failed) == (False, 1)


@pytest.mark.parametrize("kind", ["leak", "death", "traceback", "drain", "stuck"])
def test_an_incident_fails_the_run(oracle, kind):
    report = verdict(oracle, Incident(5.0, kind, "on decode-0"))
    assert (report.ok, report.leaked) == (False, kind == "leak")


def test_a_run_that_shows_nothing_fails(oracle):
    fleet, request, fault, healed, probe = sound(oracle)
    local = replace(probe, answers=[replace(probe.answers[0], route="local")])
    for records, complaint in [
        ([request, replace(fault, landed=False), healed, probe], "no fault landed"),
        ([fault, healed, probe], "no request succeeded"),
        ([request, fault, healed, local], "after healing, coordinator-0 handed nothing off"),
    ]:
        assert checker.check([fleet, *records], {"ours": oracle}).problems == [complaint]


def test_a_pause_is_put_down_to_the_fault_that_hit_its_worker(oracle):
    hit, spared = served(oracle, GREEDY), served(oracle, GREEDY)
    hit.answers[0].silences, hit.answers[0].decode_workers = [(0.99, 1.39), (5.0, 9.0)], ["decode-0", "decode-1"]
    spared.answers[0].silences, spared.answers[0].decode_workers = [(1.0, 3.0)], ["both-0"]
    assert verdict(oracle, hit, spared).pauses["kill"].max_s == 0.4


def test_memory_is_followed_within_one_process(oracle):
    samples = [Memory(0, "decode-0", 1, 900), *(Memory(1 + at, "decode-0", 2, 100 + at) for at in range(8))]
    memory = verdict(oracle, *samples).memory["decode-0"]
    assert (memory.peak_bytes, memory.warm_bytes, memory.last_bytes) == (900, 102, 107)
