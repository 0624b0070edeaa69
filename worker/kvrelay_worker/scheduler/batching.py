"""Chooses what a step evaluates: a token for every stream, and then a chunk of prompt if the streams can spare it.

A stream's next token is due within its gap. A chunk that is too long for that, since a shorter one would be
inefficient, waits until the streams have run ahead: the coordinator then passes their tokens on evenly while it runs.

Streams and prompts never share a batch. With the unified cache every token of such a batch attends over the cells of
all its sequences, which on a CPU costs far more than a second pass through the weights. This module reads no clock.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay_common.pace import EFFICIENT_CHUNK, slack_s
from kvrelay_common.pages import PAGE_TOKENS, page_start
from kvrelay_worker.scheduler.jobs import Job, State
from kvrelay_worker.scheduler.pace import PaceMeter

# Each job, with the count of tokens that its slot will hold afterwards.
Batch = list[tuple[Job, int]]

# Prompts go by priority and then by deadline. Every so many chunks go to the shortest of the most urgent instead, so
# that it is not stuck behind a long one that is overdue, and to the earliest deadline of any priority, lest it starve.
_SHORTEST_EVERY, _ANY_PRIORITY_EVERY = 4, 16
# Streams run far enough ahead for a chunk that takes this many times as long as predicted. The spare lead costs a
# round or two for each prompt and not for each chunk, since what one chunk leaves of it serves the next.
_LEAD_MARGIN = 1.5
# The gap of a stream that is moving here also holds its sender's last step, and the transfer.
_ARRIVING_SHARE = 0.5


class Chunk(NamedTuple):
    """The next piece of prompt, and what the streams must do before it."""

    batch: Batch
    # How far ahead of their clients they must be, and the gap at which clients get their tokens meanwhile.
    lead_s: float = 0.0
    spacing_s: float = 0.0
    # If they are not ahead after this many rounds, the rounds have become slower, and the chunk goes all the same.
    most_rounds: float = 0.0


def _is_ready(job: Job) -> bool:
    """False until the job's next image tile is encoded."""
    tile = job.chain.cuts.next_tile(job.n_tokens)
    return tile is None or job.n_tokens < tile.start or tile.start in job.patches


def _next_stop(job: Job) -> int:
    return job.stops[0] if job.stops else len(job.tokens)


def _within_tiles(job: Job, end: int) -> int:
    """Moves a chunk's end so that it is all text, or all of one tile."""
    if (tile := job.chain.cuts.next_tile(job.n_tokens)) is None:
        return end
    if job.n_tokens < tile.start:
        return min(end, tile.start)
    return min(end, tile.stop) if job.patches[tile.start].causal else tile.stop


class Batcher:
    """Makes the batches of each step from the jobs that hold slots."""

    def __init__(self, meter: PaceMeter, batch_tokens: int, *, exact: bool) -> None:
        self._meter, self._batch_tokens, self._exact = meter, batch_tokens, exact
        self._chunks_taken = self._rounds_waited = 0

    def _is_stream(self, job: Job) -> bool:
        # An exact replay goes one token at a time, as the undisturbed run did.
        replays = self._exact and job.state is State.PREFILLING and job.n_tokens >= job.n_prompt
        return job.state is State.DECODING or replays

    def round(self, jobs: Sequence[Job]) -> list[Batch]:
        """A token for each stream: in one batch, unless one by one is faster."""
        batch = [(job, job.n_tokens + 1) for job in jobs if self._is_stream(job)]
        if len(batch) > 1 and not self._exact:
            depth = sum(end for _, end in batch) / len(batch)
            if self._meter.should_batch(len(batch), depth):
                return [batch]
        return [[entry] for entry in batch]

    def chunk(self, jobs: Sequence[Job], round_s: float) -> Chunk | None:
        """The chunk that is next, if any prompt waits. `round_s` is what the streams' last round took."""
        if not (waiting := self._prompts_in_order(jobs)):
            return None
        if any(job.pause and job.state is State.DECODING for job in jobs):
            return None  # this round stops a moving stream, whose last state must leave at once
        first, start = waiting[0], waiting[0].n_tokens
        if self._exact and first.scorer:
            return Chunk([(first, min(start + first.scorer.chunk_tokens, first.n_prompt))])
        if self._exact:
            # Text goes by the page grid, and a tile by its own.
            origin = start if first.tokens[start] < 0 else page_start(start + 1)
            return Chunk([(first, _within_tiles(first, min(origin + PAGE_TOKENS, first.n_prompt)))])
        streams = [job for job in jobs if job.state is State.DECODING]
        arriving = [job for job in jobs if job.is_arriving]
        if not (limited := [job for job in (*streams, *arriving) if job.work.max_gap_s]):
            count = self._batch_tokens
            if first.work.priority > 0 and first.work.max_gap_s:  # whatever comes next is more urgent, and must wait
                count = self._meter.snapshot().chunk_between_rounds(first.work.max_gap_s, math.inf, start, count)
            return Chunk(self._fill(waiting, count, self._batch_tokens))

        gap_s = min(job.work.max_gap_s for job in limited)
        # A stream that is moving here cannot run ahead.
        hold_s = min(0.0 if job.is_arriving else job.work.max_hold_s for job in limited)
        pace, lateness = self._meter.snapshot(), self._meter.lateness
        round_s = max(round_s, pace.round_s(len(streams)))
        room_s = slack_s(gap_s, round_s) * (_ARRIVING_SHARE if arriving else 1)
        count = pace.chunk_between_rounds(room_s / lateness, hold_s / lateness, start, self._batch_tokens)
        rest = min(_next_stop(first) - start, self._batch_tokens)
        most = pace.chunk_within((room_s + hold_s) / lateness, start, rest)
        batch = self._fill(waiting, count, most)
        chunk_s = lateness * pace.chunk_s(start, sum(end - job.n_tokens for job, end in batch))
        if chunk_s <= room_s or not hold_s:
            return Chunk(batch)
        lead_s = min(_LEAD_MARGIN * chunk_s - room_s, hold_s)
        return Chunk(batch, lead_s, spacing_s=round_s + room_s, most_rounds=2 * (1 + lead_s / room_s))

    def may_take(self, chunk: Chunk, jobs: Sequence[Job]) -> bool:
        """Whether the streams, which have just had a round, are far enough ahead. If so, the chunk counts as taken."""
        answers = [job.answer for job in jobs if job.state is State.DECODING and job.work.max_gap_s]
        self._rounds_waited += 1
        if self._rounds_waited < chunk.most_rounds and any(each and each.lead_s < chunk.lead_s for each in answers):
            return False
        self._chunks_taken, self._rounds_waited = self._chunks_taken + 1, 0
        return True

    def _prompts_in_order(self, jobs: Sequence[Job]) -> list[Job]:
        waiting = [job for job in jobs if job.state is State.PREFILLING and not self._is_stream(job) and _is_ready(job)]
        turn = self._chunks_taken + 1
        if turn % _ANY_PRIORITY_EVERY == 0:
            return sorted(waiting, key=lambda job: job.deadline_s)
        if turn % _SHORTEST_EVERY == 0:
            return sorted(waiting, key=lambda job: (job.work.priority, len(job.tokens) - job.n_tokens))
        return sorted(waiting, key=lambda job: (job.work.priority, job.deadline_s))

    def _fill(self, waiting: list[Job], count: int, most: int) -> Batch:
        """About `count` tokens of the first prompt, or up to `most` if that saves an inefficient last chunk."""
        first, start = waiting[0], waiting[0].n_tokens
        stop = _next_stop(first)
        if first.scorer:
            return [(first, min(start + count, start + first.scorer.chunk_tokens, stop))]
        end = min(start + count, stop)
        if stop - end < EFFICIENT_CHUNK and stop - start <= most:
            end = stop
        elif end < stop and page_start(end + 1) >= start + EFFICIENT_CHUNK:
            end = page_start(end + 1)  # so that a page can leave as soon as it is whole
        end = _within_tiles(first, end)
        batch, room = [(first, end)], count - (end - start)
        if end > EFFICIENT_CHUNK or first.image_ends:
            return batch
        # Other prompts join only if they are so short that their cells cost the rest nothing.
        for job in waiting[1:]:
            is_short = len(job.tokens) <= min(room, EFFICIENT_CHUNK)
            if is_short and job.stops == [len(job.tokens)] and not (job.image_ends or job.scorer):
                batch.append((job, len(job.tokens)))
                room -= len(job.tokens)
        return batch
