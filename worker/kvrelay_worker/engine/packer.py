"""What goes into a section's bytes: the target's state and, where there is a drafter, its state at the same token.

With a drafter, a page or a checkpoint is three parts and then their lengths: the target's, the draft's, and an MTP
head's boundary row. One digest covers them, so they are cached, moved and restored whole or not at all.
"""

import struct
from typing import NamedTuple

import numpy as np

from kvrelay_common.cuts import Cuts
from kvrelay_common.pages import page_start
from kvrelay_worker.engine.context import Blob, space_for
from kvrelay_worker.engine.drafter import Drafter
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.errors import EngineError

_LENGTHS = struct.Struct("<3Q")
_NO_BYTES: Blob = np.empty(0, np.uint8)


class _Parts(NamedTuple):
    target: Blob
    draft: Blob = _NO_BYTES
    row: Blob = _NO_BYTES


class Packer:
    """Packs a slot's state into pages and checkpoints, and unpacks them into a slot."""

    def __init__(self, engine: Engine, drafter: Drafter | None = None) -> None:
        self.engine, self.drafter = engine, drafter
        self._draft = drafter.engine if drafter else None
        self._engines = [engine, *filter(None, [self._draft])]
        self._row_bytes, self._framing_bytes = (drafter.row_bytes, _LENGTHS.size) if drafter else (0, 0)
        self.needs_checkpoint = bool(self._row_bytes) or any(engine.needs_checkpoint for engine in self._engines)

    def state_sizes(self) -> tuple[int, int]:
        """The bytes that each token adds to a handoff, and roughly those that its checkpoint has besides."""
        token_bytes, checkpoint_bytes = map(sum, zip(*(engine.state_sizes() for engine in self._engines), strict=True))
        return token_bytes, checkpoint_bytes + self._row_bytes

    def page_bytes(self, cuts: Cuts, end: int) -> int:
        cells = cuts.floor(end) - cuts.floor(page_start(end))
        return sum(engine.page_bytes(cells) for engine in self._engines) + self._framing_bytes if cells else 0

    def max_checkpoint_bytes(self, n_tokens: int) -> int:
        own = sum(engine.max_checkpoint_bytes(n_tokens) for engine in self._engines if engine.needs_checkpoint)
        return own + self._row_bytes + self._framing_bytes

    def _join(self, parts: _Parts, blob: Blob) -> Blob:
        """Completes `blob`, at whose start the target's part already lies."""
        if not self.drafter:
            return parts.target
        lengths = np.frombuffer(_LENGTHS.pack(*map(len, parts)), np.uint8)
        rest = np.concatenate([parts.draft, parts.row, lengths])
        space_for(len(rest), blob[len(parts.target) :])[:] = rest
        return blob[: len(parts.target) + len(rest)]

    def _split(self, blob: Blob) -> _Parts:
        if not self.drafter:
            return _Parts(blob)
        lengths = _LENGTHS.unpack(blob[-_LENGTHS.size :].tobytes()) if len(blob) >= _LENGTHS.size else ()
        if sum(lengths) + _LENGTHS.size != len(blob):
            raise EngineError("the lengths of its parts do not add up")
        target, draft, row, _ = np.split(blob, np.cumsum(lengths))
        return _Parts(target, draft, row)

    def is_finite(self, blob: Blob, *, checkpoint: bool) -> bool:
        if not len(blob):
            return True
        parts = self._split(blob)
        if len(parts.row) != (self._row_bytes if checkpoint else 0):
            raise EngineError(f"its boundary row has {len(parts.row)} bytes")
        return bool(np.isfinite(np.frombuffer(parts.row.tobytes(), "<f4")).all()) and all(
            engine.is_finite(part, checkpoint=checkpoint) for engine, part in zip(self._engines, parts, strict=False)
        )

    def export_page(self, slot: int, cuts: Cuts, end: int, out: Blob | None = None) -> Blob:
        """The page that ends at token `end`, in a new array or in `out`, which must hold `page_bytes`."""
        blob = space_for(self.page_bytes(cuts, end), out)
        start, end = cuts.floor(page_start(end)), cuts.floor(end)
        if start == end:  # the page lies inside one tile
            return _NO_BYTES
        target = self.engine.export_page(slot, cuts.position(start), cuts.position(end), blob)
        if self.drafter:
            self.drafter.catch_up(slot)
        draft = self._draft.export_page(slot, start, end) if self._draft else _NO_BYTES
        return self._join(_Parts(target, draft), blob)

    def slow_export_s(self, slot: int, cuts: Cuts, end: int) -> float:
        """Roughly what scattered cells would add to the time of `export_page`. Zero with flash attention."""
        start, end = cuts.floor(page_start(end)), cuts.floor(end)
        return self.engine.slow_export_s(slot, cuts.position(start), cuts.position(end))

    def import_page(self, slot: int, blob: Blob, cuts: Cuts, end: int, keep: int) -> None:
        bounds = start, _, keep = cuts.floor(page_start(end)), cuts.floor(end), cuts.floor(keep)
        if start == keep:
            return
        parts = self._split(blob)
        self.engine.import_page(slot, parts.target, *map(cuts.position, bounds))
        if self._draft:
            self._draft.import_page(slot, parts.draft, *bounds)

    def checkpoint_bytes(self, slot: int) -> int:
        """The size of the checkpoint that the slot would give now."""
        if self.drafter:
            self.drafter.catch_up(slot)
        own = sum(engine.checkpoint_bytes(slot) for engine in self._engines if engine.needs_checkpoint)
        return own + self._row_bytes + self._framing_bytes

    def export_checkpoint(self, slot: int, out: Blob | None = None) -> Blob:
        """The slot's checkpoint, in a new array or in `out`, which must hold `checkpoint_bytes`."""
        blob = space_for(self.checkpoint_bytes(slot), out)
        target = self.engine.export_checkpoint(slot, blob) if self.engine.needs_checkpoint else _NO_BYTES
        draft = self._draft.export_checkpoint(slot) if self._draft and self._draft.needs_checkpoint else _NO_BYTES
        return self._join(_Parts(target, draft, self.drafter.export_row(slot) if self.drafter else _NO_BYTES), blob)

    def import_checkpoint(self, slot: int, blob: Blob) -> None:
        for engine, part in zip(self._engines, self._split(blob), strict=False):
            if engine.needs_checkpoint:
                engine.import_checkpoint(slot, part)

    def seal(self, slot: int, cuts: Cuts, n_tokens: int, checkpoint: Blob | None) -> None:
        """Raises unless the engines' own accounts are those of `n_tokens` tokens."""
        read_back, expected = self.engine.next_pos(slot), cuts.position(n_tokens)
        # The engine knows only the highest position in use, and a tile may take up more than it uses.
        if not cuts.position(n_tokens - 1) < read_back <= expected:
            raise EngineError(f"the engine reads next position {read_back} after {n_tokens} tokens, not {expected}")
        if self._draft and (read_back := self._draft.next_pos(slot)) != n_tokens:
            raise EngineError(f"the drafter reads next position {read_back} after {n_tokens} tokens")
        if not all(engine.holds_cells(slot, n_tokens) for engine in self._engines):
            raise EngineError(f"the engine does not hold a cell for each of {n_tokens} tokens")
        if self.drafter:
            self.drafter.restored(slot, n_tokens, _NO_BYTES if checkpoint is None else self._split(checkpoint).row)

    def clear(self, slot: int) -> bool:
        """Returns whether the slot is now provably empty."""
        return self.engine.clear(slot) & (self.drafter is None or self.drafter.clear(slot))

    def scrub(self, slot: int) -> None:
        for engine in self._engines:
            engine.scrub(slot)

    def rebuild(self, slot: int) -> None:
        if self.drafter:
            self.drafter.context.close()  # a head's context points into the target's
        self.engine.rebuild(slot)
        if self.drafter:
            self.drafter.context.rebuild()
