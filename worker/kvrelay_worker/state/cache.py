"""The worker's store of sections, in RAM and on disk, each bounded in bytes. Any thread may call it.

State from a peer is staged: it counts toward the RAM limit, but serves nobody until it has been verified.
"""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto

from kvrelay_common.faults import Fault, Reason
from kvrelay_common.limits import MAX_INDEXED_PAGES
from kvrelay_common.pages import PAGE_TOKENS, Chain, page_start
from kvrelay_worker.state import matching
from kvrelay_worker.state.disk import Disk
from kvrelay_worker.state.matching import Hit, Reuse
from kvrelay_worker.state.sections import CHECKPOINT, LOGITS, PAGE, Header, Kind, Section
from kvrelay_worker.state.tree import SectionId, Tree, id_of

_PYTHON_OBJECT_BYTES = 1500

# By key: the page if it came, None if it went.
PageChanges = dict[bytes, Header | None]


class _Verdict(Enum):
    PENDING = auto()
    PUBLISHED = auto()
    DISCARDED = auto()


@dataclass(eq=False)
class Staging:
    """Sections from a peer that wait for the verdict on their restore."""

    sections: dict[SectionId, Section] = field(default_factory=dict)
    verdict: _Verdict = _Verdict.PENDING


class Cache:
    """Keeps sections by their keys, and finds the longest state that they can rebuild for a prompt."""

    def __init__(self, ram_bytes: int, disk: Disk | None = None) -> None:
        self._lock = threading.RLock()
        self._ram, self._disk = Tree(ram_bytes, _PYTHON_OBJECT_BYTES), disk
        # RAM first, so that it wins an equal match.
        self._trees = [self._ram, disk.tree] if disk else [self._ram]
        self._sections: dict[SectionId, Section] = {}
        self._staged_bytes = 0
        self.enabled = any(tree.limit_bytes for tree in self._trees)
        self._followers: list[PageChanges] = []
        if disk:
            disk.on_failure = self._drop_from_disk

    def close(self, timeout_s: float) -> None:
        """Finishes the writes to disk, which blocks."""
        if self._disk:
            self._disk.close(timeout_s)

    @property
    def ram_bytes(self) -> int:
        with self._lock:  # `put` goes over the limit before it evicts
            return self._ram.used_bytes + self._staged_bytes

    @property
    def disk_bytes(self) -> int:
        with self._lock:
            return self._disk.tree.used_bytes if self._disk else 0

    def match(self, chain: Chain, n_tokens: int, reuse: Reuse) -> Hit:
        """The longest state for the first `n_tokens`, which then counts as used."""
        with self._lock:
            return self._used(matching.match(self._trees, chain, n_tokens, reuse))

    def whole_pages(self, chain: Chain, n_tokens: int) -> Hit:
        """The leading pages that a transfer need not bring. The last page always travels."""
        with self._lock:
            pages, shared, _ = matching.shared_pages(self._trees, chain, page_start(n_tokens))
            whole = shared // PAGE_TOKENS
            return self._used(Hit(pages[:whole], whole * PAGE_TOKENS, shared))

    def _used(self, hit: Hit) -> Hit:
        for header in hit.headers[-3:]:  # the last page, and what ends in it
            self._ram.touch(header)
            if self._disk:
                self._disk.touch(header)
        return hit

    def get(self, kind: Kind, key: bytes) -> Section | None:
        """The section, if it is in RAM."""
        return self._sections.get((kind, key))

    def find(self, kind: Kind, key: bytes) -> Header | None:
        with self._lock:
            return matching.find(self._trees, kind, key)

    def read(self, headers: Iterable[Header]) -> AsyncIterator[Section]:
        """Gives the sections in order. Those in RAM now are safe from eviction; one on disk may raise a Fault."""
        sources = deque(self._sections.get(id_of(header), header) for header in headers)

        async def sections() -> AsyncIterator[Section]:
            while sources:
                source = sources.popleft()
                yield source if isinstance(source, Section) else await asyncio.to_thread(self._read_file, source)

        return sections()

    def _read_file(self, header: Header) -> Section:
        try:
            if not self._disk:
                raise ValueError("it was evicted")
            return self._disk.read(header)
        except (OSError, ValueError) as error:
            self._drop_from_disk(header)
            raise Fault(Reason.CACHE_DAMAGED, f"cannot read {header}: {error}") from None

    def would_keep(self, chain: Chain, n_tokens: int, staging: Staging | None = None) -> bool:
        """Whether a section that ends there is worth exporting. It is not if the pages before it are gone."""
        parent = chain.key(page_start(n_tokens))
        with self._lock:
            staged = staging is not None and (PAGE, parent) in staging.sections
            return staged or any(tree.reaches(parent, n_tokens) for tree in self._trees)

    def put(self, section: Section, staging: Staging | None = None) -> None:
        """Stores a section in both tiers, or in `staging` until its verdict. One that has no room is dropped."""
        header = section.header
        with self._lock:
            cost = self._ram.cost(header)
            fits = self._staged_bytes + cost <= self._ram.limit_bytes
            if staging is None or staging.verdict is _Verdict.PUBLISHED:
                if fits and self._ram.reaches(header.parent, header.n_tokens):
                    self._ram.add(header)
                    self._sections[id_of(header)] = section
                self._announce([header, *(self._disk.put(section) if self._disk else ())])
            elif fits and staging.verdict is _Verdict.PENDING and id_of(header) not in staging.sections:
                staging.sections[id_of(header)] = section
                self._staged_bytes += cost
            self._forget(self._ram.shrink(self._staged_bytes))

    def settle(self, staging: Staging, *, publish: bool) -> None:
        """Publishes or discards the staged sections. The first verdict stands."""
        with self._lock:
            if staging.verdict is not _Verdict.PENDING:
                return
            staging.verdict = _Verdict.PUBLISHED if publish else _Verdict.DISCARDED
            sections, staging.sections = staging.sections.values(), {}
            self._staged_bytes -= sum(self._ram.cost(section.header) for section in sections)
            for section in sections:
                self.put(section, staging)

    def evict(self, keys: Iterable[bytes]) -> None:
        """Drops the sections with these keys from both tiers, with all that comes after them."""
        with self._lock:
            for key in keys:
                for kind in (PAGE, CHECKPOINT, LOGITS):
                    if header := self.find(kind, key):
                        self._forget(self._ram.remove(header))
                        self._drop_from_disk(header)

    def _drop_from_disk(self, header: Header) -> None:
        if self._disk:
            with self._lock:
                self._disk.delete(removed := self._disk.tree.remove(header))
                self._announce(removed)

    def _forget(self, headers: list[Header]) -> None:
        for header in headers:
            del self._sections[id_of(header)]
        self._announce(headers)

    def _announce(self, headers: Iterable[Header]) -> None:
        for key in (header.key for header in headers if header.kind == PAGE):
            for changes in self._followers:
                if len(changes) < MAX_INDEXED_PAGES or key in changes:
                    changes[key] = self.find(PAGE, key)

    @contextmanager
    def follow(self) -> Iterator[Callable[[], PageChanges]]:
        """Gives a function that says which pages came and went since its last call; at first, all there are."""
        with self._lock:
            pages = [header for tree in reversed(self._trees) for header in tree.headers() if header.kind == PAGE]
            changes: PageChanges = {header.key: header for header in pages[-MAX_INDEXED_PAGES:]}
            self._followers.append(changes)

        def take() -> PageChanges:
            with self._lock:
                taken = changes.copy()
                changes.clear()
                return taken

        try:
            yield take
        finally:
            with self._lock:
                self._followers = [other for other in self._followers if other is not changes]
