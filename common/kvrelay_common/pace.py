"""How long a worker's steps take. The worker measures it and sizes its chunks by it, and the planner predicts by it."""

from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.v1 import worker_pb2 as wpb

# From this size on llama.cpp's CPU back end uses a faster attention kernel, which takes this many tokens at a time.
EFFICIENT_CHUNK = 64
TILE_TOKENS = EFFICIENT_CHUNK  # the name that engine/ still uses
# The rest of a gap budget is left for the network and for steps that run late.
_USABLE_GAP = 0.78


class Line(NamedTuple):
    """The time of one token, by how many tokens come before it."""

    base_s: float
    slope_s: float = 0.0

    def at(self, depth: float) -> float:
        return self.base_s + self.slope_s * depth


@dataclass(frozen=True)
class Pace:
    # A prompt token, in an efficient chunk and in a smaller one.
    large: Line
    small: Line
    # A token for one stream, and what each further stream adds.
    step_s: float
    stream_s: float
    state_token_bytes: int = 0
    checkpoint_bytes: int = 0

    @classmethod
    def from_proto(cls, pace: wpb.Pace) -> "Pace":
        large, small = Line(pace.large_base_s, pace.large_slope_s), Line(pace.small_base_s, pace.small_slope_s)
        return cls(large, small, pace.step_s, pace.stream_s, pace.state_token_bytes, pace.checkpoint_bytes)

    def to_proto(self) -> wpb.Pace:
        return wpb.Pace(
            large_base_s=self.large.base_s,
            large_slope_s=self.large.slope_s,
            small_base_s=self.small.base_s,
            small_slope_s=self.small.slope_s,
            step_s=self.step_s,
            stream_s=self.stream_s,
            state_token_bytes=self.state_token_bytes,
            checkpoint_bytes=self.checkpoint_bytes,
        )

    def prefill_s(self, start: int, end: int) -> float:
        """With nothing else to do."""
        return (end - start) * self.large.at((start + end) / 2)

    def chunk_s(self, start: int, count: int) -> float:
        return count * (self.large if count >= EFFICIENT_CHUNK else self.small).at(start + count / 2)

    def round_s(self, streams: int) -> float:
        """One token for each stream."""
        return self.step_s + (streams - 1) * self.stream_s if streams else 0.0

    def state_bytes(self, n_tokens: int) -> int:
        return n_tokens * self.state_token_bytes + self.checkpoint_bytes

    def chunk_within(self, room_s: float, start: int, most: int) -> int:
        """The most tokens that fit in the time; at least one."""
        if most >= EFFICIENT_CHUNK and self.chunk_s(start, most) <= room_s:
            return most
        for count in range(most - most % EFFICIENT_CHUNK, 0, -EFFICIENT_CHUNK):
            if self.chunk_s(start, count) <= room_s:
                return count
        return max(
            min(int(room_s / max(self.small.at(start + EFFICIENT_CHUNK / 2), 1e-9)), most, EFFICIENT_CHUNK - 1), 1
        )

    def slowdown(self, streams: int, gap_s: float, start: int, end: int) -> float:
        """How many times longer a prefill takes beside running streams, judged at two depths."""
        if not streams:
            return 1.0
        round_s, factor = self.round_s(streams), 0.0
        for depth in ((3 * start + end) // 4, (start + 3 * end) // 4):
            count = self.chunk_within(slack_s(gap_s, round_s), depth, 4 * EFFICIENT_CHUNK)
            factor += (self.chunk_s(depth, count) + round_s) / max(self.prefill_s(depth, depth + count), 1e-9) / 2
        return factor


def slack_s(gap_s: float, round_s: float) -> float:
    """The time for a chunk between two rounds of tokens. Where a round alone breaks the budget, they share equally."""
    slack = _USABLE_GAP * gap_s - round_s
    return slack if slack > 0 else round_s
