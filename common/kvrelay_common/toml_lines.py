"""Finds the line on which a TOML file sets something, for messages. tomllib keeps no positions."""

import bisect
import tomllib
from typing import Any


def line_of(text: str, *path: str) -> int:
    """The line on which a valid file begins to set the key at `path`, found by parsing the file's beginnings."""
    lines = [f"{line}\n" for line in text.split("\n")]

    def parse(n_lines: int) -> dict[str, Any]:
        while True:
            try:
                return tomllib.loads("".join(lines[:n_lines]))
            except tomllib.TOMLDecodeError:
                n_lines += 1  # a value goes on

    def is_set_by(n_lines: int) -> bool:
        table = parse(n_lines)
        for name in path[:-1]:
            table = table.get(name, {})
        return path[-1] in table

    return bisect.bisect_left(range(len(lines)), True, key=is_set_by)
