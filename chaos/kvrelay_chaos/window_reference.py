"""The reference for a sliding-window model in exact mode.

The order of a window's cells affects rounding, and an exact worker lays them out afresh at the prompt's end. Equality
needs a context of the same shape that does the same. It is still one sequence, which no page, cache or peer touches.
"""

from collections.abc import Sequence

from kvrelay_common.pages import PAGE_TOKENS, text_position
from kvrelay_worker.engine.context import Logits, Run
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.layout import EngineOptions
from kvrelay_worker.engine.weights import Weights


class WindowReference:
    """Has the methods of Reference that the oracle uses."""

    def __init__(self, weights: Weights, cells: int, *, threads: int) -> None:
        self._engine = Engine(weights, "", EngineOptions(slots=1, threads=threads, ctx=cells, exact=True))
        self._n_tokens = 0

    def close(self) -> None:
        self._engine.close()

    def clear(self) -> None:
        self._engine.clear(0)
        self._n_tokens = 0

    def _feed(self, tokens: Sequence[int], *, output: bool) -> list[Logits]:
        rows = self._engine.evaluate([Run(0, list(tokens), text_position(self._n_tokens), output)])
        self._n_tokens += len(tokens)
        return [row.copy() for row in rows if row is not None]

    def prefill(self, tokens: Sequence[int]) -> Logits:
        for start in range(0, len(tokens), PAGE_TOKENS):
            rows = self._feed(tokens[start : start + PAGE_TOKENS], output=start + PAGE_TOKENS >= len(tokens))
        self._engine.repack(0)
        return rows[0]

    def step(self, tokens: Sequence[int]) -> list[Logits]:
        return self._feed(tokens, output=True)
