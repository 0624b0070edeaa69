"""The index of one cache tier: sections by prefix, within a byte limit.

Using a section also uses the pages before it, and after it in time. So the least recently used is always a leaf.
"""

import bisect
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_worker.state.sections import CHECKPOINT, PAGE, Header, Kind

SectionId = tuple[Kind, bytes]


def id_of(header: Header) -> SectionId:
    return header.kind, header.key


@dataclass
class _Children:
    ids: set[SectionId] = field(default_factory=set)
    # (tail, key), sorted: the longest shared prefix with any tail is then with one of its two neighbours.
    pages: list[tuple[bytes, bytes]] = field(default_factory=list)
    checkpoint_ends: Counter[int] = field(default_factory=Counter)


def _shared_tokens(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other)) // 4
    differ = np.frombuffer(one, np.int32, count) != np.frombuffer(other, np.int32, count)
    return int(differ.argmax()) if differ.any() else count


class Tree:
    """The headers of one tier. Each hangs from the page before it, and goes when that page goes."""

    def __init__(self, limit_bytes: int, overhead_bytes: int) -> None:
        """`overhead_bytes` is what a section costs beyond its data and tokens."""
        self.limit_bytes, self.used_bytes = limit_bytes, 0
        self._overhead_bytes = overhead_bytes
        self._headers: OrderedDict[SectionId, Header] = OrderedDict()
        self._children: dict[bytes, _Children] = {}

    def cost(self, header: Header) -> int:
        return header.length + len(header.tail) + self._overhead_bytes

    def get(self, kind: Kind, key: bytes) -> Header | None:
        return self._headers.get((kind, key))

    def headers(self) -> list[Header]:
        return list(self._headers.values())

    def reaches(self, parent: bytes, n_tokens: int) -> bool:
        """Whether the pages before a section that ends at `n_tokens` are here, so that it could be added."""
        return self.limit_bytes > 0 and (n_tokens <= PAGE_TOKENS or (PAGE, parent) in self._headers)

    def closest_page(self, parent: bytes, tail: bytes) -> tuple[int, Header | None]:
        """The page after `parent` that shares the most leading tokens with `tail`, and how many."""
        pages = self._children[parent].pages if parent in self._children else []
        at = bisect.bisect_left(pages, (tail, b""))
        best: tuple[int, Header | None] = (0, None)
        for other, key in reversed(pages[max(at - 1, 0) : at + 1]):
            if (shared := _shared_tokens(tail, other)) > best[0]:
                best = (shared, self._headers[PAGE, key])
        return best

    def checkpoint_ends(self, parent: bytes) -> list[int]:
        return list(self._children[parent].checkpoint_ends) if parent in self._children else []

    def touch(self, header: Header) -> None:
        """Marks the section as used, and then the pages before it."""
        current = self._headers.get(id_of(header))
        while current:
            self._headers.move_to_end(id_of(current))
            current = self._headers.get((PAGE, current.parent))

    def add(self, header: Header, *, touch: bool = True) -> None:
        """Adds a section, in place of any with the same id. Call `shrink` afterwards."""
        if old := self._headers.get(id_of(header)):
            self._unlink(old)
        self._headers[id_of(header)] = header
        self.used_bytes += self.cost(header)
        siblings = self._children.setdefault(header.parent, _Children())
        siblings.ids.add(id_of(header))
        if header.kind == PAGE:
            bisect.insort(siblings.pages, (header.tail, header.key))
        elif header.kind == CHECKPOINT:
            siblings.checkpoint_ends[header.n_tokens] += 1
        if touch:
            self.touch(header)

    def order_by(self, used_at: Mapping[SectionId, int]) -> None:
        """Sets the order of use, in one pass. A page was last used when anything after it was."""
        latest = {section: used_at[section] for section in self._headers}
        for header in sorted(self._headers.values(), key=lambda header: -header.n_tokens):
            if (parent := (PAGE, header.parent)) in latest:
                latest[parent] = max(latest[parent], latest[id_of(header)])
        for section in sorted(latest, key=lambda section: (latest[section], -self._headers[section].n_tokens)):
            self._headers.move_to_end(section)

    def shrink(self, reserved_bytes: int = 0) -> list[Header]:
        """Evicts the least recently used until the rest fits the limit, and returns them."""
        evicted: list[Header] = []
        while self._headers and self.used_bytes + reserved_bytes > self.limit_bytes:
            evicted += self.remove(next(iter(self._headers.values())))
        return evicted

    def remove(self, header: Header) -> list[Header]:
        """Removes the section, if it is here, and everything that hangs from it."""
        removed = [self._headers[id_of(header)]] if id_of(header) in self._headers else []
        for current in removed:
            self._unlink(current)
            if current.kind == PAGE and current.key in self._children:
                removed += [self._headers[child] for child in self._children[current.key].ids]
        return removed

    def _unlink(self, header: Header) -> None:
        del self._headers[id_of(header)]
        self.used_bytes -= self.cost(header)
        siblings = self._children[header.parent]
        siblings.ids.remove(id_of(header))
        if header.kind == PAGE:
            del siblings.pages[bisect.bisect_left(siblings.pages, (header.tail, header.key))]
        elif header.kind == CHECKPOINT:
            siblings.checkpoint_ends -= Counter([header.n_tokens])
        if not siblings.ids:
            del self._children[header.parent]
