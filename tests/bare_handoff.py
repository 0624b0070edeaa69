"""A handoff between two engines of one process, checked against going on without one."""

import numpy as np
import pytest

from kvrelay_common.cuts import Cuts
from kvrelay_worker.engine.context import Run
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.layout import EngineOptions
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import ModelError

_STEPS = 6


def prefill(engine, slot, tokens, start=0):
    for at in range(start, len(tokens), 256):
        engine.evaluate([Run(slot, tokens[at : at + 256], at, False)])


def go_on(engine, slot):
    start = engine.next_pos(slot)
    return np.stack([engine.evaluate([Run(slot, [7 + step], start + step, True)])[0].copy() for step in range(_STEPS)])


def hand_off(path):
    """Returns the model's family, or why it is not served. Raises AssertionError for a wrong restore."""
    try:
        weights = Weights([path])
        sender, receiver = (Packer(Engine(weights, "", EngineOptions(2, 1, 2048))) for _ in range(2))
    except ModelError as error:
        return f"refused: {error}"
    n_prompt = min(600, sender.engine.slot_tokens - _STEPS)
    ends = [*range(256, n_prompt, 256), n_prompt]
    prompt, other = np.random.default_rng(0).integers(weights.vocabulary_size, size=(2, n_prompt)).tolist()
    cuts = Cuts(prompt)
    prefill(sender.engine, 0, prompt)
    pages = [sender.export_page(0, cuts, end) for end in ends]
    checkpoint = sender.export_checkpoint(0) if sender.needs_checkpoint else None
    expected = go_on(sender.engine, 0)
    assert sender.clear(0), "the slot does not come clean"
    prefill(sender.engine, 0, other)
    wrong = np.abs(go_on(sender.engine, 0) - expected).max()
    assert wrong > 0, "the logits do not depend on the state"

    for page, end in zip(pages, ends, strict=True):
        assert len(page) == receiver.page_bytes(cuts, end), "a page has another size than the receiver expects"
        assert receiver.is_finite(page, checkpoint=False), "a healthy page is refused"
        receiver.import_page(1, page, cuts, end, end)
    if checkpoint is not None:
        assert len(checkpoint) <= receiver.max_checkpoint_bytes(n_prompt), "the checkpoint is above its limit"
        assert receiver.is_finite(checkpoint, checkpoint=True), "a healthy checkpoint is refused"
        receiver.import_checkpoint(1, checkpoint)
    receiver.seal(1, cuts, n_prompt, checkpoint)
    drift = np.abs(go_on(receiver.engine, 1) - expected).max()
    assert drift < wrong / 10, f"the logits are off by {drift:.2g}, and by {wrong:.2g} with another prompt's state"

    if checkpoint is None and len(pages) > 2:  # then any prefix is a state too
        assert receiver.clear(1), "the slot does not come clean"
        receiver.import_page(0, pages[0], cuts, 256, 256)
        receiver.import_page(0, pages[1], cuts, 512, 300)
        prefill(receiver.engine, 0, prompt, 300)
        drift = np.abs(go_on(receiver.engine, 0) - expected).max()
        assert drift < wrong / 10, f"after a prefix the logits are off by {drift:.2g}, against {wrong:.2g}"

    token_bytes, checkpoint_bytes = sender.state_sizes()
    planned, sent = (
        n_prompt * token_bytes + checkpoint_bytes,
        sum(len(blob) for blob in [*pages, checkpoint] if blob is not None),
    )
    is_window_full = weights.window_tokens < n_prompt  # it is told the size of a full window
    assert not is_window_full or planned == pytest.approx(sent, rel=0.25), (
        f"the planner is told {planned} bytes, and {sent} are sent"
    )
    return sender.engine.fingerprint["layout"].split(",")[0]
