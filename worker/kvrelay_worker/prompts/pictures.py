"""Carries a chat's images through its template, as stand-ins in the text, and then puts their tokens in place."""

import re
import secrets
from collections.abc import Callable, Sequence

from kvrelay.errors import InvalidRequestError
from kvrelay_common.chats import NO_PROJECTOR, left_out

_INDEX_DIGITS = 4


class Pictures:
    """The images of one chat."""

    def __init__(self, images: Sequence[Sequence[int]]) -> None:
        """`images` has the tokens of each image in the chat, in order."""
        self._images, self._count = images, 0
        # Digits, so that no filter changes it, and random, so that no client can write it.
        self._prefix = "7" + "".join(secrets.choice("0123456") for _ in range(19)) if images else ""

    def next_stand_in(self, field: str, *, in_tool_result: bool) -> str:
        """The text that takes the next image's place."""
        if self._count == len(self._images):
            if in_tool_result:
                return f"\n{left_out(NO_PROJECTOR)}\n"
            raise InvalidRequestError(f"{field} has an image, and this model takes no images", field=field)
        self._count += 1
        return f"{self._prefix}{self._count - 1:0{_INDEX_DIGITS}}"

    def without(self, text: str) -> str:
        return self._replaced(text, "")

    def spelled(self, text: str) -> str:
        """The text with llama.cpp's marker for an image in place of each stand-in."""
        return self._replaced(text, "<__media__>")

    def _replaced(self, text: str, replacement: str) -> str:
        return re.sub(f"{self._prefix}[0-9]{{{_INDEX_DIGITS}}}", replacement, text) if self._images else text

    def tokenize(self, text: str, plain: Callable[[str], list[int]]) -> list[int]:
        """The tokens of a text with stand-ins. `plain` tokenizes what lies between them."""
        if not self._images:
            return plain(text)
        pieces = re.split(f"{self._prefix}([0-9]{{{_INDEX_DIGITS}}})", text)
        runs = (self._images[int(piece)] if index % 2 else plain(piece) for index, piece in enumerate(pieces))
        return [token for run in runs for token in run]
