"""Measures how long this worker's steps take, for its own choices and for the coordinator's. It reads no clock."""

_SMOOTHING = 0.2


class PaceMeter:
    def __init__(self, token_s: float) -> None:
        self.token_s = token_s

    def prefill_s(self, start: int, end: int) -> float:
        return (end - start) * self.token_s
