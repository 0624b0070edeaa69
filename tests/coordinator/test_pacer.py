"""When held tokens reach their reader, on a clock that the test turns."""

import asyncio
import types

import pytest

from kvrelay_common.metrics import Flow
from kvrelay_coordinator.requests import pacer as pacing
from kvrelay_coordinator.requests.outbox import Outbox


class Loop(asyncio.SelectorEventLoop):
    now_s = 0.0

    def time(self):
        return self.now_s


@pytest.fixture
def deliver(monkeypatch):
    """Takes each token's time of arrival and its hold in ms, and gives when each was read. The last ends the answer."""
    loop = Loop()
    monkeypatch.setattr(pacing, "time", types.SimpleNamespace(monotonic=loop.time))

    async def run(arrivals, max_hold_ms):
        outbox, read = Outbox(1), {}
        pacer = pacing.Pacer(outbox, 0, max_hold_ms / 1000, Flow())

        async def reader():
            while event := await outbox.get():
                read.update(dict.fromkeys(event.delta.tokens, round(loop.now_s * 1000)))

        reading = asyncio.create_task(reader())
        for now_ms in range(0, arrivals[-1][0] + 1, 10):
            loop.now_s = now_ms / 1000
            for token, (at_ms, hold_ms) in enumerate(arrivals):
                if at_ms == now_ms:
                    pacer.delta_for_token(hold_ms / 1000, loop.now_s).tokens.append(token)
            if now_ms == arrivals[-1][0]:
                pacer.flush()
                outbox.close_choice()
            for _ in range(3):
                await asyncio.sleep(0)
        await reading
        assert list(read) == list(range(len(arrivals)))
        return list(read.values())

    yield lambda arrivals, max_hold_ms=1000: loop.run_until_complete(run(arrivals, max_hold_ms))
    loop.close()


# A worker runs ahead by three tokens, and takes a chunk of 400 ms.
AHEAD = [(0, 0), (10, 90), (20, 180), (30, 270), (430, 0), (440, 0)]


def test_tokens_cover_a_chunk_evenly(deliver):
    assert deliver(AHEAD) == [0, 100, 200, 300, 430, 440]


def test_no_token_is_held_beyond_the_bound(deliver):
    assert deliver(AHEAD, 100) == [0, 100, 120, 130, 430, 440]


def test_a_bound_of_zero_holds_nothing(deliver):
    assert deliver(AHEAD, 0) == [at_ms for at_ms, _ in AHEAD]


def test_a_token_without_a_hold_waits_only_for_those_before_it(deliver):
    assert deliver([(0, 0), (10, 190), (50, 0), (210, 0), (500, 0)]) == [0, 200, 200, 210, 500]


def test_the_last_token_takes_the_held_ones_with_it(deliver):
    assert deliver([(0, 0), (10, 500), (20, 900), (30, 950)]) == [0, 30, 30, 30]
