"""Where a sequence of tokens can be cut, and at which position each cut lies.

An image enters a prompt as one or more tiles, each a run of negative ids with one id for each cell. The ids are drawn
from a hash of the image, so whatever compares or hashes tokens does the same for images. Their two low bits say whether
the cell takes up a position and whether it ends its tile. A tile is never cut: with M-RoPE its cells share a position.
"""

from collections.abc import Sequence
from typing import NewType

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
# Where a token sits for the model. For text it equals the count of tokens before it, but it is not that count.
Position = NewType("Position", int)

_LAST, _ADVANCES = 1, 2


def tile_tokens(identity: bytes, n_cells: int, n_positions: int) -> Tokens:
    tokens: Tokens = np.frombuffer(blake3(identity).digest(4 * n_cells), "<i4").astype(np.int32)
    tokens &= ~(_LAST | _ADVANCES)
    tokens |= -1 << 31
    tokens[:n_positions] |= _ADVANCES
    tokens[-1] |= _LAST
    return tokens


class Cuts:
    """All counts are of leading tokens. Beyond the tokens given, it takes the sequence to go on as text."""

    def __init__(self, tokens: Tokens | Sequence[int]) -> None:
        tokens = np.asarray(tokens, np.int32)
        self._cells = np.flatnonzero(tokens < 0)
        flags = tokens[self._cells]
        self._inner = self._cells[flags & _LAST == 0] + 1
        self._stationary = self._cells[flags & _ADVANCES == 0]
        # Of each run of inner counts, the first and the last.
        breaks = np.flatnonzero(np.diff(self._inner) > 1)
        self._firsts = np.concatenate([self._inner[:1], self._inner[breaks + 1]])
        self._lasts = np.concatenate([self._inner[breaks], self._inner[-1:]])

    def _tile_around(self, n_tokens: int) -> tuple[int, int]:
        index = int(self._lasts.searchsorted(n_tokens)) if len(self._lasts) else 0
        if index < len(self._lasts) and self._firsts[index] <= n_tokens:
            return int(self._firsts[index]) - 1, int(self._lasts[index]) + 1
        return n_tokens, n_tokens

    def floor(self, n_tokens: int) -> int:
        return self._tile_around(n_tokens)[0]

    def ceil(self, n_tokens: int) -> int:
        return self._tile_around(n_tokens)[1]

    def position(self, n_tokens: int) -> Position:
        """The position that follows the last cut at or below `n_tokens`."""
        cut = self.floor(n_tokens)
        return Position(cut - int(self._stationary.searchsorted(cut)) if len(self._stationary) else cut)

    def next_tile(self, n_tokens: int) -> range | None:
        """The first tile that is not wholly among the first `n_tokens`."""
        index = int(self._cells.searchsorted(n_tokens)) if len(self._cells) else 0
        if index == len(self._cells):
            return None
        cell = int(self._cells[index])
        return range(self.floor(cell), self.ceil(cell + 1))

    def tiles(self, n_tokens: int = 0) -> list[range]:
        """From `next_tile` on."""
        found = []
        while tile := self.next_tile(n_tokens):
            found.append(tile)
            n_tokens = tile.stop
        return found

    def borders_tile(self, n_tokens: int) -> bool:
        tile = self.next_tile(max(n_tokens - 1, 0))
        return tile is not None and n_tokens in (tile.start, tile.stop)
