"""Takes state out of slots as sections, for the cache and for senders. It runs on the engine thread."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvrelay_common.pages import PAGE_TOKENS, page_start
from kvrelay_worker.engine.context import Logits
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.models.watch import FileWatch
from kvrelay_worker.scheduler.jobs import Job
from kvrelay_worker.state import buffers
from kvrelay_worker.state.cache import Cache
from kvrelay_worker.state.sections import CHECKPOINT, LOGITS, PAGE, Section

# The checkpoints inside a prompt may add this share to its handoff, or so many bytes if that is more.
_TRAVELLING_SHARE, _TRAVELLING_BYTES = 0.25, 4 << 20
# Without flash attention or on lenders, exporting cells that lie among other streams' can hold those up for long.
_MAX_EXPORT_S = 0.05


@dataclass(frozen=True)
class CheckpointPolicy:
    """Where a prompt gets checkpoints, as --checkpoint-every and --checkpoints say."""

    every_tokens: int = 4096
    # Per prompt, beside the one at its end.
    count: int = 8

    def stops(self, n_prompt: int, forks: Sequence[int], others: Sequence[int] = ()) -> list[int]:
        """The `forks`, where a later prompt is likely to diverge, the last page boundary and the `others`.

        What is left of the count is spread evenly.
        """
        wanted = [*forks, page_start(n_prompt), *others]
        likely = [stop for stop in dict.fromkeys(wanted) if 0 < stop < n_prompt][: self.count]
        every = -(-self.every_tokens // PAGE_TOKENS) * PAGE_TOKENS
        spacing = every * -(-n_prompt // (every * (self.count - len(likely) + 1)))
        return sorted({*likely, *range(spacing, n_prompt, spacing)})


class Archive:
    """Exports a slot's pages, checkpoints and logits as they become whole, and caches them."""

    def __init__(self, engine: Engine, cache: Cache, policy: CheckpointPolicy, files: FileWatch) -> None:
        self._engine, self._cache, self._policy, self._files = engine, cache, policy, files
        # Answers of which the rest was not cached for that reason.
        self.scattered_answers = 0

    def stops(self, job: Job) -> list[int]:
        """Where the prompt has checkpoints, its end included. Any thread may ask."""
        engine, stops = self._engine, []
        if job.packer.needs_checkpoint and self._cache.enabled and not (engine.exact and engine.weights.window_tokens):
            forks = [job.work.last_turn_tokens, job.branch_tokens]
            if engine.exact:
                forks = [fork - fork % PAGE_TOKENS for fork in forks]
            # The last image first, since it costs the most to evaluate again.
            stops = self._policy.stops(job.n_prompt, [*job.image_ends[-1:], *forks], job.image_ends[-2::-1])
            if engine.checkpoints_grow:  # each is a copy of all the state so far
                stops = [stop for stop in stops if stop in forks]
        return [*sorted(set(map(job.chain.cuts.floor, stops)) - {0}), job.n_prompt]

    def travelling_stops(self, job: Job) -> list[int]:
        """The stops whose checkpoints are worth a place in a handoff: the last, and a few of those before it.

        The others stay in this worker's cache, from which a peer can pull them. Any thread may ask.
        """
        *earlier, last = self.stops(job)
        token_bytes, checkpoint_bytes = job.packer.state_sizes()
        room_bytes = max(_TRAVELLING_SHARE * (last * token_bytes + checkpoint_bytes), _TRAVELLING_BYTES)
        travelling = [last]
        for stop in reversed(earlier):
            if (room_bytes := room_bytes - job.packer.max_checkpoint_bytes(stop)) < 0:
                break
            travelling.insert(0, stop)
        return travelling

    def page(self, job: Job, end: int) -> Section:
        """Exports the page that ends at token `end`, without caching it."""
        memory = buffers.take(job.packer.page_bytes(job.chain.cuts, end))
        data = job.packer.export_page(job.slot, job.chain.cuts, end, memory)
        if end % PAGE_TOKENS == 0:  # the next whole page is as long, and fresh memory would hold up the streams
            buffers.prepare(len(memory))
        self._files.check()  # an export has a drafter catch up, which reads its weights
        return Section.of(PAGE, job.chain, end, data)

    def prefilled(self, job: Job, row: Logits | None) -> list[Section]:
        """Stores what the last chunk of prompt completed. Returns the checkpoint and logits taken at its end."""
        end = job.n_tokens
        self._store_pages(job, end if end == job.n_prompt else end - end % PAGE_TOKENS)
        sections = []
        if job.stops and job.stops[0] == end:
            job.stops.pop(0)
            if end == job.n_prompt:
                self._engine.repack(job.slot)
            if job.answer is None or self._cache.would_keep(job.chain, end):
                sections = self.trailing(job, row) if end == job.n_prompt and row is not None else self._checkpoint(job)
        for section in sections:
            self._cache.put(section)
        return sections

    def trailing(self, job: Job, row: Logits) -> list[Section]:
        """What follows the pages of the slot's state: its checkpoint, if it has one, and its last row of logits."""
        job.extend_chain()
        logits = Section.of(LOGITS, job.chain, job.n_tokens, row.astype("<f4").view(np.uint8))
        return [*self._checkpoint(job), logits]

    def store_filled_page(self, job: Job) -> bool:
        """Stores the next page that an answer has filled, to leave little for its end. False if there is none."""
        end = page_start(job.archived_tokens + 1) + PAGE_TOKENS
        if end > job.n_tokens or not self._keeps_answer(job):
            return False
        job.extend_chain()
        self._store_pages(job, end)
        return job.archived_tokens == end

    def answered(self, job: Job) -> None:
        """Stores the generated tokens, which the next turn of a chat sends back as prompt."""
        if not self._keeps_answer(job):
            return
        job.extend_chain()
        self._store_pages(job, job.n_tokens)
        if self._cache.would_keep(job.chain, job.n_tokens, job.staging):
            for section in self._checkpoint(job):
                self._cache.put(section, job.staging)

    def _keeps_answer(self, job: Job) -> bool:
        return self._cache.enabled and job.cacheable and not self._engine.exact and job.n_tokens > job.n_prompt

    def _checkpoint(self, job: Job) -> list[Section]:
        if not job.packer.needs_checkpoint:
            return []
        memory = buffers.take(job.packer.checkpoint_bytes(job.slot))
        data = job.packer.export_checkpoint(job.slot, memory)
        self._files.check()
        return [Section.of(CHECKPOINT, job.chain, job.n_tokens, data)]

    def _store_pages(self, job: Job, n_tokens: int) -> None:
        while job.archived_tokens < n_tokens and job.cacheable:
            end = min(page_start(job.archived_tokens + 1) + PAGE_TOKENS, n_tokens)
            if not self._cache.would_keep(job.chain, end, job.staging):
                return
            if job.work.cold or not self._cache.get(PAGE, job.chain.key(end)):
                if job.answer and job.packer.slow_export_s(job.slot, job.chain.cuts, end) > _MAX_EXPORT_S:
                    job.cacheable, self.scattered_answers = False, self.scattered_answers + 1
                    return
                self._cache.put(self.page(job, end), job.staging)
            job.archived_tokens = end
