"""Chooses what the next step evaluates: a token for every decoding job, and a chunk of prompt in the room left."""

from collections.abc import Sequence

from kvrelay_common.pages import PAGE_TOKENS, page_start
from kvrelay_worker.scheduler.jobs import Job, State

# Streams pause for as long as a chunk takes. llama.cpp's fast attention kernel starts at this size.
_CHUNK_BESIDE_STREAMS = 64


def choose(jobs: Sequence[Job], batch_tokens: int, *, exact: bool) -> list[tuple[Job, int]]:
    """Each chosen job, with the count of tokens that its slot will hold after the step."""
    chosen = [(job, len(job.tokens)) for job in jobs if job.state is State.DECODING]
    prefilling = [job for job in jobs if job.state is State.PREFILLING]
    if exact:
        # The same batches as an undisturbed run: the prompt by pages, and generated tokens one at a time.
        chosen += [(job, job.n_tokens + 1) for job in prefilling if job.n_tokens >= job.n_prompt]
        reading = [job for job in prefilling if job.n_tokens < job.n_prompt]
        return chosen + [(job, min(job.n_tokens + PAGE_TOKENS, job.n_prompt)) for job in reading[:1]]

    room = batch_tokens - len(chosen)
    if chosen:
        room = min(room, _CHUNK_BESIDE_STREAMS * batch_tokens // PAGE_TOKENS)
    for job in prefilling:
        stop = job.stops[0] if job.stops else len(job.tokens)
        end = min(job.n_tokens + room, stop)
        if end < stop and page_start(end + 1) > job.n_tokens:
            end = page_start(end + 1)  # so that a page can leave as soon as it is whole
        if end > job.n_tokens:
            chosen.append((job, end))
            room -= end - job.n_tokens
        if end < len(job.tokens):
            break
    return chosen
