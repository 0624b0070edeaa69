"""The worker's store of sections, bounded in bytes. Any thread may call it.

State from a peer is staged: it counts toward the limit, but serves nobody until its receipt has been verified.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto

from kvrelay_common.limits import MAX_INDEXED_PAGES
from kvrelay_common.pages import PAGE_TOKENS, Chain, page_start
from kvrelay_worker.state import matching
from kvrelay_worker.state.matching import Hit, Reuse
from kvrelay_worker.state.sections import CHECKPOINT, LOGITS, PAGE, Header, Kind, Section
from kvrelay_worker.state.tree import SectionId, Tree, id_of

_PYTHON_OBJECT_BYTES = 1500


class _Verdict(Enum):
    PENDING = auto()
    PUBLISHED = auto()
    DISCARDED = auto()


@dataclass(eq=False)
class Staging:
    sections: dict[SectionId, Section] = field(default_factory=dict)
    verdict: _Verdict = _Verdict.PENDING


class Cache:
    def __init__(self, ram_bytes: int) -> None:
        self._lock = threading.RLock()
        self._ram = Tree(ram_bytes, _PYTHON_OBJECT_BYTES)
        self._sections: dict[SectionId, Section] = {}
        self._staged_bytes = 0
        self.enabled = ram_bytes > 0
        self._followers: list[dict[bytes, bool]] = []

    @property
    def used_bytes(self) -> int:
        return self._ram.used_bytes + self._staged_bytes

    def match(self, chain: Chain, n_tokens: int, reuse: Reuse) -> Hit:
        with self._lock:
            return self._used(matching.match([self._ram], chain, n_tokens, reuse))

    def whole_pages(self, chain: Chain, n_tokens: int) -> Hit:
        """The leading pages that a handoff need not bring. The last page always travels."""
        with self._lock:
            pages, shared, _ = matching.shared_pages([self._ram], chain, page_start(n_tokens))
            whole = shared // PAGE_TOKENS
            return self._used(Hit(pages[:whole], whole * PAGE_TOKENS, shared))

    def _used(self, hit: Hit) -> Hit:
        for header in hit.headers[-3:]:  # the last page, and what ends in it
            self._ram.touch(header)
        return hit

    def get(self, kind: Kind, key: bytes) -> Section | None:
        return self._sections.get((kind, key))

    def would_keep(self, chain: Chain, n_tokens: int, staging: Staging | None = None) -> bool:
        """False if the pages before it are gone, so that exporting the section would be wasted."""
        parent = chain.key(page_start(n_tokens))
        with self._lock:
            return self._ram.reaches(parent, n_tokens) or bool(staging and (PAGE, parent) in staging.sections)

    def put(self, section: Section, staging: Staging | None = None) -> None:
        header = section.header
        cost = self._ram.cost(header)
        with self._lock:
            if self._staged_bytes + cost > self._ram.limit_bytes:
                return
            if staging is None or staging.verdict is _Verdict.PUBLISHED:
                if self._ram.reaches(header.parent, header.n_tokens):
                    self._ram.add(header)
                    self._sections[id_of(header)] = section
                    self._announce(header)
            elif staging.verdict is _Verdict.PENDING and id_of(header) not in staging.sections:
                staging.sections[id_of(header)] = section
                self._staged_bytes += cost
            self._forget(self._ram.shrink(self._staged_bytes))

    def settle(self, staging: Staging, *, publish: bool) -> None:
        """The first verdict stands."""
        with self._lock:
            if staging.verdict is not _Verdict.PENDING:
                return
            staging.verdict = _Verdict.PUBLISHED if publish else _Verdict.DISCARDED
            sections, staging.sections = staging.sections.values(), {}
            self._staged_bytes -= sum(self._ram.cost(section.header) for section in sections)
            for section in sections:
                self.put(section, staging)

    def evict(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            for key in keys:
                for kind in (PAGE, CHECKPOINT, LOGITS):
                    if header := self._ram.get(kind, key):
                        self._forget(self._ram.remove(header))

    def _forget(self, headers: Iterable[Header]) -> None:
        for header in headers:
            del self._sections[id_of(header)]
            self._announce(header)

    def _announce(self, header: Header) -> None:
        if header.kind == PAGE:
            for changes in self._followers:
                if len(changes) < MAX_INDEXED_PAGES or header.key in changes:
                    changes[header.key] = self._ram.get(PAGE, header.key) is not None

    @contextmanager
    def follow(self) -> Iterator[Callable[[], dict[bytes, bool]]]:
        """Gives a function that says which pages came (True) and went since its last call; at first, all there are."""
        with self._lock:
            pages = [header.key for header in self._ram.headers() if header.kind == PAGE]
            changes = dict.fromkeys(pages[-MAX_INDEXED_PAGES:], True)
            self._followers.append(changes)

        def take() -> dict[bytes, bool]:
            with self._lock:
                taken = changes.copy()
                changes.clear()
                return taken

        try:
            yield take
        finally:
            with self._lock:
                self._followers = [other for other in self._followers if other is not changes]
