"""A tokenized prompt, with the page keys that it has on each kind of worker."""

from collections.abc import Sequence

import numpy as np

from kvrelay_common.pages import PAGE_TOKENS, Chain, Tokens, short_key


class Keys:
    """A prompt's keys under one fingerprint."""

    def __init__(self, fingerprint: bytes, salt: str, tokens: Tokens) -> None:
        self._chain = Chain(fingerprint, salt, tokens)
        self._short: dict[int, int] = {}
        self.n_tokens, self.whole_pages = len(tokens), len(tokens) // PAGE_TOKENS
        self.next_pos = self._chain.cuts.position(self.n_tokens)
        self.pages = self._chain.page_keys(self.n_tokens)
        # Entry i is the short key of the first i whole pages.
        self.boundaries = [self.short(index * PAGE_TOKENS) for index in range(self.whole_pages + 1)]

    def short(self, n_tokens: int) -> int:
        if n_tokens not in self._short:
            self._short[n_tokens] = short_key(self._chain.key(n_tokens))
        return self._short[n_tokens]


class PromptKeys:
    """A prompt's tokens and cache salt. Its keys are computed once for each fingerprint that is asked for."""

    def __init__(self, tokens: Sequence[int] | Tokens, salt: str) -> None:
        self.tokens, self.salt = np.array(tokens, np.int32), salt
        self.n_tokens = len(tokens)
        self._keys: dict[bytes, Keys] = {}

    def under(self, fingerprint: bytes) -> Keys:
        if fingerprint not in self._keys:
            self._keys[fingerprint] = Keys(fingerprint, self.salt, self.tokens)
        return self._keys[fingerprint]
