"""Takes the state of a running stream out of its slot, for a move to another worker.

Whole pages leave while the stream goes on. Then it pauses: its last token is evaluated and none is sampled, so that the
tail and the trailing logits make its state a prompt's like any other. If the move fails, it goes on from those logits.
"""

import functools

from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_worker.engine.context import Logits
from kvrelay_worker.errors import EngineError
from kvrelay_worker.scheduler.answering import Answerer
from kvrelay_worker.scheduler.archive import Archive
from kvrelay_worker.scheduler.chores import Chores
from kvrelay_worker.scheduler.jobs import Answer, Job, Pause, Paused, State
from kvrelay_worker.scheduler.outbox import Outbox
from kvrelay_worker.state.cache import Cache
from kvrelay_worker.state.sections import PAGE, Section

# Where a page would hold the other streams up for longer, a stream is rebuilt from its tokens instead.
_MAX_EXPORT_S = 0.25


def _movable_answer(job: Job) -> Answer:
    if job.state is not State.DECODING or job.answer is None:
        raise Fault(Reason.UNMOVABLE, "the stream is not running")
    if not job.cacheable:
        raise Fault(
            Reason.UNMOVABLE, "its window has rotated, its cells are scattered, or its state is of another fingerprint"
        )
    return job.answer


class Departures:
    """The engine thread's side of the moves that leave this worker. Its commands raise a Fault if one cannot go on."""

    def __init__(self, answerer: Answerer, archive: Archive, cache: Cache, outbox: Outbox, chores: Chores) -> None:
        self._answerer, self._archive, self._cache = answerer, archive, cache
        self._outbox, self._chores = outbox, chores

    def whole_page(self, job: Job, start: int) -> Section | None:
        """The page that begins at token `start`, if the stream has filled it."""
        _movable_answer(job)
        return self._page(job, start + PAGE_TOKENS) if start + PAGE_TOKENS <= job.n_tokens else None

    def pause(self, job: Job, sent_tokens: int) -> None:
        """Has the stream stop at its next step. A Paused event then brings its state from `sent_tokens` on."""
        _movable_answer(job).pause = Pause(sent_tokens)

    def stop_at(self, job: Job, pause: Pause, row: Logits) -> None:
        """The step has evaluated the last token of a stream that is to pause."""
        pause.row = row.copy()
        job.become(State.WAITING)
        self._chores.add(job, functools.partial(self._export_rest, job, pause))

    def _export_rest(self, job: Job, pause: Pause) -> None:
        if job.state is not State.WAITING or job.answer is None or job.answer.pause is not pause:
            return
        assert pause.row is not None
        ends = [*range(pause.sent_tokens + PAGE_TOKENS, job.n_tokens, PAGE_TOKENS), job.n_tokens]
        try:
            rest = [*(self._page(job, end) for end in ends), *self._archive.trailing(job, pause.row)]
        except EngineError as error:
            self._outbox.add(job, Paused(Fault(Reason.ENGINE_FAILED, str(error))))
        except Fault as fault:
            self._outbox.add(job, Paused(fault))
        else:
            self._outbox.add(job, Paused(rest))
        self._outbox.flush()

    def stay(self, job: Job) -> None:
        """Lets the stream go on here, whether or not it has paused yet."""
        if job.answer is None or (pause := job.answer.pause) is None:
            return
        job.answer.pause = None
        if job.state is State.WAITING and pause.row is not None:
            self._answerer.start(job, pause.row)
            self._answerer.make_room(job)

    def _page(self, job: Job, end: int) -> Section:
        job.extend_chain()
        # With `exact`, a cached page of the same tokens was evaluated as a prompt, in other batches than an answer is.
        may_reuse = not job.work.cold and (end <= job.n_prompt or not job.packer.engine.exact)
        if may_reuse and (cached := self._cache.get(PAGE, job.chain.key(end))):
            return cached
        if job.packer.slow_export_s(job.slot, job.chain.cuts, end) > _MAX_EXPORT_S:
            raise Fault(Reason.UNMOVABLE, "its cells lie scattered among other streams'")
        try:
            return self._archive.page(job, end)
        except EngineError as error:
            raise Fault(Reason.ENGINE_FAILED, str(error)) from None
