"""A cache for what agents send again with every turn."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

V = TypeVar("V")

# What an entry is taken to cost by itself, so that many small ones are bounded too.
_ENTRY_CHARS = 256


class Memo(Generic[V]):
    """Keeps the values that were last used, while the texts behind them total at most `max_chars`. For one thread."""

    def __init__(self, max_chars: int) -> None:
        self._room = max_chars
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()

    def get(self, key: Hashable, n_chars: int, make: Callable[[], V]) -> V:
        if (entry := self._entries.get(key)) is not None:
            self._entries.move_to_end(key)
            return entry[0]
        value = make()
        self._entries[key] = value, n_chars + _ENTRY_CHARS
        self._room -= n_chars + _ENTRY_CHARS
        while self._room < 0:
            self._room += self._entries.popitem(last=False)[1][1]
        return value
