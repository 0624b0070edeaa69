"""A vocabulary's markers: finds them in text, and tokenizes what lies between them as plain text."""

import functools
import itertools
import os.path
import re
from collections.abc import Iterable

from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.prompts.pictures import Pictures
from kvrelay_worker.prompts.tokenizer import Tokenizer

# What C's isspace accepts, and so what llama.cpp strips beside some markers.
_SPACE = " \t\n\r\v\f"


class Markers:
    """The tokens that plain text must never become: the control tokens, and any others in `reserved`."""

    def __init__(self, vocabulary: Vocabulary, reserved: Iterable[int] = ()) -> None:
        self._vocabulary, self.tokenizer = vocabulary, Tokenizer(vocabulary)
        self._tokens = vocabulary.control.union(reserved)
        spelled = ((vocabulary.piece(token).decode(errors="replace"), token) for token in sorted(self._tokens))
        self.ids = {marker: token for marker, token in spelled if marker}
        self.pattern = re.compile(f"({_any_of(sorted(self.ids))})" if self.ids else "((?!))")
        self._strips = functools.cache(self._probe_strips)

    def split(self, text: str) -> list[str]:
        """Text at the even places, and markers at the odd ones."""
        return self.pattern.split(text)

    def ends_turn(self, marker: str) -> bool:
        return self.ids[marker] in self._vocabulary.ends

    def tokenize(self, parts: list[str], pictures: Pictures | None = None) -> list[list[int]]:
        """The tokens of each part of a split. Whatever a text part spells, it stays text."""
        tokens = []
        for index, part in enumerate(parts):
            if index % 2:
                tokens.append([self.ids[part]])
                continue
            if index and self._strips(parts[index - 1])[1]:
                part = part.lstrip(_SPACE)
            if index + 1 < len(parts) and self._strips(parts[index + 1])[0]:
                part = part.rstrip(_SPACE)
            tokens.append(pictures.tokenize(part, self.tokenize_plain) if pictures else self.tokenize_plain(part))
        return tokens

    def tokenize_marked(self, text: str) -> list[int]:
        """The tokens of a text whose markers count as such."""
        return list(itertools.chain.from_iterable(self.tokenize(self.split(text))))

    def tokenize_plain(self, text: str) -> list[int]:
        """The tokens of a text whose markers stay text."""
        tokens = self.tokenizer.tokenize(text)
        if self._tokens.isdisjoint(tokens):
            return tokens
        # llama.cpp finds user-defined tokens in any text, and merges can arrive at a control token by themselves.
        # One that the text does not spell stands for "unknown".
        data = text.encode()
        spelled = {token for token in self._tokens.intersection(tokens) if self._vocabulary.piece(token) in data}
        return [part for token in tokens for part in (self._letters(token) if token in spelled else (token,))]

    def _letters(self, token: int) -> list[int]:
        return [self._byte_tokens[byte] for byte in self._vocabulary.piece(token) if byte in self._byte_tokens]

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        vocabulary = self._vocabulary
        pieces = ((vocabulary.piece(token), token) for token in range(vocabulary.size) if token not in self._tokens)
        return {piece[0]: token for piece, token in pieces if len(piece) == 1}

    def _probe_strips(self, marker: str) -> tuple[bool, bool]:
        """Whether the marker swallows the white space before it, and after it."""
        before, after = (self._vocabulary.tokenize(text, parse_special=True) for text in (f" {marker}", f"{marker} "))
        return len(before) == 1, len(after) == 1


def _any_of(words: Iterable[str]) -> str:
    """A regex for the longest of some sorted words. It is a trie, because a vocabulary may have thousands."""
    branches, may_end = [], False
    for first, grouped in itertools.groupby(words, lambda word: word[:1]):
        group = list(grouped)
        if first:
            shared = os.path.commonprefix(group)  # noqa: RUF071 (these are not paths)
            branches.append(re.escape(shared) + _any_of(word[len(shared) :] for word in group))
        else:
            may_end = True
    return f"(?:{'|'.join(branches)}){'?' if may_end else ''}" if branches else ""
