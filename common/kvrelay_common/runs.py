"""Recognizes the texts on which llama.cpp's tokenizers recurse deeply, or take quadratic time."""

import string

# Well below the 20,000 to 30,000 at which an ordinary stack overflows.
LONG_RUN_BYTES = 8000

_NOT_ASCII = bytes(range(128, 256))
_SPACE = string.whitespace.encode()
_KINDS = (
    string.ascii_letters.encode() + _NOT_ASCII,
    string.punctuation.encode() + _NOT_ASCII,
    _SPACE,
    string.digits.encode(),
)
# For each kind, a table that turns its bytes into 1 and the others into 0.
_TABLES = [bytes(byte in kind for byte in range(256)) for kind in _KINDS]
_RUN = b"\1" * LONG_RUN_BYTES


def has_long_gap(data: bytes) -> bool:
    """Whether it has thousands of spaces or line breaks in a row, which is the run that can take quadratic time."""
    return _RUN in data.translate(_TABLES[_KINDS.index(_SPACE)])


def has_long_run(data: bytes) -> bool:
    """Whether it has thousands of letters, digits, spaces or signs in a row."""
    return len(data) >= LONG_RUN_BYTES and any(_RUN in data.translate(table) for table in _TABLES)
