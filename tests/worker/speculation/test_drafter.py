"""The draft's own logits. A wrong draft state leaves the answer right, so only these can show it."""

import numpy as np
import pytest

from kvrelay_common.cuts import Cuts
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine.context import Run
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.layout import EngineOptions
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import ModelError
from kvrelay_worker.scheduler.speculation.governor import Governor, Record
from kvrelay_worker.scheduler.speculation.lookup import Lookup
from kvrelay_worker.startup.drafting import draft_files, load_drafter
from support import TOLERANCE, fresh_prompt, other_than

KINDS = {
    "mtp": ("qwen35", None),
    "assistant": ("gemma4", "gemma4-assistant"),
    "dense": ("llama", "llama"),
    "windowed draft": ("llama", "gemma3"),
    "hybrid draft": ("qwen35", "qwen35"),
    "recurrent draft": ("gemma3", "mamba2"),
}


def load(target, speculate, **settings):
    config = WorkerConfig(model=str(target), speculate=speculate, **settings)
    files = draft_files(config)
    engine = Engine(Weights([target], mtp=speculate == "mtp"), "", EngineOptions(3, 1, 2048, draft_tokens=4))
    return Packer(engine, load_drafter(config, engine, files))


@pytest.fixture(params=KINDS)
def new_units(request, tiny):
    target, draft = KINDS[request.param]
    return lambda: load(tiny(target), f"draft:{tiny(draft, seed=1)}") if draft else load(tiny(target, mtp=True), "mtp")


def evaluate(units, runs):
    units.engine.evaluate(runs)
    units.drafter.note(runs)


def prefill(units, slot, tokens):
    units.drafter.begin(slot)
    for start in range(0, len(tokens), 256):
        evaluate(units, [Run(slot, tokens[start : start + 256], start, False)])


def draft_logits(units, slot, tokens):
    """All but the last of the tokens are in the slot."""
    return units.drafter.first_logits({slot: (tokens[-1], len(tokens) - 1)})[1][0].copy()


def undisturbed(new_units, tokens):
    prefill(units := new_units(), 0, tokens[:-1])
    return draft_logits(units, 0, tokens)


def hand_off(sender, receiver, n_tokens, damage=lambda checkpoint: None):
    cuts = Cuts([])
    for end in (256, n_tokens):
        receiver.import_page(1, sender.export_page(0, cuts, end), cuts, end, end)
    checkpoint = sender.export_checkpoint(0) if sender.needs_checkpoint else None
    if checkpoint is not None:
        damage(checkpoint)
        receiver.import_checkpoint(1, checkpoint)
    receiver.seal(1, cuts, n_tokens, checkpoint)


def test_draft_logits_after_a_handoff(new_units):
    tokens, sender, receiver = fresh_prompt(301), new_units(), new_units()
    prefill(sender, 0, tokens[:-1])
    hand_off(sender, receiver, 300)
    assert np.abs(draft_logits(receiver, 1, tokens) - undisturbed(new_units, tokens)).max() < TOLERANCE


def test_a_lost_boundary_row_would_show(tiny):
    def new_units():
        return load(tiny("qwen35", mtp=True), "mtp")

    def zero_row(checkpoint):
        checkpoint[-24 - 4 * 64 : -24] = 0

    tokens, sender, receiver = fresh_prompt(301), new_units(), new_units()
    prefill(sender, 0, tokens[:-1])
    hand_off(sender, receiver, 300, zero_row)
    assert np.abs(draft_logits(receiver, 1, tokens) - undisturbed(new_units, tokens)).max() > 10 * TOLERANCE


def test_draft_logits_after_rollbacks_in_a_shared_batch(new_units):
    units, sequences = new_units(), [fresh_prompt(70), fresh_prompt(41)]
    for slot, tokens in enumerate(sequences):
        prefill(units, slot, tokens[:-1])
    for kept in [(0, 2), (4, 0), (1, 1), (3, 0)]:
        last = {slot: (tokens[-1], len(tokens) - 1) for slot, tokens in enumerate(sequences)}
        drafts = units.drafter.propose(last, {0: 4, 1: 2})
        assert [len(draft) for draft in drafts.values()] == [4, 2]
        evaluate(units, [Run(s, [last[s][0], *drafts[s]], last[s][1], True, len(drafts[s])) for s in last])
        for slot, tokens in enumerate(sequences):
            tokens += drafts[slot][: kept[slot]]
            if rejected := len(drafts[slot]) - kept[slot]:
                units.drafter.take_back(slot, rejected)
                units.engine.truncate(slot, len(tokens))
            tokens += other_than(tokens[-1])
    for slot, tokens in enumerate(sequences):
        assert np.abs(draft_logits(units, slot, tokens) - undisturbed(new_units, tokens)).max() < TOLERANCE


def test_a_rebuilt_context_drafts_as_before(new_units):
    units, tokens = new_units(), fresh_prompt(50)
    prefill(units, 0, fresh_prompt(80))
    units.rebuild(0)
    prefill(units, 0, tokens[:-1])
    assert np.abs(draft_logits(units, 0, tokens) - undisturbed(new_units, tokens)).max() < TOLERANCE


@pytest.mark.parametrize(
    ("speculate", "settings", "message"),
    [
        ("mtp", {}, "no MTP head"),
        ("lookahead", {}, "ngram, mtp or draft:MODEL"),
        ("draft:", {}, "ngram, mtp or draft:MODEL"),
        ("draft:/no/such.gguf", {}, "does not exist"),
        ("ngram", {"exact": True}, "--exact"),
        ("ngram", {"draft_min": 5, "draft_max": 4}, "above --draft-max"),
        ("gemma4-assistant", {}, "head of another model"),
    ],
)
def test_unfit_settings_are_refused(tiny, speculate, settings, message):
    speculate = f"draft:{tiny(speculate)}" if speculate == "gemma4-assistant" else speculate
    with pytest.raises(ModelError, match=message):
        load(tiny(), speculate, **settings)


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3], [4, 5, 6, 7]),
        ([1, 2, 3, 9, 1, 2, 3, 8, 7, 6, 5, 1, 2, 3], [8, 7, 6, 5]),
        ([1, 2, 1, 2, 1], [2, 1, 2, 1]),
        ([1, 2, 3, 4, -9, 5, 1, 2, 3], [4]),
        ([1, 2, 3, 4], []),
        ([7], []),
        ([256, 256, 256, 0, 9, 1, 1, 1], []),  # its bytes do occur, but across two tokens
    ],
)
def test_lookup(tokens, draft):
    assert Lookup().propose(tokens, 4) == draft


def settled_length(hits, cost_per_token):
    governor, record = Governor(0, 16), Record()
    for step in range(200):
        if length := governor.length(record, 100, 100):
            governor.took([length], cost_per_token * length)
        record.score(hit=hits[step % len(hits)])
    return governor.length(record, 100, 100)


def test_drafts_are_as_long_as_pays():
    assert settled_length([True], 0.5) == 16
    assert settled_length([False, True, False], 0.5) == 0
    assert settled_length([True], 1.2) == 0
    assert 0 < settled_length([False, True, True], 0.05) < 16


def test_one_slow_try_does_not_turn_a_length_off():
    governor, record = Governor(0, 16), Record(hit_rate=1)
    for extra_steps in (40, 2, 2):
        assert governor.length(record, 100, 20) == 16
        governor.took([16], extra_steps)
    assert governor.length(record, 100, 20) == 16


def test_a_drafter_that_is_always_wrong_is_seldom_asked():
    record, asked = Record(), 0
    for _ in range(1000):
        if record.is_due():
            asked += 1
            record.score(hit=False)
    assert 10 < asked < 25
