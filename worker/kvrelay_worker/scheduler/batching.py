"""Chooses what the next step evaluates: a token for every stream, and then one chunk of prompt that fits their gap.

The two never share a batch. With the unified cache every token of such a batch attends over the cells of all its
sequences, which on a CPU costs far more than a second pass through the weights.
"""

import itertools
from collections.abc import Sequence

from kvrelay_common.pace import EFFICIENT_CHUNK, slack_s
from kvrelay_common.pages import PAGE_TOKENS, page_start
from kvrelay_worker.scheduler.jobs import Job, State
from kvrelay_worker.scheduler.pace import PaceMeter

# Each job, with the count of tokens that its slot will hold afterwards.
Batch = list[tuple[Job, int]]

# The prompt with the least left goes first, but every so often the oldest, which therefore never starves.
_OLDEST_EVERY = 4


def _is_ready(job: Job) -> bool:
    """Not while it waits for the projector."""
    tile = job.chain.cuts.next_tile(job.n_tokens)
    return tile is None or job.n_tokens < tile.start or tile.start in job.patches


def _within_tiles(job: Job, end: int) -> int:
    """A batch is all text, or all of one tile."""
    if (tile := job.chain.cuts.next_tile(job.n_tokens)) is None:
        return end
    if job.n_tokens < tile.start:
        return min(end, tile.start)
    return min(end, tile.stop) if job.patches[tile.start].causal else tile.stop


class Batcher:
    def __init__(self, meter: PaceMeter, batch_tokens: int, *, exact: bool) -> None:
        self._meter, self._batch_tokens, self._exact = meter, batch_tokens, exact
        self._turns = itertools.count(1)

    def _streams(self, jobs: Sequence[Job]) -> list[Job]:
        # An exact replay goes one token at a time, as the undisturbed run did.
        return [
            job
            for job in jobs
            if job.state is State.DECODING
            or (self._exact and job.state is State.PREFILLING and job.n_tokens >= job.n_prompt)
        ]

    def round(self, jobs: Sequence[Job]) -> list[Batch]:
        batch = [(job, job.n_tokens + 1) for job in self._streams(jobs)]
        if len(batch) > 1 and not self._exact:
            depth = sum(end for _, end in batch) / len(batch)
            if self._meter.should_batch(len(batch), depth):
                return [batch]
        return [[entry] for entry in batch]

    def chunk(self, jobs: Sequence[Job], round_s: float) -> Batch:
        """`round_s` is what the streams' last round took."""
        streams = self._streams(jobs)
        waiting = [job for job in jobs if job.state is State.PREFILLING and job not in streams and _is_ready(job)]
        if not waiting:
            return []
        if next(self._turns) % _OLDEST_EVERY:
            waiting.sort(key=lambda job: len(job.tokens) - job.n_tokens)
        first, start = waiting[0], waiting[0].n_tokens
        if self._exact:
            # Text goes by the page grid, and a tile by its own.
            origin = start if first.tokens[start] < 0 else page_start(start + 1)
            return [(first, _within_tiles(first, min(origin + PAGE_TOKENS, first.n_prompt)))]

        room = self._batch_tokens
        if gap_s := min((job.work.max_gap_s for job in streams if job.work.max_gap_s), default=0):
            pace = self._meter.snapshot()
            room_s = slack_s(gap_s, max(round_s, pace.round_s(len(streams)))) / self._meter.lateness
            room = pace.chunk_within(room_s, start, room)
        stop = first.stops[0] if first.stops else len(first.tokens)
        end = min(start + room, stop)
        if end < stop and page_start(end + 1) >= start + EFFICIENT_CHUNK:
            end = page_start(end + 1)  # so that a page can leave as soon as it is whole
        end = _within_tiles(first, end)
        batch, room = [(first, end)], room - (end - start)
        # Only prompts so short that their cells cost the others nothing.
        for job in waiting[1:] if end <= EFFICIENT_CHUNK and not first.image_ends else ():
            if len(job.tokens) <= min(room, EFFICIENT_CHUNK) and job.stops == [len(job.tokens)] and not job.image_ends:
                batch.append((job, len(job.tokens)))
                room -= len(job.tokens)
        return batch
