"""Ordinary accidents: a model's file is written to while it is served, and a client sends what nobody should."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_MAGIC = b"GGUF"
_SPOILED_BYTES = 256 << 10
# None fits the context, so each must be refused. The first kind crashes some of llama.cpp's tokenizers.
_HOSTILE_TEXTS = (("a", 30_000), (" ", 200_000), ("=", 200_000), ("\n", 200_000), ("word ", 2_000_000), ("日", 500_000))


@contextmanager
def spoiled_weights(path: Path, *, truncate: bool) -> Iterator[None]:
    """Cuts off or reverses the file's last bytes, in place, and then puts them back.

    Its first bytes go first and come back last, so that the worker cannot load what is in between as another model.
    """
    with path.open("r+b", buffering=0) as file:
        descriptor, size = file.fileno(), path.stat().st_size
        start = max(size - _SPOILED_BYTES, size // 2)
        tail = os.pread(descriptor, size - start, start)
        os.pwrite(descriptor, bytes(len(_MAGIC)), 0)
        try:
            if truncate:
                file.truncate(start)
            else:
                os.pwrite(descriptor, tail[::-1], start)
            yield
        finally:
            os.pwrite(descriptor, tail, start)
            os.pwrite(descriptor, _MAGIC, 0)


def hostile_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    """A short name for it, and the arguments of the SDK's `generate`."""
    piece, count = rng.choice(_HOSTILE_TEXTS)
    text = piece * count
    asked = {"prompt": text} if rng.random() < 0.5 else {"messages": [{"role": "user", "content": text}]}
    return f"{count} times {piece!a}", {**asked, "max_tokens": 1}
