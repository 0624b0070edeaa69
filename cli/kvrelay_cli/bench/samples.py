"""What a client saw of each request, and the figures made of that."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

GAP_LIMIT_S = 0.25
FIRST_TOKEN_FACTOR = 3
GOOD_SHARE = 0.9


@dataclass
class Sample:
    sent_s: float
    # When each piece of text came.
    arrivals_s: list[float] = field(default_factory=list)
    tokens: int = 0
    prompt_tokens: int = 0
    text: str = ""

    @property
    def first_token_s(self) -> float:
        return self.arrivals_s[0] - self.sent_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals_s)] or [0.0]


def good_share(samples: Sequence[Sample], first_token_limit_s: float) -> float:
    return sum(s.first_token_s <= first_token_limit_s and max(s.gaps_s) <= GAP_LIMIT_S for s in samples) / len(samples)


def summarize(samples: Sequence[Sample]) -> dict[str, float]:
    first = [sample.first_token_s for sample in samples]
    whole = [sample.arrivals_s[-1] - sample.sent_s for sample in samples]
    gaps = [gap for sample in samples for gap in sample.gaps_s]
    worst = [max(sample.gaps_s) for sample in samples]
    span_s = max(sample.arrivals_s[-1] for sample in samples) - min(sample.sent_s for sample in samples)
    return {
        "tokens_per_s": sum(sample.tokens for sample in samples) / span_s,
        "stream_tokens_per_s": sum(sample.tokens - 1 for sample in samples) / max(sum(gaps), 1e-9),
        "first_token_p50_s": float(np.median(first)),
        "first_token_p99_s": float(np.percentile(first, 99)),
        "end_to_end_p50_s": float(np.median(whole)),
        "end_to_end_p99_s": float(np.percentile(whole, 99)),
        "gap_p50_ms": 1000 * float(np.median(gaps)),
        "gap_p99_ms": 1000 * float(np.percentile(gaps, 99)),
        "request_worst_gap_p50_ms": 1000 * float(np.median(worst)),
        "worst_gap_ms": 1000 * max(worst),
    }


def medians(runs: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: float(np.median([run[name] for run in runs])) for name in runs[0]}
