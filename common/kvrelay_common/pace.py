"""How long a worker's steps take, and how it shares its time between streams and prompts.

The worker measures its pace and schedules by it. Placement and the simulator predict by the same rules.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.v1 import worker_pb2 as wpb

# From this size on llama.cpp's CPU back end uses a faster attention kernel, which takes this many tokens at a time.
EFFICIENT_CHUNK = 64
# The rest of a gap budget is left for the network and for steps that run late.
_USABLE_GAP = 0.78
# In an efficient chunk, the tokens take this many times as long as the pass.
_TOKENS_OVER_PASS = 3
_DEFAULT_PASS_TOKENS = 256
_TINY_S = 1e-9


class Line(NamedTuple):
    """The time of one token, by how many tokens come before it."""

    base_s: float
    slope_s: float = 0.0

    def at(self, depth: float) -> float:
        return self.base_s + self.slope_s * depth


class Cycle(NamedTuple):
    """How a prompt goes on beside streams: a chunk of so many tokens after every so many rounds, on average."""

    chunk_tokens: int
    rounds: float


@dataclass(frozen=True)
class Pace:
    """One worker's times, and the size of its state."""

    # A prompt token, in a chunk of at least EFFICIENT_CHUNK and in a smaller one.
    large: Line
    small: Line
    # A token for one stream, and what each further stream adds.
    step_s: float
    stream_s: float
    state_token_bytes: int = 0
    checkpoint_bytes: int = 0
    # What a pass through the model costs beside its tokens, and the most tokens that it takes.
    pass_s: float = 0.0
    pass_tokens: int = _DEFAULT_PASS_TOKENS

    @classmethod
    def from_proto(cls, pace: wpb.Pace) -> "Pace":
        return cls(
            large=Line(pace.large_base_s, pace.large_slope_s),
            small=Line(pace.small_base_s, pace.small_slope_s),
            step_s=pace.step_s,
            stream_s=pace.stream_s,
            state_token_bytes=pace.state_token_bytes,
            checkpoint_bytes=pace.checkpoint_bytes,
            pass_s=pace.pass_s,
            pass_tokens=pace.pass_tokens or _DEFAULT_PASS_TOKENS,
        )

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
            pass_s=self.pass_s,
            pass_tokens=self.pass_tokens,
        )

    def prefill_s(self, start: int, end: int) -> float:
        """The time for these tokens of a prompt, with nothing else to do."""
        return self.passes_s(end - start) + (end - start) * self.large.at((start + end) / 2)

    def passes_s(self, count: int) -> float:
        """The part of a chunk's time that does not grow with each token."""
        if count >= EFFICIENT_CHUNK:
            return math.ceil(count / self.pass_tokens) * self.pass_s
        # A large batch may send weights from RAM to a GPU. A small one reads them where a stream's step does.
        return min(self.pass_s, self.step_s) if count > 0 else 0.0

    def chunk_s(self, start: int, count: int) -> float:
        line = self.large if count >= EFFICIENT_CHUNK else self.small
        return self.passes_s(count) + count * line.at(start + count / 2)

    def round_s(self, streams: int) -> float:
        """The time for one token of each stream."""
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
        fitting = int((room_s - self.passes_s(1)) / max(self.small.at(start + EFFICIENT_CHUNK / 2), _TINY_S))
        return max(min(fitting, most, EFFICIENT_CHUNK - 1), 1)

    def chunk_between_rounds(self, room_s: float, hold_s: float, start: int, most: int) -> int:
        """The tokens of a chunk that has `room_s`, or up to `hold_s` more if it needs that to be efficient.

        Where one pass leaves little of that time, the tokens get as long as the pass takes, and the streams wait.
        """
        token_s = max(self.large.at(start), _TINY_S)
        efficient = self._in_whole_chunks(_TOKENS_OVER_PASS * self.pass_s / token_s)
        least = min(self.pass_s / token_s, self.pass_tokens)
        return max(
            self.chunk_within(room_s, start, most),
            self.chunk_within(room_s + hold_s, start, min(efficient, most)),
            min(int(least // EFFICIENT_CHUNK) * EFFICIENT_CHUNK if least >= EFFICIENT_CHUNK else 0, most),
        )

    def _in_whole_chunks(self, tokens: float) -> int:
        return max(math.ceil(min(tokens, self.pass_tokens) / EFFICIENT_CHUNK), 1) * EFFICIENT_CHUNK

    def cycle(self, streams: int, gap_s: float, hold_s: float, start: int, most: int | None = None) -> Cycle:
        """How a prompt goes on from token `start`. The streams run ahead by up to `hold_s` to cover each chunk."""
        most = most or self.pass_tokens
        if not streams or not gap_s:
            return Cycle(most, min(streams, 1))
        room_s = slack_s(gap_s, self.round_s(streams))
        count = self.chunk_between_rounds(room_s, hold_s, start, most)
        return Cycle(count, max(min(self.chunk_s(start, count), room_s + hold_s) / room_s, 1))

    def slowdown(self, streams: int, gap_s: float, start: int, end: int, hold_s: float = 0.0) -> float:
        """How many times longer a prefill takes beside running streams, judged at two depths."""
        if not streams:
            return 1.0
        factor = 0.0
        for depth in ((3 * start + end) // 4, (start + 3 * end) // 4):
            count, rounds = self.cycle(streams, gap_s, hold_s, depth)
            alone_s = count * (self.large.at(depth + count / 2) + self.pass_s / self.pass_tokens)
            factor += (self.chunk_s(depth, count) + rounds * self.round_s(streams)) / max(alone_s, _TINY_S) / 2
        return factor


def slack_s(gap_s: float, round_s: float) -> float:
    """The time for prompts between two rounds of tokens.

    As a round nears the budget, prompts keep a growing share, and where it alone breaks the budget they get half.
    """
    return max(_USABLE_GAP * gap_s - round_s, round_s * (min(round_s / gap_s, 1) if gap_s else 1))
