"""What a step evaluates, given what the worker has measured of itself."""

import itertools

import numpy as np
import pytest

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.pace import Line, Pace, slack_s
from kvrelay_common.pages import Chain
from kvrelay_worker.scheduler.batching import Batcher
from kvrelay_worker.scheduler.chores import Chores
from kvrelay_worker.scheduler.jobs import Answer, Job, Pause, State
from kvrelay_worker.scheduler.pace import FirstTimes, PaceMeter
from kvrelay_worker.scheduler.slots import Slots
from kvrelay_worker.scheduler.speculation.speculation import equally_long


def job(state, n_tokens, held=0, **work):
    tokens = [1] * n_tokens
    work = wpb.Work(**{"max_gap_s": 0.25, **work})
    made = Job(work, tokens, Chain(b"", "", tokens), n_tokens, print, state=state, n_tokens=held, created_s=0)
    made.stops, made.goal = [n_tokens], Answer(None, 100, None)
    made.set_deadline(0.002 * n_tokens)
    return made


def stream(**work):
    return job(State.DECODING, 11, 10, **work)


def batcher(token_s=0.002):
    meter = PaceMeter(FirstTimes(0.01, token_s), 0, 0)
    return Batcher(meter, 256, exact=False), meter


def turns(jobs, count):
    chooser, chosen = batcher()[0], []
    for _ in range(count):
        chunk = chooser.chunk(jobs, 0)
        assert chooser.may_take(chunk, jobs)
        chosen.append(chunk.batch[0][0])
    return chosen


@pytest.mark.parametrize(("gap_s", "expected"), [(None, 256), (1.0, 256), (0.25, 64), (0.1, 23)])
def test_a_chunk_fits_the_tightest_gap(gap_s, expected):
    prompt = job(State.PREFILLING, 1000)
    streams = [stream(max_gap_s=gap_s), stream(max_gap_s=0)] if gap_s else []
    chunk = batcher()[0].chunk([*streams, prompt], 0.01)
    assert (chunk.batch, chunk.lead_s) == ([(prompt, expected)], 0)


def test_an_efficient_chunk_waits_until_the_streams_are_ahead():
    chooser, prompt, running = batcher(0.006)[0], job(State.PREFILLING, 1000), stream(max_hold_s=0.5)
    chunk = chooser.chunk([running, prompt], 0.045)
    assert chunk.batch == [(prompt, 64)]
    assert (chunk.spacing_s, chunk.lead_s) == pytest.approx((0.195, 1.5 * 0.387 - 0.15), abs=0.001)
    running.goal.lead_s = 0.3  # enough only if the chunk is on time
    assert not chooser.may_take(chunk, [running, prompt])
    running.goal.lead_s = 0.45
    assert chooser.may_take(chunk, [running, prompt])


def test_no_long_chunk_holds_up_a_moving_stream():
    chooser, prompt = batcher(0.006)[0], job(State.PREFILLING, 1000)
    arriving, leaving = job(State.RESTORING, 10, max_hold_s=1), stream(max_hold_s=1)
    arriving.moves_in, leaving.goal.pause = True, Pause(0)
    assert chooser.chunk([arriving, prompt], 0).batch == [(prompt, 12)]
    assert chooser.chunk([leaving, prompt], 0) is None


def test_streams_that_never_get_ahead_do_not_starve_a_prompt():
    chooser, jobs = batcher(0.006)[0], [stream(max_hold_s=0.5), job(State.PREFILLING, 1000)]
    assert any(chooser.may_take(chooser.chunk(jobs, 0.045), jobs) for _ in range(8))


@pytest.mark.parametrize(("hold_s", "n_tokens", "expected"), [(0, 1000, 19), (0.1, 1000, 33), (0.5, 80, 80)])
def test_a_chunk_takes_no_more_than_may_be_held_and_leaves_no_small_rest(hold_s, n_tokens, expected):
    prompt = job(State.PREFILLING, n_tokens)
    chunk = batcher(0.006)[0].chunk([stream(max_hold_s=hold_s), prompt], 0.045)
    assert (chunk.batch, chunk.lead_s <= hold_s) == ([(prompt, expected)], True)


def test_a_short_prompt_passes_a_long_one_until_that_is_due():
    long, short = job(State.PREFILLING, 5000), job(State.PREFILLING, 300)
    assert turns([long, short], 4) == [short] * 4
    overdue = job(State.PREFILLING, 5000, waited_s=60)
    assert turns([overdue, short], 4) == [overdue, overdue, overdue, short]


def test_urgent_prompts_go_first_and_others_do_not_starve():
    batch, urgent = job(State.PREFILLING, 300, priority=1), job(State.PREFILLING, 5000)
    assert turns([batch, urgent], 16) == [urgent] * 15 + [batch]


@pytest.mark.parametrize(("priority", "expected"), [(0, 256), (1, 64)])
def test_background_work_goes_in_the_shortest_efficient_chunks_even_alone(priority, expected):
    prompt = job(State.PREFILLING, 1000, priority=priority)
    assert batcher(0.006)[0].chunk([prompt], 0).batch == [(prompt, expected)]


def test_the_youngest_of_the_least_urgent_is_preempted():
    slots, jobs = Slots(4, 400, 400), [job(State.FREE, 10, priority=priority) for priority in (1, 1, 0)]
    for each in jobs:
        slots.grant(each)
    assert slots.to_preempt() is None
    jobs[2].tokens += [1] * 380
    assert slots.to_preempt() is jobs[1]


@pytest.mark.parametrize(("times_s", "batched"), [([0.012] * 3, True), ([14, 0.012, 0.012], True), ([0.05] * 3, False)])
def test_streams_share_a_batch_unless_that_was_measured_slower(times_s, batched):
    (chooser, meter), streams = batcher(), [stream() for _ in range(3)]
    for seconds in times_s:
        assert len(chooser.round(streams)) == 1
        meter.batch_took(3, 11, seconds)
    assert len(chooser.round(streams)) == (1 if batched else 3)


def test_one_fast_trial_turns_batching_on_again():
    meter = batcher()[1]
    for _ in range(3):
        meter.batch_took(3, 11, 14)
    assert [meter.should_batch(3, 11) for _ in range(8)] == [False] * 7 + [True]
    meter.batch_took(3, 11, 0.012)
    assert all(meter.should_batch(3, 11) for _ in range(8))


def test_the_meter_learns_how_cost_grows_with_depth():
    meter = batcher(0.001)[1]
    for start in [*range(0, 2048, 256)] * 6:
        meter.chunk_took(start, 256, 256 * (0.002 + 1e-6 * (start + 128)), beside_streams=False)
    assert meter.snapshot().prefill_s(0, 2048) == pytest.approx(2048 * (0.002 + 1e-6 * 1024), rel=0.03)


def test_the_meter_tells_the_pass_from_the_tokens():
    meter = PaceMeter(FirstTimes(0.05, 0.003, 0.4, 512), 0, 0)
    for count in [64, 512] * 200:
        meter.chunk_took(0, count, 1 + 0.001 * count, beside_streams=False)
    assert [meter.snapshot().chunk_s(0, count) for count in (64, 512)] == pytest.approx([1.064, 1.512], rel=0.1)


def test_chunks_do_not_collapse_where_a_pass_is_longer_than_the_gap():
    experts_on_cpu = Pace(Line(0.001), Line(0.015), 0.05, 0.01, pass_s=1.0, pass_tokens=512)
    assert experts_on_cpu.cycle(4, 0.25, 0, 0).chunk_tokens == 512
    assert experts_on_cpu.slowdown(4, 0.25, 0, 8192) < 1.1


def test_no_length_of_round_starves_a_prompt():
    rounds_s = np.arange(0.001, 1, 0.001)
    slacks_s = [slack_s(0.25, round_s) for round_s in rounds_s]
    assert max(abs(after - before) for before, after in itertools.pairwise(slacks_s)) < 0.003
    assert min(slacks_s / rounds_s) > 0.5
    assert all(slack_s(0.25, round_s) + round_s <= 0.25 for round_s in rounds_s[:150])


@pytest.mark.parametrize(
    ("rooms", "every_stream", "expected"),
    [
        ([9] * 4, False, [[5, 6], [7, 8], [], [4, 0]]),
        ([9] * 4, True, [[5], [7], [0], [4]]),
        ([9, 9, 0, 9], True, [[]] * 4),
        ([1, 9, 0, 9], False, [[5], [7], [], [4]]),
    ],
)
def test_a_rounds_drafts_are_equally_long(rooms, every_stream, expected):
    assert equally_long([[5, 6, 7, 8], [7, 8], [], [4]], rooms, every_stream=every_stream) == expected


def test_jobs_take_turns_at_chores_and_each_keeps_its_order():
    chores, long, short = Chores(), stream(), stream()
    for owner, chore in [(long, "a"), (long, "b"), (long, "c"), (short, "x"), (short, "y")]:
        chores.add(owner, chore)
    assert [chores.take(wait=False) for _ in range(6)] == [*"axbyc", None]
