"""What a client saw of each request, and the figures made of that."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

GAP_LIMIT_S = 0.25
FIRST_TOKEN_FACTOR = 3
GOOD_SHARE = 0.9


@dataclass
class Sample:
    """What a client saw of one request."""

    sent_s: float
    # When each piece of text came.
    arrivals_s: list[float] = field(default_factory=list)
    tokens: int = 0
    prompt_tokens: int = 0
    text: str = ""
    # Where the server tells: the prompt tokens that it found in a cache, and its longest gap before any evening out.
    cached_tokens: int | None = None
    produced_gap_s: float | None = None

    @property
    def first_token_s(self) -> float:
        return self.arrivals_s[0] - self.sent_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals_s)] or [0.0]

    def is_good(self, first_token_limit_s: float) -> bool:
        """Whether it counts toward goodput."""
        return self.first_token_s <= first_token_limit_s and max(self.gaps_s) <= GAP_LIMIT_S


def good_share(samples: Sequence[Sample], first_token_limit_s: float) -> float:
    """The share of the requests that count toward goodput."""
    return sum(sample.is_good(first_token_limit_s) for sample in samples) / len(samples)


def _busy_s(samples: Sequence[Sample]) -> float:
    """The time during which at least one request was under way."""
    total_s, covered_s = 0.0, -math.inf
    for start_s, end_s in sorted((sample.sent_s, sample.arrivals_s[-1]) for sample in samples):
        total_s += max(end_s - max(start_s, covered_s), 0.0)
        covered_s = max(covered_s, end_s)
    return total_s


def summarize(samples: Sequence[Sample]) -> dict[str, float]:
    """The figures of one run. Gaps are as the client saw them, unless their name says `produced`."""
    first = [sample.first_token_s for sample in samples]
    whole = [sample.arrivals_s[-1] - sample.sent_s for sample in samples]
    gaps = [gap for sample in samples for gap in sample.gaps_s]
    worst = [max(sample.gaps_s) for sample in samples]
    figures = {
        "tokens_per_s": sum(sample.tokens for sample in samples) / _busy_s(samples),
        "stream_tokens_per_s": sum(sample.tokens - 1 for sample in samples) / max(sum(gaps), 1e-9),
        "first_token_p50_s": float(np.median(first)),
        "first_token_p90_s": float(np.percentile(first, 90)),
        "first_token_p99_s": float(np.percentile(first, 99)),
        "end_to_end_p50_s": float(np.median(whole)),
        "end_to_end_p99_s": float(np.percentile(whole, 99)),
        "gap_p50_ms": 1000 * float(np.median(gaps)),
        "gap_p99_ms": 1000 * float(np.percentile(gaps, 99)),
        "request_worst_gap_p50_ms": 1000 * float(np.median(worst)),
        "worst_gap_ms": 1000 * max(worst),
    }
    if produced := [sample.produced_gap_s for sample in samples if sample.produced_gap_s is not None]:
        figures["worst_produced_gap_ms"] = 1000 * max(produced)
    if cached := [sample.cached_tokens for sample in samples if sample.cached_tokens is not None]:
        figures["cached_share"] = sum(cached) / max(sum(sample.prompt_tokens for sample in samples), 1)
    return figures


def medians(runs: Sequence[dict[str, float]]) -> dict[str, float]:
    """Each figure's median, over the runs that have it."""
    return {name: float(np.median([run[name] for run in runs if name in run])) for name in runs[0]}
