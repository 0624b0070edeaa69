"""Tells a hung engine thread from a slow one, by what steps of that size have taken before. It reads no clock."""

from typing import NamedTuple

_PATIENCE = 10
_HOPELESS_FLOORS = 30
_DECAY = 0.9


class _Step(NamedTuple):
    tokens: int
    context_tokens: int
    seconds: float


class Watchdog:
    """Holds a deadline for whatever the engine thread is doing. Other threads ask whether it has passed."""

    def __init__(self, floor_s: float, token_s: float) -> None:
        """`token_s` is a first, generous measurement of one token."""
        self._floor_s = floor_s
        # By the bit length of the batch size.
        self._slowest = {1: _Step(1, 1, token_s)}
        self._deadline_s: float | None = None

    def limit_s(self, tokens: int, context_tokens: int) -> float:
        known = self._slowest[max(size for size in list(self._slowest) if size <= tokens.bit_length())]
        # Attention grows with the context, but is a small part of a step until the context is long.
        growth = max(tokens / known.tokens, 1) * max(context_tokens / max(known.context_tokens, 2048), 1)
        return max(self._floor_s, _PATIENCE * known.seconds * growth)

    def begin(self, now_s: float, tokens: int = 1, context_tokens: int = 1) -> None:
        self._deadline_s = now_s + self.limit_s(tokens, context_tokens)

    def end(self) -> None:
        self._deadline_s = None

    def measured(self, tokens: int, context_tokens: int, seconds: float) -> None:
        known = self._slowest.get(tokens.bit_length())
        slowest_s = max(seconds, known.seconds * _DECAY) if known else seconds
        self._slowest[tokens.bit_length()] = _Step(tokens, context_tokens, slowest_s)

    def is_stuck(self, now_s: float) -> bool:
        deadline_s = self._deadline_s
        return deadline_s is not None and now_s > deadline_s

    def is_hopeless(self, now_s: float) -> bool:
        return self.is_stuck(now_s - _HOPELESS_FLOORS * self._floor_s)
