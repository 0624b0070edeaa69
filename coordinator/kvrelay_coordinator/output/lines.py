"""Ends a text at a line, as editors ask of a completion: when its indentation falls, or when time is up."""


class LineLimits:
    """Passes text on until a line after the first is indented by fewer than `n_indent` spaces and tabs.

    As in llama-server, that line's own indentation is still passed on, and an empty line counts as a line.
    """

    def __init__(self, n_indent: int) -> None:
        self._n_indent = n_indent
        # How many more spaces or tabs the current line must start with.
        self._owed = 0
        # Set this to end the text after its next line break.
        self.is_last_line = False
        self.reached = False

    def feed(self, text: str) -> str:
        """The part of the text that lies within the limits."""
        if self.reached:
            return ""
        if not self._owed and "\n" not in text:
            return text
        for index, character in enumerate(text):
            if self._owed and character not in " \t":
                self.reached = True
                return text[:index]
            if character == "\n" and self.is_last_line:
                self.reached = True
                return text[: index + 1]
            self._owed = self._n_indent if character == "\n" else max(self._owed - 1, 0)
        return text
