"""Learns this worker's pace from its own steps. It reads no clock."""

from collections import Counter

from kvrelay_common.pace import EFFICIENT_CHUNK, Line, Pace

_SMOOTHING = 0.15
# Until depths this far apart have been seen, the slope stays near its first guess.
_SLOPE_PRIOR_TOKENS = 100
# One step that the operating system held up says little about the next. Each further one in a row may say more.
_MAX_SURPRISE = 1.5
# In a smaller chunk, reading the weights once outweighs the tokens.
_MIN_SAMPLE_TOKENS = 8
_ROUNDS_BETWEEN_TRIALS = 256


class _Fit:
    """A line through recent samples, by least squares."""

    def __init__(self, token_s: float, doubling_tokens: int, depth: float = 0.0) -> None:
        self._guess = token_s / (doubling_tokens + depth)
        self._depth, self._seconds, self._variance, self._covariance = depth, token_s, 0.0, 0.0
        self._surprise = _MAX_SURPRISE
        self.line = Line(token_s - self._guess * depth, self._guess)

    def add(self, depth: float, token_s: float) -> None:
        credible_s = self._surprise * self.line.at(depth)
        self._surprise = self._surprise * _MAX_SURPRISE if token_s > credible_s else _MAX_SURPRISE
        run, rise = depth - self._depth, min(token_s, credible_s) - self._seconds
        self._depth += _SMOOTHING * run
        self._seconds += _SMOOTHING * rise
        self._variance = (1 - _SMOOTHING) * (self._variance + _SMOOTHING * run * run)
        self._covariance = (1 - _SMOOTHING) * (self._covariance + _SMOOTHING * run * rise)
        prior = _SLOPE_PRIOR_TOKENS**2
        slope = (self._covariance + prior * self._guess) / (self._variance + prior)
        slope = min(max(slope, 0.0), self._seconds / (self._depth + 1))
        self.line = Line(self._seconds - slope * self._depth, slope)


class PaceMeter:
    def __init__(self, prompt_token_s: float, step_s: float, state_token_bytes: int, checkpoint_bytes: int) -> None:
        self._large, self._small = _Fit(prompt_token_s, 4000), _Fit(1.2 * prompt_token_s, 700)
        self._sizes = state_token_bytes, checkpoint_bytes
        # Seconds per token, by how many streams share the batch.
        self._batches = {1: _Fit(step_s, 2000)}
        self._rounds_unbatched: Counter[int] = Counter()
        self._depth = 0.0
        # How much longer than predicted the chunks beside streams take. It rises faster than it falls.
        self.lateness = 1.0

    def chunk_took(self, start: int, count: int, seconds: float, *, beside_streams: bool) -> None:
        if count < _MIN_SAMPLE_TOKENS:
            return
        fit, depth = self._large if count >= EFFICIENT_CHUNK else self._small, start + count / 2
        if beside_streams:
            ratio = min(seconds / (count * fit.line.at(depth)), _MAX_SURPRISE)
            self.lateness += (0.3 if ratio > self.lateness else 0.05) * (ratio - self.lateness)
        else:
            self._depth = start + count  # where its next stream would run
        fit.add(depth, seconds / count)

    def batch_took(self, streams: int, depth: float, seconds: float) -> None:
        self._depth = depth
        self._batches.setdefault(streams, _Fit(seconds / streams, 2000, depth)).add(depth, seconds / streams)

    def should_batch(self, streams: int, depth: float) -> bool:
        """On a CPU, a few streams can be faster one by one: llama.cpp has a kernel of its own for a single token."""
        batch = self._batches.get(streams)
        if batch is None or batch.line.at(depth) <= self._batches[1].line.at(depth):
            return True
        self._rounds_unbatched[streams] += 1
        return self._rounds_unbatched[streams] % _ROUNDS_BETWEEN_TRIALS == 0

    def snapshot(self) -> Pace:
        """Any thread may ask."""
        step_s, most = self._batches[1].line.at(self._depth), max(list(self._batches))
        round_s = most * min(self._batches[most].line.at(self._depth), step_s)
        stream_s = max(round_s - step_s, 0) / (most - 1) if most > 1 else step_s
        return Pace(self._large.line, self._small.line, step_s, stream_s, *self._sizes)
