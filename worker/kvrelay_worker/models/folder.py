"""A local folder of safetensors. Its conversion is keyed by content, so editing a file converts again."""

import os
from pathlib import Path

from blake3 import blake3

from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import digest, files, quants
from kvrelay_worker.models.convert import cached
from kvrelay_worker.models.convert.source import DESCRIPTION_FILES, SourceModel
from kvrelay_worker.models.files import ModelFiles


def resolve(path: Path) -> ModelFiles:
    """Converts the folder, unless that has been done. Raises ModelError."""
    try:
        filenames = sorted(os.listdir(path))
    except OSError as error:
        raise files.unreadable(path, error) from error
    source = SourceModel(str(path), frozenset(filenames), path.joinpath)
    if not source.has_weights:
        if inside := quants.variants(filenames):
            raise ModelError(f"{path} is a folder: pass a GGUF file in it, such as {path / inside[0].parts[0]}")
        raise ModelError(f"{path} is a folder with no model in it: pass a GGUF file, or a folder of model.safetensors")
    # Before hashing, so that a large model of another kind is refused at once.
    source.config()
    inputs = [name for name in DESCRIPTION_FILES if name in filenames] + source.shard_names()
    key = blake3("".join(f"{name}\0{digest.file_digest(source.path(name))}" for name in inputs).encode())
    name = os.path.basename(os.path.normpath(path))
    return ModelFiles(name, (cached.converted(source, "local", key.hexdigest(20)),))
