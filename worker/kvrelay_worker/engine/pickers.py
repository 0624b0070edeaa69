"""Picks the tokens of a whole batch of streams, on several threads where that pays."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from kvrelay.errors import InvalidRequestError
from kvrelay_common.cores import usable_cores
from kvrelay_worker.engine.context import Logits
from kvrelay_worker.engine.sampler import NonFiniteLogitsError, Pick, Sampler

# A sampler, its row, and how many alternatives to report.
Entry = tuple[Sampler, Logits, int | None]
Outcome = Pick | InvalidRequestError | NonFiniteLogitsError

# Only the passes over a row run without the interpreter's lock. They take about three quarters of a pick from a large
# vocabulary, so more threads would wait for the lock, as would any with a small one.
_MOST_THREADS = 4
_LEAST_VOCABULARY = 65536
_LEAST_ROWS_PER_THREAD = 4


def sampling_threads(threads: int, n_vocab: int, *, on_gpu: bool) -> int:
    """A worker on the CPU samples with its own threads. One on a GPU may take half the cores, which are idle."""
    if n_vocab < _LEAST_VOCABULARY:
        return 1
    return min(max(threads, usable_cores() // 2 if on_gpu else 1), _MOST_THREADS)


def _pick_each(entries: Sequence[Entry]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for sampler, row, logprobs in entries:
        try:
            outcomes.append(sampler.pick(row, logprobs))
        except (InvalidRequestError, NonFiniteLogitsError) as error:
            outcomes.append(error.with_traceback(None))
    return outcomes


class Pickers:
    """The calling thread and up to `threads - 1` helpers."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._helpers = ThreadPoolExecutor(max(threads - 1, 1), "sampling")

    def pick_all(self, entries: Sequence[Entry]) -> list[Outcome]:
        """Each entry's pick, or the error that it raised. No sampler may come twice."""
        threads = min(self._threads, len(entries) // _LEAST_ROWS_PER_THREAD)
        if threads < 2:
            return _pick_each(entries)
        share = -(-len(entries) // threads)
        others = [
            self._helpers.submit(_pick_each, entries[at : at + share]) for at in range(share, len(entries), share)
        ]
        outcomes = _pick_each(entries[:share])
        for other in others:
            outcomes += other.result()
        return outcomes
