"""The weights that a run serves: the model under test, and look-alikes that must never be mixed up with it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from kvrelay_chaos import tiny_models
from kvrelay_chaos.settings import Settings
from kvrelay_worker import models
from kvrelay_worker.errors import ModelError
from kvrelay_worker.models.files import ModelFiles, stem


@dataclass(frozen=True)
class Version:
    """One set of weights that hosts offer."""

    files: ModelFiles
    weights: str

    def put(self, folder: Path, name: str, *, copy: bool = False) -> None:
        """Gives it a name in a host's folder, by rename, as links or as copies."""
        draft = folder / ".incoming"
        for part in self.files.paths:
            if copy and not part.is_symlink():
                shutil.copyfile(part, draft)
            else:
                draft.symlink_to(part.absolute())
            draft.replace(folder / (name + part.name.removeprefix(stem(part.name))))


def model_under_test(settings: Settings, folder: Path) -> ModelFiles:
    if settings.model:
        return models.resolve(settings.model)
    path = tiny_models.write(folder / f"{settings.family}.gguf", settings.family, mtp=settings.speculate == "mtp")
    return models.resolve(str(path))


def projector_under_test(settings: Settings, folder: Path) -> Path | None:
    if settings.model or settings.mmproj:
        return models.resolve_projector(settings.mmproj, settings.model or "")
    return tiny_models.write_projector(folder / "mmproj.gguf", settings.family)


def look_alike(model: ModelFiles, folder: Path, scale: float = 1.25) -> ModelFiles:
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
            norm.data[::2] *= scale
            changed = True
    if not changed:
        raise ModelError(f"{model.name} has no float32 norm from which to make other weights: pass --same-weights")
    return ModelFiles(model.name, tuple(folder / part.name for part in model.paths))


def hosted_models(model: ModelFiles, hosts: int, folder: Path) -> dict[str, list[Version]]:
    """By name, one look-alike more than there are hosts. The first has a second version, to be replaced by."""
    if not hosts:
        return {}
    copies = [look_alike(model, folder / f"hosted-{index}", 1.5 + 0.25 * index) for index in range(hosts + 2)]
    *versions, spare = [Version(files, models.weights_digest(files)) for files in copies]
    hosted = {f"hosted-{index}": [version] for index, version in enumerate(versions)}
    hosted["hosted-0"].append(spare)
    return hosted
