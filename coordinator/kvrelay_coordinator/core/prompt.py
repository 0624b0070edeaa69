"""A tokenized prompt, with the page keys that it has on each kind of worker."""

from collections.abc import Sequence

from kvrelay_common.pages import Chain, as_tokens, short_key


class PromptKeys:
    def __init__(self, tokens: Sequence[int], salt: str) -> None:
        self.tokens, self.salt = as_tokens(tokens), salt
        self.n_tokens = len(tokens)
        self._keys: dict[bytes, tuple[list[bytes], list[int]]] = {}

    def _for(self, fingerprint: bytes) -> tuple[list[bytes], list[int]]:
        if fingerprint not in self._keys:
            keys = Chain(fingerprint, self.salt, self.tokens).page_keys(self.n_tokens)
            self._keys[fingerprint] = keys, [short_key(key) for key in keys]
        return self._keys[fingerprint]

    def keys(self, fingerprint: bytes) -> list[bytes]:
        return self._for(fingerprint)[0]

    def short_keys(self, fingerprint: bytes) -> list[int]:
        return self._for(fingerprint)[1]
