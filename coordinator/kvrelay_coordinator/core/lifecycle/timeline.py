"""Where a request's time goes. It is in exactly one phase at any moment, so its phases add up to its total."""

import copy
from collections import deque
from typing import Literal, NamedTuple, get_args

# "tokenize" includes reading the request. "queue" is any wait for a worker or a slot.
PhaseName = Literal["tokenize", "queue", "prefill", "transfer", "decode"]
PHASES: tuple[PhaseName, ...] = get_args(PhaseName)

_MAX_SPANS = 64


class Span(NamedTuple):
    phase: PhaseName
    worker: str
    start_s: float
    end_s: float


class Timeline:
    """Keeps the time spent in each phase over all attempts, and the latest spans."""

    def __init__(self, started_s: float) -> None:
        self.started_s = self._since_s = started_s
        self.phase: PhaseName = "tokenize"
        self._worker = ""
        self._spent_s = dict.fromkeys(PHASES, 0.0)
        self._spans: deque[Span] = deque(maxlen=_MAX_SPANS)

    def enter(self, phase: PhaseName, worker: str, now_s: float) -> None:
        if (phase, worker) != (self.phase, self._worker):
            self._spans.append(Span(self.phase, self._worker, self._since_s, now_s))
            self._spent_s[self.phase] += now_s - self._since_s
            self.phase, self._worker, self._since_s = phase, worker, now_s

    def fork(self) -> "Timeline":
        """A timeline with the same past, for one of the request's jobs."""
        other = copy.copy(self)
        other._spent_s, other._spans = self._spent_s.copy(), self._spans.copy()
        return other

    def spans(self, until_s: float) -> list[Span]:
        return [*self._spans, Span(self.phase, self._worker, self._since_s, until_s)]

    def spent_ms(self, until_s: float) -> dict[str, float]:
        """By the names that a trace gives the phases' times. The phase under way counts too."""
        spent_s = self._spent_s | {self.phase: self._spent_s[self.phase] + until_s - self._since_s}
        return {f"{phase}_ms": seconds * 1000 for phase, seconds in spent_s.items()}
