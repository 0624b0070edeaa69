"""Finds the longest state that the cached sections can rebuild for a sequence, within what its family allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay_common.pages import PAGE_TOKENS, Chain, page_count
from kvrelay_worker.state.sections import CHECKPOINT, LOGITS, Header, Kind
from kvrelay_worker.state.tree import Tree


@dataclass(frozen=True)
class Reuse:
    """What a worker's model and settings allow a prefill to start from."""

    needs_checkpoint: bool
    # With `exact`, only what a cold run would have computed in the very same batches.
    exact: bool
    windowed: bool


class Hit(NamedTuple):
    """Restoring `headers` in order gives the state of the first `n_tokens`. Pages matched up to `shared_tokens`."""

    headers: list[Header]
    n_tokens: int
    shared_tokens: int


MISS = Hit([], 0, 0)


def find(trees: Sequence[Tree], kind: Kind, key: bytes) -> Header | None:
    return next(filter(None, (tree.get(kind, key) for tree in trees)), None)


def shared_pages(trees: Sequence[Tree], chain: Chain, n_tokens: int) -> Hit:
    """The cached pages that match the first `n_tokens` furthest. The last may part from them halfway."""
    pages: list[Header] = []
    shared = 0
    while shared < n_tokens and shared % PAGE_TOKENS == 0:
        tail = chain.tokens[shared : min(shared + PAGE_TOKENS, n_tokens)].tobytes()
        count, page = max((tree.closest_page(chain.key(shared), tail) for tree in trees), key=lambda found: found[0])
        if page is None:
            break
        pages.append(page)
        shared += count
    return Hit(pages, shared, shared)


def match(trees: Sequence[Tree], chain: Chain, n_tokens: int, reuse: Reuse) -> Hit:
    """The longest state that the trees hold for the first `n_tokens`.

    All of them match only together with their own logits. Otherwise at least one is left to evaluate.
    """
    pages, shared, _ = shared_pages(trees, chain, n_tokens)

    def state_at(end: int, kinds: Sequence[Kind]) -> Hit | None:
        found = [find(trees, kind, chain.key(end)) for kind in kinds]
        if None in found:
            return None
        return Hit([*pages[: page_count(end)], *filter(None, found)], end, shared)

    checkpoint = [CHECKPOINT] if reuse.needs_checkpoint else []
    all_shared = shared == n_tokens and (not reuse.exact or pages[-1].n_tokens == n_tokens)
    if all_shared and (hit := state_at(n_tokens, [*checkpoint, LOGITS])):
        return hit
    # Going on from a restored window rounds differently from a window that was never moved.
    most = 0 if reuse.exact and reuse.windowed else min(shared, n_tokens - 1)
    if reuse.exact and not checkpoint:
        # A cold run starts a batch on the page grid, and after each tile.
        most = max([most - most % PAGE_TOKENS, *(tile.stop for tile in chain.cuts.tiles() if tile.stop <= most)])
    most = chain.cuts.floor(most)
    if not checkpoint:
        return Hit(pages[: page_count(most)], most, shared)
    for page in reversed(pages):
        for end in sorted({end for tree in trees for end in tree.checkpoint_ends(page.parent)}, reverse=True):
            on_grid = not reuse.exact or end % PAGE_TOKENS == 0 or chain.cuts.borders_tile(end)
            if end <= most and on_grid and (hit := state_at(end, checkpoint)):
                return hit
    return Hit([], 0, shared)
