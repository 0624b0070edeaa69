"""A section is the unit of state everywhere: on the wire, in a cache, and on its way into the engine."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeAlias

import xxhash

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.pages import Chain, Position, page_start
from kvrelay_worker.engine.context import Blob

Kind: TypeAlias = wpb.SectionKind.ValueType
PAGE, CHECKPOINT, LOGITS = wpb.SECTION_KIND_PAGE, wpb.SECTION_KIND_CHECKPOINT, wpb.SECTION_KIND_LOGITS

# Up to this size, a pass over a section's bytes is quicker than handing it to another thread.
SMALL_SECTION_BYTES = 1 << 20

_digester = ThreadPoolExecutor(1, "digests")


def digest_of(data: Blob) -> bytes:
    return xxhash.xxh3_128_digest(data.data)


@dataclass(frozen=True, slots=True)
class Header:
    """What a section is, and where it belongs in a prompt."""

    kind: Kind
    key: bytes
    n_tokens: int
    next_pos: Position
    length: int
    # The digest of its bytes, or the work on it that another thread has begun.
    digesting: bytes | Future[bytes]
    # The key of the whole pages before this section's page, and that page's tokens as int32. A receiver takes
    # them from the prompt that it expects.
    parent: bytes
    tail: bytes

    @property
    def digest(self) -> bytes:
        """Of the bytes as they were exported. It may block for a moment just after the export."""
        return self.digesting if isinstance(self.digesting, bytes) else self.digesting.result()

    @classmethod
    def from_proto(cls, header: wpb.SectionHeader, chain: Chain) -> "Header":
        end = header.n_tokens
        parent, tail = chain.key(page_start(end)), header.tokens or chain.tail(end).tobytes()
        return cls(header.kind, header.key, end, Position(header.next_pos), header.length, header.digest, parent, tail)

    def to_proto(self) -> wpb.SectionHeader:
        return wpb.SectionHeader(
            kind=self.kind,
            key=self.key,
            n_tokens=self.n_tokens,
            next_pos=self.next_pos,
            length=self.length,
            digest=self.digest,
        )

    def __str__(self) -> str:
        return f"the {wpb.SectionKind.Name(self.kind).rpartition('_')[2].lower()} at token {self.n_tokens}"


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Section:
    """A page, a checkpoint or a row of logits, with its header. Its bytes never change."""

    header: Header
    data: Blob

    @classmethod
    def of(cls, kind: Kind, chain: Chain, n_tokens: int, data: Blob) -> "Section":
        """Makes a section of exported bytes. A large one is digested on another thread, to spare the engine's."""
        digest = digest_of(data) if len(data) <= SMALL_SECTION_BYTES else _digester.submit(digest_of, data)
        parent, tail = chain.key(page_start(n_tokens)), chain.tail(n_tokens).tobytes()
        key, next_pos = chain.key(n_tokens), chain.cuts.position(n_tokens)
        return cls(Header(kind, key, n_tokens, next_pos, len(data), digest, parent, tail), data)
