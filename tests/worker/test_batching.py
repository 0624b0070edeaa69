"""What a step evaluates, given what the worker has measured of itself."""

import pytest

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.pages import Chain
from kvrelay_worker.scheduler.batching import Batcher
from kvrelay_worker.scheduler.jobs import Job, State
from kvrelay_worker.scheduler.pace import PaceMeter


def job(state, n_tokens, held=0, gap_s=0.25):
    tokens = [1] * n_tokens
    made = Job(wpb.Work(max_gap_s=gap_s), tokens, Chain(b"", "", tokens), n_tokens, print, state=state, n_tokens=held)
    made.stops = [n_tokens]
    return made


def batcher(token_s=0.002):
    meter = PaceMeter(token_s, 0.01, 0, 0)
    return Batcher(meter, 256, exact=False), meter


@pytest.mark.parametrize(("gap_s", "expected"), [(None, 256), (1.0, 256), (0.25, 64), (0.1, 27)])
def test_a_chunk_fits_the_tightest_gap(gap_s, expected):
    prompt = job(State.PREFILLING, 1000)
    streams = [job(State.DECODING, 11, 10, gap_s)] if gap_s else []
    assert batcher()[0].chunk([*streams, prompt], 0.01) == [(prompt, expected)]


def test_a_short_prompt_passes_a_long_one_which_does_not_starve():
    long, short = job(State.PREFILLING, 5000), job(State.PREFILLING, 300)
    chooser = batcher()[0]
    assert [chooser.chunk([long, short], 0)[0][0] for _ in range(4)] == [short, short, short, long]


@pytest.mark.parametrize(("batch_s", "sizes"), [(0.012, [3]), (0.05, [1, 1, 1])])
def test_streams_share_a_batch_unless_that_was_measured_slower(batch_s, sizes):
    chooser, meter = batcher()
    streams = [job(State.DECODING, 11, 10) for _ in range(3)]
    assert [len(batch) for batch in chooser.round(streams)] == [3]
    meter.batch_took(3, 11, batch_s)
    assert [len(batch) for batch in chooser.round(streams)] == sizes


def test_the_meter_learns_how_cost_grows_with_depth():
    meter = PaceMeter(0.001, 0.01, 0, 0)
    for start in [*range(0, 2048, 256)] * 6:
        meter.chunk_took(start, 256, 256 * (0.002 + 1e-6 * (start + 128)), beside_streams=False)
    assert meter.snapshot().prefill_s(0, 2048) == pytest.approx(2048 * (0.002 + 1e-6 * 1024), rel=0.03)
