"""A model's tokenizer. It is read-only, so any thread may use it."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np

from kvrelay.errors import InvalidRequestError
from kvrelay_worker.errors import ModelError

_IGNORE_LOG = llama_cpp.llama_log_callback(lambda *_: None)


class InfillTokens(NamedTuple):
    """The markers of a fill-in-the-middle prompt."""

    prefix: int
    suffix: int
    middle: int
    repository: int | None
    file: int | None


class Vocabulary:
    """The tokens of a loaded model, and what its file says about prompts. The model must outlive it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.handle = llama_cpp.llama_model_get_vocab(model)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self.handle)
        self.bos = self._optional(llama_cpp.llama_vocab_bos(self.handle))
        self.eos = self._optional(llama_cpp.llama_vocab_eos(self.handle))
        self.wants_bos: bool = self.bos is not None and llama_cpp.llama_vocab_get_add_bos(self.handle)
        self.chat_template = self.template(None)
        self.attributes = np.array([llama_cpp.llama_vocab_get_attr(self.handle, t) for t in range(self.size)])
        special = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        self.control: frozenset[int] = frozenset(np.flatnonzero(self.attributes & special).tolist())
        user_defined = self.attributes & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
        # llama.cpp finds these in any text, with or without `parse_special`.
        self.user_defined: frozenset[int] = frozenset(np.flatnonzero(user_defined).tolist())
        self.ends = frozenset(t for t in range(self.size) if llama_cpp.llama_vocab_is_eog(self.handle, t))
        count = ctypes.c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(self.handle, ctypes.byref(count))
        # The model's makers ask that these are never sampled.
        self.suppressed = frozenset(suppressed[i] for i in range(count.value))
        self.piece = functools.cache(self._piece)
        self._adds_space = b"".join(map(self.piece, self.tokenize("a", parse_special=False))) == b" a"

    @classmethod
    def load_alone(cls, paths: Sequence[Path]) -> "Vocabulary":
        """Reads only the vocabulary, for a process that runs no model: it opens no device, and silences llama.cpp."""
        llama_cpp.llama_log_set(_IGNORE_LOG, None)
        params, no_devices = llama_cpp.llama_model_default_params(), (ctypes.c_void_p * 1)()
        params.vocab_only, params.devices = True, ctypes.addressof(no_devices)
        names = (ctypes.c_char_p * len(paths))(*map(bytes, paths))
        if not (model := llama_cpp.llama_model_load_from_splits(names, len(paths), params)):
            raise ModelError("llama.cpp cannot load the model's vocabulary")
        return cls(model)

    def template(self, name: str | None) -> str | None:
        """The model's template of that name, such as "tool_use"; with None, its usual one."""
        template = llama_cpp.llama_model_chat_template(self._model, name.encode() if name else None)
        return template.decode(errors="replace") if template else None

    def metadata(self, key: str) -> str | None:
        """A short value from the model's file."""
        buffer = ctypes.create_string_buffer(256)
        length = llama_cpp.llama_model_meta_val_str(self._model, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace") if length >= 0 else None

    @functools.cached_property
    def infill(self) -> InfillTokens | None:
        """None unless the model has the three markers that every such prompt needs."""
        prefix, suffix, middle, repository, file = (
            getattr(llama_cpp, f"llama_vocab_fim_{name}")(self.handle) for name in ("pre", "suf", "mid", "rep", "sep")
        )
        if min(prefix, suffix, middle) < 0:
            return None
        return InfillTokens(prefix, suffix, middle, self._optional(repository), self._optional(file))

    @functools.cached_property
    def input_ends(self) -> tuple[list[int], list[int]]:
        """The tokens that go before and after a text to embed, such as BERT's [CLS] and [SEP]."""
        bare, whole = (self._tokenize(b"a", add_special, False) for add_special in (False, True))
        start = next(index for index in range(len(whole) + 1) if whole[index : index + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    @functools.cached_property
    def pair_joints(self) -> tuple[list[int], list[int], list[int]]:
        """The tokens before a query, between it and its document, and after that, as llama-server places them."""
        separator = llama_cpp.llama_vocab_sep(self.handle)
        end = [separator if self.eos is None else self.eos] if llama_cpp.llama_vocab_get_add_eos(self.handle) else []
        between = [*end, separator] if llama_cpp.llama_vocab_get_add_sep(self.handle) else end
        return [self.bos] if self.bos is not None and self.wants_bos else [], between, end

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
        return self._tokenize(text.encode() if isinstance(text, str) else text, False, parse_special)

    def _tokenize(self, data: bytes, add_special: bool, parse_special: bool) -> list[int]:
        capacity = len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * capacity)()
            count = llama_cpp.llama_tokenize(self.handle, data, len(data), tokens, capacity, add_special, parse_special)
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

    def spell(self, token: int | None) -> str:
        """A marker's text; empty for one that the model lacks."""
        return "" if token is None else self.piece(token).decode(errors="replace")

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
