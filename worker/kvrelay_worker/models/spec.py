"""The forms that `--model` takes. A local GGUF must resolve without importing the hub client or the converter."""

import os
import re
from pathlib import Path

from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import files, folder, repository
from kvrelay_worker.models.files import ModelFiles

DEFAULT_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"

_REPO = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?(?::(?P<quant>[^:\n]+))?", re.ASCII)
_URL = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)")


def _repository(spec: str) -> tuple[str, str, str | None]:
    if not (match := _REPO.fullmatch(spec.removeprefix("hf:"))):
        raise ModelError(f"{spec!r} does not name a repository: write hf:org/repo or hf:org/repo:quant")
    return match["repo"], match["revision"] or "main", match["quant"]


def resolve_projector(spec: str | None, model_spec: str) -> Path | None:
    """What `--mmproj` names. Without it, the projector in the model's repository, if there is one."""
    if spec is None and model_spec.startswith("hf:"):
        return repository.models_projector(*_repository(model_spec))
    if spec is None or spec == "none":
        return None
    if not spec.startswith("hf:"):
        files.check_gguf(path := Path(os.path.expanduser(spec)).absolute())
        return path
    return repository.projector(*_repository(spec))


def resolve(spec: str) -> ModelFiles:
    """The files that `--model` names, downloaded and converted if they are not cached yet. Raises ModelError."""
    if spec.startswith("hf:"):
        return repository.resolve(*_repository(spec))
    if spec.startswith("synthetic:"):
        from kvrelay_worker.models import synthetic

        return synthetic.resolve(spec.removeprefix("synthetic:"))
    if not spec.strip():
        raise ModelError("no model was given: pass --model a GGUF path or hf:org/repo")
    # Links stay unresolved: their names, not their targets', tell the model's name and its other parts.
    path = Path(os.path.expanduser(spec)).absolute()
    if os.path.isdir(path):
        return folder.resolve(path)
    if not os.path.lexists(path):
        if url := _URL.match(spec):
            raise ModelError(f"{spec} is a web address: write hf:{url[1]}")
        if _REPO.fullmatch(spec) and not spec.lower().endswith(".gguf"):
            raise ModelError(f"{spec} does not exist here: for the Hugging Face repository, write hf:{spec}")
    return files.from_path(path)
