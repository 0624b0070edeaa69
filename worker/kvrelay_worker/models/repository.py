"""`hf:` models. The first successful start locks a commit, so a restart needs no network and never changes weights."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import cache, files, hub, quants
from kvrelay_worker.models.convert import cached
from kvrelay_worker.models.convert.source import SourceModel
from kvrelay_worker.models.files import ModelFiles

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class _Lock:
    """Records the commit that a revision stands for on this machine. `name` is what follows the colon."""

    repo: str
    revision: str
    name: str | None

    @property
    def path(self) -> Path:
        revision, name = quote(self.revision, safe=""), quote((self.name or "").upper(), safe="")
        return cache.home() / "pins" / self.repo / f"{revision}@{name}.json"

    def read(self) -> hub.Listing | None:
        record = cache.recall(self.path)
        if hub.is_commit(record.get("commit")) and isinstance(record.get("files"), list):
            return hub.Listing(self.repo, record["commit"], tuple(map(str, record["files"])))
        return None

    def write_once(self, listing: hub.Listing) -> None:
        if not self.read():
            cache.remember(self.path, {"commit": listing.commit, "files": listing.filenames, "version": 2})

    @property
    def is_of_version_1(self) -> bool:
        """Whether it was written when a default never took a UD- quantization."""
        return self.read() is not None and "version" not in cache.recall(self.path)


def resolve(repo: str, revision: str, quant: str | None) -> ModelFiles:
    """Downloads a repository's model, or converts it, unless that has been done."""
    lock = _Lock(repo, revision, quant)

    def fetch(listing: hub.Listing) -> ModelFiles:
        if variant := _model_in(listing, lock):
            paths, chosen = _download(listing, variant), variant.quant
        else:
            paths, chosen = (_convert(listing, quant),), cached.QUANT
        lock.write_once(listing)
        # Also under the quantization's own name, so that spelling out the default later works offline.
        replace(lock, name=chosen or quant).write_once(listing)
        return ModelFiles(repo.partition("/")[2], paths)

    return _at_a_commit(lock, fetch)


def models_projector(repo: str, revision: str, quant: str | None) -> Path | None:
    """The projector that goes with a repository's model, from the same commit, if there is one."""
    lock = _Lock(repo, revision, quant)

    def fetch(listing: hub.Listing) -> Path | None:
        model, offered = _model_in(listing, lock), quants.projectors(listing.filenames)
        if model:
            offered = quants.beside(model, offered)
        if not offered:
            return None
        path = _download(listing, quants.best_projector(offered))[0]
        lock.write_once(listing)
        return path

    return _at_a_commit(lock, fetch)


def projector(repo: str, revision: str, wanted: str | None) -> Path:
    """A projector that was asked for by its repository, and perhaps its quantization or file name."""
    lock = _Lock(repo, revision, f"mmproj-{wanted or ''}")

    def fetch(listing: hub.Listing) -> Path:
        if not (offered := quants.projectors(listing.filenames)):
            raise ModelError(f"{repo} has no projector: no GGUF file in it has mmproj in its name")
        path = _download(listing, quants.choose(repo, offered, wanted) if wanted else quants.best_projector(offered))[0]
        lock.write_once(listing)
        return path

    return _at_a_commit(lock, fetch)


def _at_a_commit(lock: _Lock, fetch: Callable[[hub.Listing], T]) -> T:
    """Calls `fetch` with the locked commit; or else the hub's newest; or, without the hub, one from its cache."""
    if locked := lock.read():
        try:
            return fetch(locked)
        except hub.GoneError as error:
            raise ModelError(f"{error}, which this machine has locked: delete {lock.path} to ask again") from error
    try:
        newest = hub.list_files(lock.repo, lock.revision)
    except hub.NoAnswerError as error:
        return _from_cache(lock, fetch, error)
    return fetch(newest)


def _from_cache(lock: _Lock, fetch: Callable[[hub.Listing], T], no_answer: ModelError) -> T:
    refusals = []
    for listing in hub.cached_listings(lock.repo, lock.revision):
        try:
            found = fetch(listing)
        except ModelError as refusal:
            refusals.append(refusal)
        else:
            log.warning("without the hub, %s is taken from its cache, at commit %s", lock.repo, listing.commit)
            return found
    if refusals:
        raise ModelError(f"{no_answer} (of the files in the cache, {refusals[0]})") from no_answer
    raise no_answer


def _model_in(listing: hub.Listing, lock: _Lock) -> quants.Variant | None:
    """The GGUF model that the lock's name means, or None if safetensors are to be converted."""
    offered = quants.variants(listing.filenames)
    named = any(lock.name in variant.parts for variant in offered)
    only_drafters = all(variant.is_drafter for variant in offered)
    if not offered or (only_drafters and not named and _source(listing).has_weights):
        return None
    if lock.name is None and lock.is_of_version_1:  # an upgrade must not change the weights
        plain = [variant for variant in offered if variant.quant in quants.DEFAULT_ORDER and not variant.is_drafter]
        offered = plain or offered
    return quants.choose(listing.repo, offered, lock.name)


def _download(listing: hub.Listing, variant: quants.Variant) -> tuple[Path, ...]:
    for part in variant.parts:
        if part not in listing.filenames:
            raise ModelError(f"{listing.repo} lacks {part}, a part of its split model: choose another quantization")
    paths = tuple(hub.download(listing, part) for part in variant.parts)
    for path in paths:
        files.check_gguf(path)
    return paths


def _source(listing: hub.Listing) -> SourceModel:
    return SourceModel(listing.repo, frozenset(listing.filenames), functools.partial(hub.download, listing))


def _convert(listing: hub.Listing, quant: str | None) -> Path:
    source = _source(listing)
    if not source.has_weights:
        raise ModelError(f"{listing.repo} has neither a GGUF model nor model.safetensors: use a GGUF repository of it")
    if quant and quant.upper() != cached.QUANT:
        raise ModelError(
            f"{listing.repo} holds safetensors, which convert to {cached.QUANT} only: "
            f"drop :{quant}, or use a GGUF repository of the model"
        )
    return cached.converted(source, listing.repo, listing.commit)
