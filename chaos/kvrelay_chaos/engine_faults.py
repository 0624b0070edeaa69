"""An engine that misbehaves when told to.

Armed, once each: ENGINE_FAULTS, SUBTLE_FAULTS, and "zeroed_page", which no check in the cluster can see.
Held:
- "slow" and "slow_tokens": seconds added to each step, and for each of its tokens.
- "hang", and "fatal_token": the process dies when it evaluates that id.
- "broken": every step fails. With "until_rebuilt", a new context ends that.
- "canary_fails": the test prompt after a scrub or a rebuild fails.
"""

import os
import signal
import struct
import time
from collections.abc import Sequence

import numpy as np

from kvrelay_chaos.switchboard import Switchboard
from kvrelay_worker.engine.context import Blob, Logits, Run
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.layout import EngineOptions
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import EngineError

ENGINE_FAULTS = ("restore_fails", "restore_lies", "nan_page", "step_fails", "clear_fails")
SUBTLE_FAULTS = (
    # One NaN in a page. Quantized weights round their inputs to integers, which can make it a finite, wrong number.
    "nan_value",
    # A page turns to NaN after every check of its bytes, so only the logits can show it.
    "nan_restore",
)


def _rows_behind(page: Blob, cell_bytes: int) -> list[Blob]:
    """The page's rows if each of its cells is described in so many bytes. Empty if the rest then makes no sense."""
    (n_tokens,) = struct.unpack_from("<I", page.data, 12)
    offset, rows = 16 + n_tokens * cell_bytes, []
    transposed, layers = struct.unpack_from("<II", page.data, offset)
    if transposed:
        return []
    offset += 16
    for _ in range(2 * layers):
        row_bytes = int.from_bytes(page[offset + 4 : offset + 12].tobytes(), "little")
        offset += 12 + n_tokens * row_bytes
        if not row_bytes or offset > len(page):
            return []
        rows.append(page[offset - n_tokens * row_bytes : offset])
    return rows


def _rows(page: Blob) -> list[Blob]:
    """Views of each layer's K, and then of each layer's V, without the layout around them."""
    if rows := _rows_behind(page, 12) or _rows_behind(page, 24):  # the larger with M-RoPE
        return rows
    raise ValueError("the page has a layout that the harness does not know")


class FaultyEngine(Engine):
    """The real engine, which asks its switchboard before each call."""

    def __init__(self, switchboard: Switchboard, weights: Weights, digest: str, options: EngineOptions) -> None:
        self._switchboard = switchboard
        self._failing_clears = 0
        super().__init__(weights, digest, options)

    def evaluate(self, runs: Sequence[Run]) -> list[Logits | None]:
        board = self._switchboard
        time.sleep((board.held("slow") or 0) + (board.held("slow_tokens") or 0) * sum(len(run.tokens) for run in runs))
        if board.held("broken"):
            raise EngineError("an injected failure of every step")
        if not any(any(run.tokens) for run in runs):  # the worker's own warm-up or test prompt
            return super().evaluate(runs)
        while board.held("hang"):
            time.sleep(0.05)
        if (fatal := board.held("fatal_token")) is not None and any(fatal in run.tokens for run in runs):
            os.kill(os.getpid(), signal.SIGKILL)
        if board.take("step_fails"):
            raise EngineError("an injected failure of a step")
        return super().evaluate(runs)

    def rebuild(self, slot: int) -> None:
        if self._switchboard.held("broken") == "until_rebuilt":
            self._switchboard.release("broken")
        super().rebuild(slot)

    def scrub(self, slot: int) -> None:
        super().scrub(slot)
        if self._switchboard.held("canary_fails"):
            raise EngineError("an injected failure of the test prompt")

    def export_page(self, slot: int, start: int, end: int, out: Blob | None = None) -> Blob:
        page = super().export_page(slot, start, end, out)
        if len(page) and (taken := self._switchboard.take("nan_page", "nan_value", "zeroed_page")):
            rows = _rows(page)
            for values in [rows[-1][-2:]] if taken[0] == "nan_value" else rows:
                values[:] = 0 if taken[0] == "zeroed_page" else 0xFF
        return page

    def import_page(self, slot: int, blob: Blob, start: int, end: int, keep: int) -> None:
        taken = self._switchboard.take("restore_fails", "restore_lies") if len(blob) else None
        if taken and taken[0] == "restore_lies":
            return
        if len(blob) and not taken and self._switchboard.take("nan_restore"):
            blob = np.array(blob)
            for values in _rows(blob):
                values[:] = 0xFF
        super().import_page(slot, blob, start, end, keep)
        if taken:
            raise EngineError("an injected failure halfway through a restore")

    def clear(self, slot: int) -> bool:
        if self._switchboard.take("clear_fails"):
            self._failing_clears = 3
        if self._failing_clears:
            self._failing_clears -= 1
            return False
        return super().clear(slot)
