"""From what `--model` says to GGUF files on this machine, and the digest that identifies their content."""

from kvrelay_worker.models.digest import weights_digest
from kvrelay_worker.models.files import ModelFiles
from kvrelay_worker.models.spec import DEFAULT_MODEL, resolve, resolve_projector

__all__ = ["DEFAULT_MODEL", "ModelFiles", "resolve", "resolve_projector", "weights_digest"]
