"""Hashes models' files ahead of their load, which then finds each digest on record."""

import queue
import threading
from contextlib import suppress
from pathlib import Path

from kvrelay_cli.host.folder import Offer
from kvrelay_worker.errors import ModelError
from kvrelay_worker.models.digest import file_digest


class Hasher:
    """Takes one file at a time, on a thread that does not delay the host's exit."""

    def __init__(self) -> None:
        self._paths: queue.SimpleQueue[Path] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="hashing", daemon=True).start()

    def add(self, offer: Offer) -> None:
        for path in offer.weights:
            self._paths.put(path)

    def _work(self) -> None:
        while path := self._paths.get():
            with suppress(ModelError):  # its load will say so
                if path.is_file():
                    file_digest(path)
