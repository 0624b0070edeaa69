"""A fault that is meant for a page's values finds them, whatever the page's cells hold."""

from contextlib import closing

import pytest

from kvrelay_chaos.engine_faults import FaultyEngine
from kvrelay_chaos.switchboard import Switchboard
from kvrelay_worker.engine.context import Run
from kvrelay_worker.engine.layout import EngineOptions
from kvrelay_worker.engine.weights import Weights


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_a_nan_lands_in_a_page_of_any_length(tiny, tmp_path, family):
    board = Switchboard(tmp_path)
    with (
        closing(Weights([tiny(family)])) as weights,
        closing(FaultyEngine(board, weights, "", EngineOptions(slots=1, threads=1, ctx=256))) as engine,
    ):
        engine.evaluate([Run(0, list(range(5, 45)), 0, True)])
        for end in range(1, 41):
            assert engine.is_finite(engine.export_page(0, 0, end), checkpoint=False)
            board.arm("nan_value")
            assert not engine.is_finite(engine.export_page(0, 0, end), checkpoint=False)
