"""Long lists of tokens pass through the coordinator in slices."""

import asyncio
import json

from kvrelay_coordinator.api.http.llama.tokens import _answer
from kvrelay_coordinator.requests.slices import SLICE_ITEMS


def test_a_long_answer_is_one_json_value_and_other_tasks_run_while_it_is_made():
    async def make(ids):
        turns, parts = [], []
        async for part in _answer(ids, {"tokens": None, "names": {0: '"a"', 1: '"b"'}}, {"count": len(ids)}):
            assert len(part) < 5 * SLICE_ITEMS
            parts.append(part)
            asyncio.get_running_loop().call_soon(turns.append, None)
        return json.loads("".join(parts)), len(turns)

    answer, n_turns = asyncio.run(make([0, 1] * (2 * SLICE_ITEMS + 1)))
    n_pairs = answer["count"] // 2
    assert answer == {"count": 4 * SLICE_ITEMS + 2, "tokens": [0, 1] * n_pairs, "names": ["a", "b"] * n_pairs}
    assert n_turns >= 8
    assert asyncio.run(make([]))[0] == {"count": 0, "tokens": [], "names": []}
