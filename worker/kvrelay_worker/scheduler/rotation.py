"""Keeps a stream within its window, by dropping the oldest tokens after those that are kept."""

from kvrelay_common.cuts import Cuts
from kvrelay_common.limits import ENDLESS_TOKENS
from kvrelay_common.pages import Position
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.families import has_own_memory
from kvrelay_worker.scheduler.jobs import Job, Window

# A shift goes over the whole pool, so this share of the tokens that may go is dropped at a time.
_DROPPED_SHARE = 4


def reach(engine: Engine) -> tuple[int, str]:
    """How many tokens a stream with a window may have in all, or why it may have no window."""
    weights = engine.weights
    if engine.exact:
        return 0, "its workers run with --exact, and a rebuilt window does not give the same tokens"
    if has_own_memory(weights):
        return 0, f"{weights.architecture} models keep state that cannot be dropped by position"
    # Without a shift, positions go on growing.
    return ENDLESS_TOKENS if engine.shifts else max(weights.trained_tokens, engine.slot_tokens), ""


def rotate(job: Job, window: Window) -> None:
    """Drops the oldest of the tokens that the window does not keep. All but the job's last token are in its slot."""
    assert job.answer is not None
    cuts = Cuts(job.tokens)
    keep = cuts.floor(window.keep)
    # A prompt ends in text, so at least one token stays after the cut.
    resume = cuts.ceil(keep + max((window.size - keep) // _DROPPED_SHARE, 1))
    recent_positions = cuts.position(job.n_tokens) - cuts.position(resume)
    job.cacheable = False
    moved = job.packer.engine.forget(job.slot, cuts.position(keep), Position(job.next_pos - recent_positions))
    if job.packer.drafter:
        job.packer.drafter.forget(job.slot, keep, job.n_tokens - resume)
    del job.tokens[keep:resume]
    job.n_tokens, job.next_pos = job.n_tokens - (resume - keep), Position(job.next_pos - moved)
    job.answer.window = Window(window.size, keep)  # so that no later cut starts beyond this gap
