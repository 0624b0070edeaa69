"""The weights that a run serves: the model under test, and a look-alike that must never be mixed up with it."""

import shutil
from pathlib import Path

import gguf
import numpy as np

from kvrelay_chaos import tiny_models
from kvrelay_chaos.settings import Settings
from kvrelay_worker import models
from kvrelay_worker.errors import ModelError
from kvrelay_worker.models.files import ModelFiles


def model_under_test(settings: Settings, folder: Path) -> ModelFiles:
    if settings.model:
        return models.resolve(settings.model)
    path = tiny_models.write(folder / f"{settings.family}.gguf", settings.family, mtp=settings.speculate == "mtp")
    return models.resolve(str(path))


def projector_under_test(settings: Settings, folder: Path) -> Path | None:
    if settings.model or settings.mmproj:
        return models.resolve_projector(settings.mmproj, settings.model or "")
    return tiny_models.write_projector(folder / "mmproj.gguf", settings.family)


def look_alike(model: ModelFiles, folder: Path) -> ModelFiles:
    """A copy with one norm changed, as a fine-tune has the same shape and vocabulary. llama.cpp accepts its state."""
    folder.mkdir()
    changed = False
    for part in model.paths:
        if changed:
            (folder / part.name).symlink_to(part.absolute())
            continue
        tensors = gguf.GGUFReader(shutil.copyfile(part, folder / part.name), "r+").tensors
        norms = (t for t in tensors if t.name.startswith("blk.") and "norm" in t.name and t.data.dtype == np.float32)
        if (norm := next(norms, None)) is not None:
            norm.data[::2] *= 1.25
            changed = True
    if not changed:
        raise ModelError(f"{model.name} has no float32 norm from which to make other weights: pass --same-weights")
    return ModelFiles(model.name, tuple(folder / part.name for part in model.paths))
