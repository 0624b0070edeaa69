"""One choice as a row of blocks, each of which opens, grows and closes: how Messages and Responses see an answer."""

from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import traces
from kvrelay_coordinator.api.http.fields import Json
from kvrelay_coordinator.api.http.timings import Stopwatch
from kvrelay_coordinator.requests.relay import Generation

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """A run of reasoning, a run of text, or one tool call."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    # The answer ran out of tokens inside it.
    cut_off: bool = False

    @property
    def text(self) -> str:
        """All that it holds so far. For a call, that is its arguments."""
        return "".join(self.pieces)


class Teller(Protocol):
    """Gives the events for each change."""

    def progressed(self, report: Json) -> Iterator[Json]: ...

    def opened(self, block: Block) -> Iterator[Json]: ...

    def grew(self, block: Block, piece: str) -> Iterator[Json]: ...

    def closed(self, block: Block) -> Iterator[Json]: ...


class Blocks:
    """Reads a generation of one choice into blocks, and counts its tokens."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self.watch, self.reasoning_tokens = Stopwatch(self.prompt_tokens), 0
        # Once the answer has ended, this has the reason and the trace.
        self.last = pb.Delta()
        self.blocks: list[Block] = []

    async def told_by(self, teller: Teller) -> AsyncGenerator[list[Json], None]:
        """Gives the events of each delta."""
        async for response in self._generation:
            if response.HasField("progress"):
                if events := list(teller.progressed(self.watch.progress(response.progress))):
                    yield events
                continue
            self.last = delta = response.delta
            self.watch.n_tokens += len(delta.tokens)
            self.reasoning_tokens += delta.reasoning_tokens
            if events := list(self._changes(delta, teller)):
                yield events

    async def finish(self, teller: Teller) -> None:
        """Reads to the end, and drops the events."""
        async for _ in self.told_by(teller):
            pass

    def _changes(self, delta: pb.Delta, teller: Teller) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._add(teller, "reasoning", delta.reasoning)
        if delta.text:
            yield from self._add(teller, "text", delta.text)
        for call in delta.tool_calls:
            yield from self._add(teller, "call", call.arguments, call.id, call.name)
        if delta.finish_reason and self.blocks:
            self.blocks[-1].cut_off = delta.finish_reason == pb.FINISH_REASON_LENGTH
            yield from teller.closed(self.blocks[-1])

    def _add(self, teller: Teller, kind: Kind, piece: str, call_id: str = "", name: str = "") -> Iterator[Json]:
        if call_id or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from teller.closed(self.blocks[-1])
            self.blocks.append(Block(kind, len(self.blocks), call_id, name))
            yield from teller.opened(self.blocks[-1])
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield from teller.grew(self.blocks[-1], piece)

    @property
    def prompt_tokens(self) -> int:
        return self._generation.started.prompt_tokens[0]

    @property
    def cached_tokens(self) -> int:
        return self.last.trace.cached_tokens

    @property
    def n_tokens(self) -> int:
        return self.watch.n_tokens

    def trace(self) -> Json:
        return traces.describe(self._generation.started, [self.last.trace])
