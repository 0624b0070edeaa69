"""Takes one of a worker's defences away, to show that the checker notices. Only the harness's entry point calls it."""

from collections.abc import Callable
from unittest import mock

import xxhash

from kvrelay_worker.engine.engine import Engine


def _no_checksums() -> None:
    """Every frame and every section gets the same checksum, so all of them match."""
    mock.patch.object(xxhash, "xxh3_64_intdigest", lambda _data: 0).start()
    mock.patch.object(xxhash, "xxh3_128_digest", lambda _data: bytes(16)).start()


def _no_reset() -> None:
    """A slot is called empty and keeps its cells."""
    mock.patch.object(Engine, "clear", lambda _engine, _slot: True).start()


DEFENCES: dict[str, Callable[[], None]] = {"checksums": _no_checksums, "reset": _no_reset}
