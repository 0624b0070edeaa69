"""Learns this worker's pace from its own steps. It reads no clock."""

from dataclasses import dataclass
from typing import NamedTuple

from kvrelay_common.pace import EFFICIENT_CHUNK, Line, Pace

_SMOOTHING = 0.15
# Until depths this far apart have been seen, the slope stays near its first guess.
_SLOPE_PRIOR_TOKENS = 100
# One step that the operating system held up says little about the next. Each further one in a row may say more.
_MAX_SURPRISE = 1.5
# In a smaller chunk, the pass outweighs the tokens.
_MIN_SAMPLE_TOKENS = 8
# A size of batch is judged by the best of this many first tries, and if it is slow it is tried again ever more rarely.
_FIRST_TRIES = 3
_FIRST_ROUNDS_BETWEEN_TRIALS, _MOST_ROUNDS_BETWEEN_TRIALS = 8, 256
# A batch also saves messages, so it is kept unless it is this much slower.
_BATCH_PREFERENCE = 1.05
# At what depth a token first seems likely to take twice as long.
_LARGE_DOUBLING_TOKENS, _SMALL_DOUBLING_TOKENS, _STREAM_DOUBLING_TOKENS = 4000, 700, 2000


class FirstTimes(NamedTuple):
    """What a worker measured of itself before it served, at no depth."""

    step_s: float
    prompt_token_s: float
    pass_s: float = 0.0
    pass_tokens: int = 256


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


@dataclass
class _BatchSize:
    """The time for each token of a batch of so many streams."""

    fit: _Fit
    samples: int = 0
    rounds_unbatched: int = 0
    rounds_between_trials: int = _FIRST_ROUNDS_BETWEEN_TRIALS

    def add(self, depth: float, token_s: float) -> None:
        """Takes a sample. An accident only ever makes a batch slower, so a much faster one overrules the past."""
        self.samples += 1
        margin = 1 if self.samples <= _FIRST_TRIES else _MAX_SURPRISE
        if token_s * margin < self.fit.line.at(depth):
            self.fit = _Fit(token_s, _STREAM_DOUBLING_TOKENS, depth)
        else:
            self.fit.add(depth, token_s)

    def is_due_a_trial(self) -> bool:
        self.rounds_unbatched += 1
        if self.rounds_unbatched < self.rounds_between_trials:
            return False
        self.rounds_unbatched = 0
        self.rounds_between_trials = min(2 * self.rounds_between_trials, _MOST_ROUNDS_BETWEEN_TRIALS)
        return True


class PaceMeter:
    """Keeps a Pace up to date. The engine thread tells it what each step took."""

    def __init__(self, first: FirstTimes, state_token_bytes: int, checkpoint_bytes: int) -> None:
        self._large = _Fit(first.prompt_token_s, _LARGE_DOUBLING_TOKENS)
        self._small = _Fit(1.2 * first.prompt_token_s, _SMALL_DOUBLING_TOKENS)
        self._pass_s, self._pass_tokens = first.pass_s, first.pass_tokens
        self._sizes = state_token_bytes, checkpoint_bytes
        # By how many streams share the batch.
        self._batches = {1: _BatchSize(_Fit(first.step_s, _STREAM_DOUBLING_TOKENS))}
        self._depth = 0.0
        # What the chores between two rounds have lately taken.
        self._chores_s = 0.0
        # How much longer than predicted the chunks beside streams take. It rises faster than it falls.
        self.lateness = 1.0

    def chunk_took(self, start: int, count: int, seconds: float, *, beside_streams: bool) -> None:
        """The pass and the tokens each learn by their share of the time, so that different sizes tell them apart."""
        if count < _MIN_SAMPLE_TOKENS:
            return
        pace = self.snapshot()
        predicted_s = pace.chunk_s(start, count)
        ratio, pass_share = min(seconds / predicted_s, _MAX_SURPRISE), pace.passes_s(count) / predicted_s
        if beside_streams:
            self.lateness += (0.3 if ratio > self.lateness else 0.05) * (ratio - self.lateness)
        else:
            self._depth = start + count  # where its next stream would run
        if count >= EFFICIENT_CHUNK:
            self._pass_s *= 1 + _SMOOTHING * (ratio - 1) * pass_share
        fit = self._large if count >= EFFICIENT_CHUNK else self._small
        depth = start + count / 2
        fit.add(depth, fit.line.at(depth) * (1 + (seconds / predicted_s - 1) * (1 - pass_share)))

    def batch_took(self, streams: int, depth: float, seconds: float) -> None:
        self._depth = depth
        if streams == 1:  # on a busy host a short step is often lucky, so it overrules nothing
            self._batches[1].fit.add(depth, seconds)
            return
        if streams not in self._batches:
            self._batches[streams] = _BatchSize(_Fit(seconds / streams, _STREAM_DOUBLING_TOKENS, depth))
        self._batches[streams].add(depth, seconds / streams)

    def chores_took(self, seconds: float) -> None:
        self._chores_s += _SMOOTHING * (seconds - self._chores_s)

    def should_batch(self, streams: int, depth: float) -> bool:
        """False if so many streams have been faster one by one, as on a CPU, which has a kernel for a single token."""
        batch = self._batches.get(streams)
        if batch is None or batch.samples < _FIRST_TRIES:
            return True
        alone_s = self._batches[1].fit.line.at(depth)
        return batch.fit.line.at(depth) <= _BATCH_PREFERENCE * alone_s or batch.is_due_a_trial()

    def snapshot(self) -> Pace:
        """The pace as it now stands. Any thread may ask."""
        step_s, most = self._batches[1].fit.line.at(self._depth), max(list(self._batches))
        round_s = most * min(self._batches[most].fit.line.at(self._depth), step_s)
        stream_s = max(round_s - step_s, 0) / (most - 1) if most > 1 else step_s
        lines = self._large.line, self._small.line
        return Pace(*lines, step_s + self._chores_s, stream_s, *self._sizes, self._pass_s, self._pass_tokens)
