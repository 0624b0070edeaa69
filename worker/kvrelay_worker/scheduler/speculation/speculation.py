"""Adds drafts to a round of streams, and takes back those that were wrong.

A draft never chooses a token. Each row of logits is sampled as it would be without speculation, and the next row is
used only if the sampled token is the one that was drafted.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvrelay_common.pages import PAGE_TOKENS, Position
from kvrelay_worker.engine.context import Blob, Run
from kvrelay_worker.engine.drafter import Drafter
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.families import has_own_memory
from kvrelay_worker.scheduler.jobs import Job
from kvrelay_worker.scheduler.speculation.governor import Governor, Record
from kvrelay_worker.scheduler.speculation.lookup import Lookup

_PADDING = 0


@dataclass
class _Stream:
    record: Record = field(default_factory=Record)
    lookup: Lookup = field(default_factory=Lookup)
    # What was proposed for the current step. Only some of it may have gone into the batch.
    proposed: list[int] = field(default_factory=list)
    checkpoint: Blob | None = None


def equally_long(drafts: Sequence[list[int]], rooms: Sequence[int], *, every_stream: bool) -> list[list[int]]:
    """Cuts or pads a round's drafts to their median length, within the cells that each stream has room for.

    On a GPU, sequences attend over only their own cells if all runs of a batch are equally long, so there
    `every_stream` gets such a draft or none does. Padding is a poor guess, which is checked like any other.
    """
    taking = [index for index, draft in enumerate(drafts) if draft or every_stream]
    if not taking:
        return list(drafts)
    length = min(statistics.median_low(len(drafts[index]) for index in taking), *(rooms[index] for index in taking))
    return [(draft + [_PADDING] * length)[: max(length, 0)] if draft or every_stream else [] for draft in drafts]


class Speculation:
    """Drafts for a worker's streams: by its drafter, or else from each stream's own tokens."""

    def __init__(self, engine: Engine, drafter: Drafter | None, fewest: int) -> None:
        self._engine, self._drafter = engine, drafter
        weights, context = engine.weights, engine.context
        recurrent = weights.is_recurrent or weights.is_hybrid
        # A sliding window can be cut back too, as long as the cut comes straight after one micro-batch: that only
        # overwrites cells which had left the window before it.
        self._cuts_back = not has_own_memory(weights) and (
            not recurrent or (context.snapshots > 0 and not weights.window_tokens)
        )
        self._drafts_for_all = bool(weights.gpus) and self._cuts_back
        self.governor = Governor(fewest, context.snapshots or context.shape.draft_tokens)
        # The pool has one page of cells to spare.
        self._batch_tokens = min(context.shape.micro_batch_tokens, context.shape.outputs, PAGE_TOKENS)
        self._streams: dict[int, _Stream] = {}

    def clear(self, slot: int) -> None:
        self._streams.pop(slot, None)

    def rotated(self, slot: int) -> None:
        if stream := self._streams.get(slot):
            stream.lookup = Lookup()

    def extend(self, jobs: Sequence[Job], runs: Sequence[Run], round_s: float) -> list[Run]:
        """Adds drafts to `runs`, which have one token for each job, and would take `round_s` as they are."""
        share = self._batch_tokens // len(jobs) - 1
        lengths, asking, rooms = {}, {}, []
        for job, run in zip(jobs, runs, strict=True):
            stream = self._streams.get(job.slot) or self._streams.setdefault(job.slot, _Stream())
            rooms.append(room := job.most_tokens(self._engine.slot_tokens) - len(job.tokens))
            longest_steps = max(job.work.max_gap_s / round_s, 2) if job.work.max_gap_s else float("inf")
            limit = max(min(share, room, job.tokens_to_come - 1), 0)
            length = lengths[job.slot] = self.governor.length(stream.record, limit, longest_steps)
            stream.proposed = []
            if not (self._drafter and self._drafter.follows(job.slot)):
                stream.proposed = stream.lookup.propose(job.tokens, length or 1)
            elif length or stream.record.is_due():
                asking[job.slot] = job.tokens[-1], run.position
        if self._drafter and asking:
            for slot, draft in self._drafter.propose(asking, {slot: lengths[slot] or 1 for slot in asking}).items():
                self._streams[slot].proposed = draft
        drafts = [self._streams[run.sequence].proposed[: lengths[run.sequence]] for run in runs]
        drafts = equally_long(drafts, rooms, every_stream=self._drafts_for_all)
        return [self._with_draft(run, draft) for run, draft in zip(runs, drafts, strict=True)]

    def _with_draft(self, run: Run, draft: list[int]) -> Run:
        if not draft:
            return run
        stream = self._streams[run.sequence]
        if not self._cuts_back:
            stream.checkpoint = self._engine.export_checkpoint(run.sequence)
        return run._replace(tokens=[*run.tokens, *draft], drafted=len(draft))

    def conclude(self, run: Run, sampled: Sequence[int]) -> None:
        """Leaves the run's first `len(sampled)` tokens in the slot. It may overwrite the batch's logits."""
        stream = self._streams[run.sequence]
        for proposed, token in zip(stream.proposed, sampled, strict=False):
            stream.record.score(hit=proposed == token)
        checkpoint, stream.checkpoint = stream.checkpoint, None
        if not (rejected := len(run.tokens) - len(sampled)):
            return
        if self._drafter:
            self._drafter.take_back(run.sequence, rejected)
        if checkpoint is None:
            self._engine.truncate(run.sequence, Position(run.position + len(sampled)))
        else:
            self._engine.truncate(run.sequence, run.position, checkpoint)
            self._engine.evaluate([Run(run.sequence, run.tokens[: len(sampled)], run.position, False)])
