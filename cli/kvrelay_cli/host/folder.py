"""Follows a folder of models. A change counts once the files have stood still, since a copy takes time."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import click

from kvrelay_cli.host import layout, model_flags
from kvrelay_cli.host.layout import Entry
from kvrelay_cli.host.model_flags import Flags
from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import files

log = logging.getLogger(__name__)

QUIET_S = 1.0
# As deep as PUBLISHER/REPOSITORY/QUANTIZATION/FILE.
_MOST_SUBFOLDERS = 3


class _Stamp(NamedTuple):
    inode: int
    size: int
    mtime_ns: int
    # It also moves with a chmod, which may cure a failure, and with a new hard link. Neither changes the model.
    ctime_ns: int


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class Offer:
    """One model, as its files stood when they were read."""

    name: str
    entry: Entry
    paths: tuple[Path, ...]
    # Its worker's, but for those that depend on the room and ports that it gets.
    flags: Flags
    # Of all the files that were read or are named.
    stamps: dict[Path, _Stamp | None]
    # Differs between two offers if a worker for one will not do for the other.
    version: object
    aliases: tuple[str, ...] = ()
    refusal: str = ""

    @property
    def size_bytes(self) -> int:
        return sum(stamp.size for path in self.paths if (stamp := self.stamps[path]))

    @property
    def weights(self) -> list[Path]:
        """Its GGUF files, and the projector, adapters and draft model that its flags name."""
        return [path for path in self.stamps if path.suffix.lower() == ".gguf"]


@dataclass(frozen=True)
class Listing:
    offers: dict[str, Offer] = field(default_factory=dict)
    # Models whose files are changing. Their offers are the earlier ones, or are not there yet.
    unsettled: frozenset[str] = frozenset()


def _filenames(folder: Path, depth: int = 0) -> Iterator[str]:
    """Hidden files are left out, as are names that are not text. Raises OSError for the top folder only."""
    with os.scandir(folder) as listing:
        children = [child for child in listing if child.name.isprintable() and not child.name.startswith(".")]
    for child in children:
        if not os.path.isdir(child.path):
            yield child.name
        elif depth < _MOST_SUBFOLDERS and os.access(child.path, os.R_OK | os.X_OK):
            yield from (f"{child.name}/{name}" for name in _filenames(Path(child.path), depth + 1))


def _without_adapters(offers: dict[str, Offer]) -> dict[str, Offer]:
    """A GGUF file that a model has as its adapter or projector is no model."""
    taken: set[str] = set()
    for offer in offers.values():
        parts = {name: offer.flags.get(name) for name in ("lora", "lora_scaled", "mmproj")}
        taken |= {*map(os.path.abspath, model_flags.named_files(parts))} - {str(offer.paths[0])}
    return {name: offer for name, offer in offers.items() if str(offer.paths[0]) not in taken}


def _with_sole_aliases(offers: dict[str, Offer], holders: Mapping[str, str]) -> dict[str, Offer]:
    """Refuses a model whose alias is another's name or alias. The model that has held an alias keeps it."""
    claims = defaultdict[str, set[str]](set)
    for name, offer in offers.items():
        for claimed in (name, *offer.aliases):
            claims[claimed].add(name)
    checked = {}
    for name, offer in sorted(offers.items()):
        shared = [alias for alias in offer.aliases if len(claims[alias]) > 1]
        if taken := [alias for alias in shared if alias in offers or holders.get(alias) != name]:
            rival = min(claims[taken[0]] - {name})
            refusal = f"{offer.entry.flags_file}: the alias {taken[0]!r} is a name of the model {rival}"
            offer = replace(offer, aliases=tuple(each for each in offer.aliases if each not in taken), refusal=refusal)
        checked[name] = offer
    return checked


class Folder:
    """A folder of models, whose workers get `defaults` for the flags that their own files leave out."""

    def __init__(self, path: Path, defaults: Mapping[str, Any]) -> None:
        self.path, self._defaults = Path(os.path.abspath(path)), defaults
        self._filenames: list[str] = []
        self._entries: dict[str, Entry] = {}
        self._unused: set[str] = set()
        self._seen: dict[str, Offer] = {}
        self._settled: dict[str, Offer] | None = None
        self._changed_s: dict[str, float] = {}
        # By alias: the model that the last scan gave it to.
        self._holders: dict[str, str] = {}

    def scan(self, now_s: float) -> Listing:
        """Looks at the files, which blocks. The first scan takes them as they are. Raises OSError."""
        self._list_files()
        seen = {name: self._offer(name, entry) for name, entry in self._entries.items()}
        if self._settled is None:
            self._settled = dict(seen)
        else:
            names = seen.keys() | self._seen.keys()
            self._changed_s |= {name: now_s for name in names if seen.get(name) is not self._seen.get(name)}
        self._seen = seen
        for name in [name for name, changed_s in self._changed_s.items() if now_s - changed_s >= QUIET_S]:
            del self._changed_s[name]
            self._settled.pop(name, None)
            if name in seen:
                self._settled[name] = seen[name]
        offers = _with_sole_aliases(_without_adapters(self._settled), self._holders)
        self._holders = {alias: name for name, offer in offers.items() for alias in offer.aliases}
        return Listing(offers, frozenset(self._changed_s))

    def _list_files(self) -> None:
        if (filenames := sorted(_filenames(self.path))) == self._filenames:
            return
        self._filenames, self._entries = filenames, layout.entries(filenames)
        unused = set(layout.unused(filenames, self._entries))
        for name in sorted(unused - self._unused):
            log.warning("%s is not named after a model beside it, so no model takes it by itself", self.path / name)
        self._unused = unused

    def _offer(self, name: str, entry: Entry) -> Offer:
        """The last scan's own object, if nothing has changed."""
        last = self._seen.get(name)
        if last and last.entry == entry and all(_stamp(path) == stamp for path, stamp in last.stamps.items()):
            return last
        paths = tuple(self.path / part for part in entry.parts)
        flags_file = self.path / entry.flags_file if entry.flags_file else None
        # Before they are read, so that the next scan finds a change that comes meanwhile.
        stamps = {path: _stamp(path) for path in (*paths, flags_file) if path}
        flags, refusal = self._flags(name, entry), entry.refusal
        try:
            flags |= model_flags.read(flags_file) if flags_file else {}
        except (click.BadParameter, OSError) as error:
            refusal = refusal or str(error)
            # Its worker serves on, and must keep its aliases and its adapters.
            if settled := (self._settled or {}).get(name):
                flags = {**settled.flags, "alias": ",".join(settled.aliases)}
        try:
            files.from_path(paths[0])
        except (ModelError, OSError) as error:
            refusal = refusal or str(error)
        aliases = dict.fromkeys(alias.strip() for alias in (flags.pop("alias", None) or "").split(","))
        stamps |= {path: _stamp(path) for path in model_flags.named_files(flags)}
        if missing := next((path for path, stamp in stamps.items() if stamp is None), None):
            refusal = refusal or f"{missing} does not exist"
        contents = [stamp and stamp._replace(ctime_ns=0) for path, stamp in stamps.items() if path != flags_file]
        return Offer(
            name=name,
            entry=entry,
            paths=paths,
            flags=flags,
            stamps=stamps,
            version=(flags, contents),
            aliases=tuple(alias for alias in aliases if alias not in ("", name)),
            refusal=refusal,
        )

    def _flags(self, name: str, entry: Entry) -> Flags:
        flags = dict(self._defaults)
        if entry.projector and flags.get("mmproj") != "none":
            flags["mmproj"] = str(self.path / entry.projector)
        if flags.get("cache_dir"):
            # In a shared folder, a model would evict the pages of those that are not loaded.
            flags["cache_dir"] = os.path.join(flags["cache_dir"], name)
        return flags
