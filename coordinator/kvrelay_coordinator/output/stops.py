"""Finds the first stop string in a text that arrives in pieces, at a cost that does not depend on the strings.

The search is Aho and Corasick's. Its states are made as the text reaches them, since most are never needed, and since
what to hold back is the depth of the current state, which libraries do not tell.
"""

import bisect
import functools
import operator
import re
from collections.abc import Iterable, Sequence


class _Prefix:
    """A text that some stop strings start with: those from `low` up to `high`, in their sorted order."""

    __slots__ = ("found", "high", "length", "longer", "low", "shorter")

    def __init__(self, length: int, low: int, high: int, shorter: "_Prefix | None", found: str) -> None:
        self.length, self.low, self.high = length, low, high
        # The longest proper ending of this text that is a prefix too. None for the empty text.
        self.shorter = shorter
        # The longest stop string that this text ends with, if any.
        self.found = found
        self.longer: dict[str, _Prefix] = {}


class _Search:
    """The states for one set of stop strings. The choices of a request share them."""

    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = sorted(strings)
        self.root = _Prefix(0, 0, len(self.strings), None, "")
        self.first_characters = re.compile("|".join({re.escape(string[0]) for string in self.strings}))

    def step(self, state: _Prefix, character: str) -> _Prefix:
        """The longest prefix that the text ends with, once the character is added to it."""
        unmade = []
        ending: _Prefix | None = state
        while ending and character not in ending.longer:
            key = operator.itemgetter(slice(ending.length, ending.length + 1))
            low = bisect.bisect_left(self.strings, character, ending.low, ending.high, key=key)
            high = bisect.bisect_right(self.strings, character, low, ending.high, key=key)
            if low < high:
                unmade.append((ending, low, high))
            ending = ending.shorter
        state = ending.longer[character] if ending else self.root
        for parent, low, high in reversed(unmade):
            length, string = parent.length + 1, self.strings[low]
            state = _Prefix(length, low, high, state, string if len(string) == length else state.found)
            parent.longer[character] = state
        return state


_search_for = functools.lru_cache(maxsize=16)(_Search)


class Stops:
    """Passes text on up to the first stop string, and holds back what may become one.

    The string that is complete first ends the text. Of two that end together, the longer one does.
    """

    def __init__(self, stop: Sequence[str]) -> None:
        self._search = _search_for(frozenset(filter(None, stop)))
        self._state = self._search.root
        self.found = ""

    def feed(self, text: str) -> str:
        """The text that can no longer be part of a stop string."""
        search, state = self._search, self._state
        if self.found:
            return ""
        if not search.strings or (state is search.root and not search.first_characters.search(text)):
            return text
        pending = self.flush()
        for index, character in enumerate(text):
            state = state.longer.get(character) or search.step(state, character)
            if state.found:
                self.found = state.found
                return (pending + text[: index + 1]).removesuffix(state.found)
        self._state = state
        pending += text
        return pending[: len(pending) - state.length]

    def flush(self) -> str:
        """Gives up what was held back."""
        state, self._state = self._state, self._search.root
        return self._search.strings[state.low][: state.length] if state.length else ""
