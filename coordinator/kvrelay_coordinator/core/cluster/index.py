"""Which pages one worker has cached, as far as it has told us. A stale entry costs time, never correctness."""

from collections import Counter

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.limits import MAX_INDEXED_PAGES
from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_coordinator.core.cluster.prompt import Keys

# Over the whole fleet: the addresses that hold a whole page, by its key.
Holders = dict[int, set[str]]


class PageIndex:
    """One worker's cached pages. It keeps that worker's entries in the fleet's `holders` up to date."""

    def __init__(self, address: str, holders: Holders) -> None:
        self._address, self._holders = address, holders
        # Oldest first. For a short page, its parent and its length.
        self._pages: dict[int, tuple[int, int] | None] = {}
        self._short_lengths: dict[int, Counter[int]] = {}

    def __len__(self) -> int:
        return len(self._pages)

    def update(self, report: wpb.WatchResponse) -> None:
        for key in report.pages_removed:
            self._remove(key)
        for page in report.pages_added:
            self._remove(page.key)
            self._pages[page.key] = (page.parent, page.short_tokens) if page.short_tokens else None
            if page.short_tokens:
                self._short_lengths.setdefault(page.parent, Counter())[page.short_tokens] += 1
            else:
                self._holders.setdefault(page.key, set()).add(self._address)
        while len(self._pages) > MAX_INDEXED_PAGES:
            self._remove(next(iter(self._pages)))

    def clear(self) -> None:
        for key in list(self._pages):
            self._remove(key)

    def _remove(self, key: int) -> None:
        if self._address in self._holders.get(key, ()):
            self._holders[key].remove(self._address)
            if not self._holders[key]:
                del self._holders[key]
        if short := self._pages.pop(key, None):
            parent, length = short
            lengths = self._short_lengths[parent]
            lengths[length] -= 1
            if not lengths[length]:
                del lengths[length]
            if not lengths:
                del self._short_lengths[parent]

    def cached_tokens(self, keys: Keys) -> int:
        """The length of the longest cached prefix. The worker may find more: a page that differs halfway."""
        whole = 0
        while whole < keys.whole_pages and keys.boundaries[whole + 1] in self._pages:
            whole += 1
        start = whole * PAGE_TOKENS
        for length in sorted(self._short_lengths.get(keys.boundaries[whole], ()), reverse=True):
            if start + length <= keys.n_tokens and keys.short(start + length) in self._pages:
                return start + length
        return start
