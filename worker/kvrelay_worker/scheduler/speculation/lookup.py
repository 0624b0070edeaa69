"""Drafts without a model: finds the sequence's last tokens earlier in it, and proposes what followed them there."""

from array import array
from collections.abc import Sequence

_SUFFIX_TOKENS = (24, 8, 3)
_WIDTH = 4


class Lookup:
    """Proposes drafts for one sequence, which must only grow."""

    def __init__(self) -> None:
        self._history = bytearray()

    def propose(self, tokens: Sequence[int], count: int) -> list[int]:
        self._history += array("i", tokens[len(self._history) // _WIDTH :]).tobytes()
        source = next(filter(None, map(self._after_suffix, _SUFFIX_TOKENS)), 0)
        draft: list[int] = []
        for index in range(source, source + count) if source else ():
            # A match near the end runs into its own draft, as a repetition does.
            if (token := tokens[index] if index < len(tokens) else draft[index - len(tokens)]) < 0:
                break
            draft.append(token)
        return draft

    def _after_suffix(self, n_tokens: int) -> int:
        """The index of the token after the latest earlier occurrence; zero if there is none."""
        suffix, end = self._history[-n_tokens * _WIDTH :], len(self._history) - _WIDTH
        while (found := self._history.rfind(suffix, 0, end)) >= 0:
            if found % _WIDTH == 0:
                return found // _WIDTH + n_tokens
            end = found + len(suffix) - 1
        return 0
