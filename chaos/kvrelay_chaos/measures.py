"""Figures from a history that inform and do not judge: the pause after each kind of fault, and memory over time."""

import bisect
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay_chaos.history import Fault, Memory

# A silence is put down to a fault if it starts this close to the blow, and lasts beyond it.
_BEFORE_S, _AFTER_S = 0.25, 0.5
_WARM_UP_SHARE = 0.25


class Silence(NamedTuple):
    start_s: float
    end_s: float
    # Those that served its stream.
    workers: Sequence[str]


@dataclass(frozen=True)
class Pauses:
    """One kind of fault. A fault's pause is the longest silence of any stream that began with it."""

    tried: int
    landed: int
    # The landed faults after which a stream fell silent. The two figures are over these.
    paused: int
    median_s: float | None
    max_s: float | None


@dataclass(frozen=True)
class Footprint:
    """One server's resident memory. All but the peak describe its longest-lived process."""

    peak_bytes: int
    life_s: float
    # After the first quarter of that life, and at its end.
    warm_bytes: int
    last_bytes: int


def pauses(faults: Sequence[Fault], silences: Sequence[Silence]) -> dict[str, Pauses]:
    ordered = sorted(silences)
    starts = [silence.start_s for silence in ordered]

    def pause_s(fault: Fault) -> float:
        at_s = fault.start_s
        near = ordered[bisect.bisect_left(starts, at_s - _BEFORE_S) : bisect.bisect_right(starts, at_s + _AFTER_S)]
        hit = [silence for silence in near if not fault.disabled or set(silence.workers) & set(fault.disabled)]
        return max((silence.end_s - silence.start_s for silence in hit if silence.end_s > at_s), default=0.0)

    result = {}
    for kind in sorted({fault.kind for fault in faults}):
        tried = [fault for fault in faults if fault.kind == kind]
        landed = [pause_s(fault) for fault in tried if fault.landed]
        felt = [seconds for seconds in landed if seconds]
        figures = (round(statistics.median(felt), 3), round(max(felt), 3)) if felt else (None, None)
        result[kind] = Pauses(len(tried), len(landed), len(felt), *figures)
    return result


def footprints(samples: Sequence[Memory]) -> dict[str, Footprint]:
    lives: dict[str, dict[int, list[Memory]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        lives[sample.node][sample.pid].append(sample)
    result = {}
    for node, by_pid in sorted(lives.items()):
        life = max(by_pid.values(), key=len)
        result[node] = Footprint(
            peak_bytes=max(sample.rss_bytes for one in by_pid.values() for sample in one),
            life_s=round(life[-1].at_s - life[0].at_s, 1),
            warm_bytes=life[int(len(life) * _WARM_UP_SHARE)].rss_bytes,
            last_bytes=life[-1].rss_bytes,
        )
    return result
