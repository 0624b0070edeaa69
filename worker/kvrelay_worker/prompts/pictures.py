"""Carries a chat's images through its template, as stand-ins in the text, and then puts their tokens in place."""

import re
import secrets
from collections.abc import Callable, Sequence

from kvrelay.errors import InvalidRequestError

_INDEX_DIGITS = 4


class Pictures:
    def __init__(self, images: Sequence[Sequence[int]]) -> None:
        """`images` has the tokens of each image in the chat, in order."""
        self._images, self._count = images, 0
        # Digits, so that no filter changes it, and random, so that no client can write it.
        self._prefix = "7" + "".join(secrets.choice("0123456") for _ in range(19)) if images else ""

    def next_stand_in(self, field: str) -> str:
        if self._count == len(self._images):
            raise InvalidRequestError(f"{field} has an image, and this model takes no images", field=field)
        self._count += 1
        return f"{self._prefix}{self._count - 1:0{_INDEX_DIGITS}}"

    def tokenize(self, text: str, plain: Callable[[str], list[int]]) -> list[int]:
        if not self._images:
            return plain(text)
        pieces = re.split(f"{self._prefix}([0-9]{{{_INDEX_DIGITS}}})", text)
        runs = (self._images[int(piece)] if index % 2 else plain(piece) for index, piece in enumerate(pieces))
        return [token for run in runs for token in run]
