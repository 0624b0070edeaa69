"""`hf:` models. The first successful start locks a commit, so a restart needs no network and never changes weights."""

import functools
from pathlib import Path
from urllib.parse import quote

from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import cache, files, hub, quants
from kvrelay_worker.models.convert import cached
from kvrelay_worker.models.convert.source import SourceModel
from kvrelay_worker.models.files import ModelFiles


def resolve(repo: str, revision: str, quant: str | None) -> ModelFiles:
    listing = _locked(repo, revision, quant) or hub.list_files(repo, revision)
    if offered := quants.variants(listing.filenames):
        variant = quants.choose(repo, offered, quant)
        paths, chosen = _download(listing, variant), variant.quant
    else:
        paths, chosen = (_convert(listing, quant),), cached.QUANT
    # Also under the quantization's own name, so that spelling out the default later works offline.
    for name in {quant, chosen or quant}:
        _lock(listing, revision, name)
    return ModelFiles(repo.partition("/")[2], paths)


def projector(repo: str, revision: str, lock_name: str | None, wanted: str | None) -> Path | None:
    """Under a model's own `lock_name`, it comes from the same commit as the model."""
    listing = _locked(repo, revision, lock_name) or hub.list_files(repo, revision)
    if (variant := quants.choose_projector(repo, listing.filenames, wanted)) is None:
        return None
    path = _download(listing, variant)[0]
    _lock(listing, revision, lock_name)
    return path


def _lock(listing: hub.Listing, revision: str, name: str | None) -> None:
    if not _locked(listing.repo, revision, name):
        cache.remember(_lock_path(listing.repo, revision, name), {"commit": listing.commit, "files": listing.filenames})


def _lock_path(repo: str, revision: str, quant: str | None) -> Path:
    return cache.home() / "pins" / repo / f"{quote(revision, safe='')}@{quote((quant or '').upper(), safe='')}.json"


def _locked(repo: str, revision: str, quant: str | None) -> hub.Listing | None:
    record = cache.recall(_lock_path(repo, revision, quant))
    if hub.is_commit(record.get("commit")) and isinstance(record.get("files"), list):
        return hub.Listing(repo, record["commit"], tuple(map(str, record["files"])))
    return None


def _download(listing: hub.Listing, variant: quants.Variant) -> tuple[Path, ...]:
    for part in variant.parts:
        if part not in listing.filenames:
            raise ModelError(f"{listing.repo} lacks {part}, a part of its split model: choose another quantization")
    paths = tuple(hub.download(listing, part) for part in variant.parts)
    for path in paths:
        files.check_gguf(path)
    return paths


def _convert(listing: hub.Listing, quant: str | None) -> Path:
    source = SourceModel(listing.repo, frozenset(listing.filenames), functools.partial(hub.download, listing))
    if not source.has_weights:
        raise ModelError(f"{listing.repo} has neither a GGUF model nor model.safetensors: use a GGUF repository of it")
    if quant and quant.upper() != cached.QUANT:
        raise ModelError(
            f"{listing.repo} holds safetensors, which convert to {cached.QUANT} only: "
            f"drop :{quant}, or use a GGUF repository of the model"
        )
    return cached.converted(source, listing.repo, listing.commit)
