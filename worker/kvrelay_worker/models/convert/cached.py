"""Converts a source model once, and keeps the result in the cache."""

from pathlib import Path

from kvrelay_worker.models import cache
from kvrelay_worker.models.convert.source import SourceModel

# Raise it with any change to the bytes that a conversion writes.
CONVERTER_VERSION = 2
QUANT = "Q8_0"


def converted(source: SourceModel, origin: str, revision: str) -> Path:
    """The model as a GGUF file in the cache. `revision` must change whenever its content does."""

    def build(target: Path) -> None:
        # Imported late: a warm start needs neither gguf nor numpy.
        from kvrelay_worker.models.convert.writer import write_gguf

        write_gguf(source, target)

    filename = f"{revision}-v{CONVERTER_VERSION}-{QUANT}.gguf"
    return cache.build_once(cache.home() / "models" / origin / filename, build)
