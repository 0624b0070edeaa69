"""A model's tokenizer. It is read-only, so any thread may use it."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from kvrelay.errors import InvalidRequestError


class Vocabulary:
    def __init__(self, model: Any) -> None:
        self.handle = llama_cpp.llama_model_get_vocab(model)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self.handle)
        self.bos = self._optional(llama_cpp.llama_vocab_bos(self.handle))
        self.eos = self._optional(llama_cpp.llama_vocab_eos(self.handle))
        self.wants_bos: bool = self.bos is not None and llama_cpp.llama_vocab_get_add_bos(self.handle)
        template = llama_cpp.llama_model_chat_template(model, None)
        self.chat_template: str | None = template.decode(errors="replace") if template else None
        self.attributes = np.array([llama_cpp.llama_vocab_get_attr(self.handle, t) for t in range(self.size)])
        special = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        self.control: frozenset[int] = frozenset(np.flatnonzero(self.attributes & special).tolist())
        self.ends = frozenset(t for t in range(self.size) if llama_cpp.llama_vocab_is_eog(self.handle, t))
        count = ctypes.c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(self.handle, ctypes.byref(count))
        # The model's makers ask that these are never sampled.
        self.suppressed = frozenset(suppressed[i] for i in range(count.value))
        self.piece = functools.cache(self._piece)
        self._adds_space = b"".join(map(self.piece, self.tokenize("a", parse_special=False))) == b" a"

    @staticmethod
    def _optional(token: int) -> int | None:
        return token if token >= 0 else None

    @functools.cached_property
    def continuations(self) -> list[int]:
        """The tokens that are one byte from inside a UTF-8 character."""
        pieces = enumerate(map(self.piece, range(self.size)))
        return [token for token, piece in pieces if len(piece) == 1 and 0x80 <= piece[0] < 0xC0]

    def check(self, tokens: Sequence[int], field: str) -> None:
        """llama.cpp aborts on an id outside the vocabulary."""
        if len(tokens) and not 0 <= min(tokens) <= max(tokens) < self.size:
            bad = next(token for token in tokens if not 0 <= token < self.size)
            raise InvalidRequestError(f"token id {bad} is out of range: ids run from 0 to {self.size - 1}", field=field)

    def tokenize(self, text: str | bytes, *, parse_special: bool) -> list[int]:
        """The text's tokens, with no BOS. Without `parse_special`, a control marker in the text stays text.

        A long run of like characters can overflow the stack, so a client's long text belongs in a helper process.
        """
        data = text.encode() if isinstance(text, str) else text
        capacity = len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * capacity)()
            count = llama_cpp.llama_tokenize(self.handle, data, len(data), tokens, capacity, False, parse_special)
            if count >= 0:
                return list(tokens[:count])
            capacity = -count

    def _piece(self, token: int) -> bytes:
        """The token's bytes; a control token's marker is spelled out."""
        self.check((token,), "tokens")
        capacity = 64
        while True:
            buffer = ctypes.create_string_buffer(capacity)
            length = llama_cpp.llama_token_to_piece(self.handle, token, buffer, capacity, 0, True)
            if length >= 0:
                return buffer.raw[:length]
            capacity = -length

    def detokenize(self, tokens: Sequence[int]) -> str:
        """The inverse of `tokenize`: unlike joined pieces, it drops a space that the tokenizer put in front."""
        # Not llama_detokenize, which for some vocabularies also deletes spaces before punctuation.
        self.check(tokens, "tokens")
        pieces, starts_run = [], True
        for token in tokens:
            piece = self.piece(token)
            pieces.append(piece.removeprefix(b" ") if starts_run and self._adds_space else piece)
            starts_run = token in self.control
        return b"".join(pieces).decode(errors="replace")
