"""Finds the first of some strings in a text that arrives in pieces, wherever the pieces are cut."""

from collections.abc import Sequence


def scan(text: str, needles: Sequence[str], start: int = 0) -> tuple[int, str]:
    """Where the needle that is complete first starts, and that needle. Of two that end together, the longer wins.

    If there is none: where the longest unfinished needle starts, or else the text's end, and "".
    """
    found, found_end = "", len(text)
    for needle in needles:
        at = text.find(needle, start, found_end)
        if at >= 0 and (at + len(needle) < found_end or len(needle) > len(found)):
            found, found_end = needle, at + len(needle)
    if found:
        return found_end - len(found), found
    settled = len(text)
    for needle in needles:
        at = text.find(needle[0], max(start, len(text) - len(needle) + 1), settled)
        while at >= 0 and not needle.startswith(text[at:]):
            at = text.find(needle[0], at + 1, settled)
        if at >= 0:
            settled = at
    return settled, ""


class Stops:
    """Passes text on up to the first stop string, and holds back what may become one."""

    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = [string for string in stop if string]
        self._held = ""
        self.found = ""

    @property
    def stopped(self) -> bool:
        return bool(self.found)

    def feed(self, text: str) -> str:
        if self.stopped:
            return ""
        if not self._stop:
            return text
        text = self._held + text
        at, self.found = scan(text, self._stop)
        self._held = "" if self.found else text[at:]
        return text[:at]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
