"""A simulated kvrelay worker. It shares its time as docs/scheduling.md describes, by the same rules of `Pace`."""

from collections.abc import Callable
from dataclasses import dataclass

from kvrelay_cli.simulation.traffic import Cache, Clock, Request
from kvrelay_common.pace import EFFICIENT_CHUNK, Pace, slack_s
from kvrelay_coordinator.core.lifecycle.recovery import Recovery
from kvrelay_coordinator.core.placement.load import Budget
from kvrelay_coordinator.core.placement.tickets import Placement

# A prompt is due when it has waited this many times what it would take alone. Every so many chunks go to the shortest.
_DEADLINE_STRETCH, _SHORTEST_EVERY = 2, 4


@dataclass(eq=False)
class Attempt:
    """A request in the slots of one placement."""

    request: Request
    placement: Placement
    recovery: Recovery
    done_tokens: int = 0
    deadline_s: float = 0.0
    # When its client gets the last token so far, and when the worker made that.
    release_s: float = 0.0
    produced_s: float = 0.0
    on_next_token: Callable[[], None] | None = None


class Worker:
    """Repeats a round of its streams and, if they are far enough ahead, a chunk of prompt."""

    def __init__(
        self,
        pace: Pace,
        budget: Budget,
        clock: Clock,
        on_chunk: Callable[[Attempt, int], None],
        on_token: Callable[[Attempt], None],
    ) -> None:
        self.pace, self.cache = pace, Cache()
        self.prefills: list[Attempt] = []
        self.streams: list[Attempt] = []
        # The streams that are moving here. They cannot run ahead, so a chunk has to fit their gap.
        self.arriving: set[Attempt] = set()
        # When all that it has been given to send will have left.
        self.link_free_s = 0.0
        self._budget, self._clock, self._on_chunk, self._on_token = budget, clock, on_chunk, on_token
        self._is_busy, self._n_chunks = False, 0
        self._chores: list[Callable[[], None]] = []

    def add_prefill(self, attempt: Attempt) -> None:
        alone_s = self.pace.prefill_s(attempt.done_tokens, attempt.placement.n_prompt)
        attempt.deadline_s = attempt.request.sample.sent_s + _DEADLINE_STRETCH * alone_s
        self.prefills.append(attempt)
        self.wake()

    def between_steps(self, chore: Callable[[], None]) -> None:
        self._chores.append(chore)
        self.wake()

    def wake(self) -> None:
        while not self._is_busy and self._chores:
            self._chores.pop(0)()
        if not self._is_busy and (self.prefills or self.streams):
            streams, self._is_busy = list(self.streams), True
            self._clock.after(self.pace.round_s(len(streams)), lambda: self._round_ended(streams))

    def _next_chunk(self) -> tuple[Attempt, int, float]:
        """The prompt, its number of tokens, and how far ahead the streams must be."""
        if (self._n_chunks + 1) % _SHORTEST_EVERY:
            attempt = min(self.prefills, key=lambda each: each.deadline_s)
        else:
            attempt = min(self.prefills, key=lambda each: each.placement.n_prompt - each.done_tokens)
        (gap_s, hold_s), start = self._budget, attempt.done_tokens
        streams, hold_s = len(self.streams) + len(self.arriving), 0.0 if self.arriving else hold_s
        rest = attempt.placement.n_prompt - start
        count = min(self.pace.cycle(streams, gap_s, hold_s, start).chunk_tokens, rest)
        room_s = slack_s(gap_s, self.pace.round_s(streams))
        if rest - count < EFFICIENT_CHUNK and self.pace.chunk_s(start, rest) <= room_s + hold_s:
            count = rest
        return attempt, count, min(self.pace.chunk_s(start, count) - room_s, hold_s)

    def _round_ended(self, streams: list[Attempt]) -> None:
        now_s, round_s = self._clock.now_s, self.pace.round_s(len(streams))
        chunk = self._next_chunk() if self.prefills else None
        spacing_s = round_s + slack_s(self._budget.gap_s, round_s) if chunk and chunk[2] > 0 else 0.0
        for attempt in streams:
            if attempt in self.streams:
                attempt.release_s = min(max(attempt.release_s + spacing_s, now_s), now_s + self._budget.hold_s)
                self._on_token(attempt)
        if chunk and all(each.release_s - now_s >= chunk[2] - 1e-9 for each in self.streams):
            attempt, count, _ = chunk
            self._n_chunks += 1
            self._clock.after(self.pace.chunk_s(attempt.done_tokens, count), lambda: self._chunk_ended(attempt, count))
        else:
            self._rest()

    def _chunk_ended(self, attempt: Attempt, count: int) -> None:
        if attempt in self.prefills:
            attempt.done_tokens += count
            if attempt.done_tokens == attempt.placement.n_prompt:
                self.prefills.remove(attempt)
            self._on_chunk(attempt, count)
        self._rest()

    def _rest(self) -> None:
        self._is_busy = False
        self.wake()
