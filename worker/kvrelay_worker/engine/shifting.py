"""Finds out whether one sequence's positions can be shifted without harm to the others.

llama.cpp shifts by running RoPE over every cell of the pool. With YaRN or an attention factor, a rotation by zero is
not the identity, so each shift would rescale the keys of every stream, and of whatever is cached from them.
"""

import dataclasses
from contextlib import closing

from kvrelay_common.pages import START, Position
from kvrelay_worker.engine import library
from kvrelay_worker.engine.context import Context, Run
from kvrelay_worker.engine.shape import ContextShape
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import EngineError, ModelError

_TOKENS = 8


@library.trial()
def shifts_cleanly(weights: Weights, shape: ContextShape) -> bool:
    """Whether a shift leaves other sequences as they were. It tries one, in a small context of its own."""
    # There a shift could bring the kept tokens back into a sliding window that no longer has their cells.
    if weights.window_tokens:
        return False
    small = dataclasses.replace(shape, cells=256, sequences=2, batch_tokens=_TOKENS, draft_tokens=0, snapshots=0)
    tokens = [index * 37 % weights.vocabulary_size for index in range(_TOKENS)]
    try:
        with closing(Context(weights, small)) as context:
            if not context.can_shift:
                return False
            for sequence in range(2):
                context.evaluate([Run(sequence, tokens, START, False)])
            before = context.read(1)
            context.remove(0, 1, 3)
            context.shift(0, 3, -2)
            context.evaluate([Run(0, tokens[:1], Position(_TOKENS - 2), False)])
            after = context.read(1)
            changed = before != after
            # All that a rotation by zero may change is the sign of a zero.
            return bool(((before[changed] | after[changed]) == 0x80).all())
    except (EngineError, ModelError):  # not shifting is always safe
        return False
