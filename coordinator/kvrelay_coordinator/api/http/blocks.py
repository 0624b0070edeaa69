"""One choice as a row of blocks, each of which opens, grows and closes: how Messages and Responses see an answer."""

import dataclasses
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

from kvrelay import _responses
from kvrelay.types import Choice, Delta
from kvrelay_coordinator.api.http.shapes import Json
from kvrelay_coordinator.requests.relay import Generation

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    # Of a call: its arguments.
    text: str = ""
    # The answer ran out of tokens inside it.
    cut_off: bool = False


class Teller(Protocol):
    """Gives the events for each change."""

    def opened(self, block: Block) -> Iterator[Json]: ...

    def grew(self, block: Block, piece: str) -> Iterator[Json]: ...

    def closed(self, block: Block) -> Iterator[Json]: ...


class Blocks:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self.prompt_tokens = generation.started.prompt_tokens[0]
        self.choice = Choice(0)
        self.blocks: list[Block] = []

    async def told_by(self, teller: Teller) -> AsyncGenerator[list[Json], None]:
        async for response in self._generation:
            delta = _responses.delta(response.delta)
            self.choice.add(delta)
            if events := list(self._changes(delta, teller)):
                yield events

    async def finish(self, teller: Teller) -> None:
        async for _ in self.told_by(teller):
            pass

    def _changes(self, delta: Delta, teller: Teller) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._add(teller, "reasoning", delta.reasoning)
        if delta.text:
            yield from self._add(teller, "text", delta.text)
        for call in delta.tool_calls:
            yield from self._add(teller, "call", call.arguments, call.id, call.name)
        if delta.finish_reason and self.blocks:
            self.blocks[-1].cut_off = delta.finish_reason == "length"
            yield from teller.closed(self.blocks[-1])

    def _add(self, teller: Teller, kind: Kind, piece: str, call_id: str = "", name: str = "") -> Iterator[Json]:
        if call_id or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from teller.closed(self.blocks[-1])
            self.blocks.append(Block(kind, len(self.blocks), call_id, name))
            yield from teller.opened(self.blocks[-1])
        if piece:
            self.blocks[-1].text += piece
            yield from teller.grew(self.blocks[-1], piece)

    @property
    def cached_tokens(self) -> int:
        return self.choice.trace.cached_tokens if self.choice.trace else 0

    def trace(self) -> Json:
        assert self.choice.trace
        return dataclasses.asdict(self.choice.trace) | {"seed": self._generation.started.seed}
