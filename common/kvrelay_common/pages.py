"""The page grid and its keys. Equal keys mean equal fingerprint, cache salt and tokens, back to the prompt's start.

A page holds the cells between the last cuts at or below its two ends. So a tile belongs to the page in which it ends.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from blake3 import blake3

from kvrelay_common.cuts import Cuts
from kvrelay_common.cuts import Position as Position
from kvrelay_common.cuts import Tokens as Tokens

PAGE_TOKENS = 256
KEY_BYTES = 16

START = Position(0)


def as_tokens(ids: Iterable[int]) -> Tokens:
    return np.fromiter(ids, dtype=np.int32)


def text_position(n_tokens: int) -> Position:
    """The position that follows `n_tokens` tokens of text."""
    return Position(n_tokens)


def page_count(n_tokens: int) -> int:
    return -(-n_tokens // PAGE_TOKENS)


def page_start(n_tokens: int) -> int:
    """Where the page begins that holds the last of `n_tokens` tokens."""
    return (n_tokens - 1) // PAGE_TOKENS * PAGE_TOKENS


def fingerprint_digest(parts: Mapping[str, str]) -> bytes:
    return blake3("\n".join(f"{name}={parts[name]}" for name in sorted(parts)).encode()).digest(KEY_BYTES)


def child_key(parent: bytes, tokens: Tokens) -> bytes:
    return blake3(parent + tokens.astype("<i4", copy=False).tobytes()).digest(KEY_BYTES)


def short_key(key: bytes) -> int:
    """Enough to route by: a collision costs time, never correctness."""
    return int.from_bytes(key[:8], "little")


class Chain:
    """A sequence of tokens, with the key of each of its prefixes."""

    def __init__(self, fingerprint: bytes, salt: str, tokens: Sequence[int] | Tokens) -> None:
        self.tokens: Tokens = np.array(tokens, dtype=np.int32)
        self.cuts = Cuts(self.tokens)
        # Entry i is the key of the first i whole pages.
        self._keys = [blake3(fingerprint + salt.encode()).digest(KEY_BYTES)]
        self.extend(())

    def extend(self, tokens: Sequence[int]) -> None:
        """By text. Other threads may go on reading the keys that there were before."""
        self.tokens = np.concatenate([self.tokens, as_tokens(tokens)])
        for end in range(len(self._keys) * PAGE_TOKENS, len(self.tokens) + 1, PAGE_TOKENS):
            self._keys.append(child_key(self._keys[-1], self.tail(end)))

    def key(self, n_tokens: int) -> bytes:
        whole, rest = divmod(n_tokens, PAGE_TOKENS)
        return child_key(self._keys[whole], self.tail(n_tokens)) if rest else self._keys[whole]

    def tail(self, n_tokens: int) -> Tokens:
        """The tokens of a prefix's last page."""
        return self.tokens[page_start(n_tokens) : n_tokens]

    def page_keys(self, n_tokens: int) -> list[bytes]:
        """The keys of a prefix's pages; the last page may be short."""
        return [self.key(min((index + 1) * PAGE_TOKENS, n_tokens)) for index in range(page_count(n_tokens))]
