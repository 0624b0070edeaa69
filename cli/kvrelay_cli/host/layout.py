"""Which of a folder's files are models, and which projector and TOML file go with each. It works on names alone."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from kvrelay_worker.models import files, quants
from kvrelay_worker.models.quants import Variant


class Entry(NamedTuple):
    """One model's files, relative to the folder."""

    parts: tuple[str, ...]
    projector: str | None
    flags_file: str | None
    # Why it cannot be served, if its files' names say so.
    refusal: str = ""


def _family(variant: Variant) -> str:
    """The name that a model's quantizations and its projectors have in common."""
    name = files.stem(variant.path.name).upper().replace("MMPROJ", "").replace(variant.quant or "", "")
    return re.sub(r"[\W_]+", "", name).removesuffix("MODEL")


def _projector(model: Variant, models: Sequence[Variant], projectors: Sequence[Variant]) -> str | None:
    """One that is named after the model, or else one in a folder that holds no other model's family."""
    near = quants.beside(model, projectors)
    fitting = [each for each in near if _family(each) == _family(model)]
    if near and not fitting:
        home = near[0].path.parent
        home = home.parent if home.name.lower() == "mmproj" else home
        if all(_family(other) == _family(model) for other in models if other.path.is_relative_to(home)):
            # At the top, one with another model's name may just have been copied before that model.
            fitting = [each for each in near if home.name or not _family(each)]
    return quants.best_projector(fitting).parts[0] if fitting else None


def _flags_files(model: Variant, tomls: dict[str, list[str]]) -> list[str]:
    first = model.path
    stems = dict.fromkeys([files.stem(first.name), first.stem, first.name])
    return [name for stem in stems for name in tomls.get(str(first.with_name(stem)), ())]


def _refusal(name: str, namesakes: Sequence[Variant], flags_files: Sequence[str]) -> str:
    if len(namesakes) > 1:
        return f"{' and '.join(each.parts[0] for each in namesakes)} have the same name: rename one"
    if "," in name or name != name.strip():
        return f"{namesakes[0].parts[0]}: a model's name cannot have a comma, or begin or end with a space: rename it"
    if len(flags_files) > 1:
        return f"{' and '.join(flags_files)} both hold its flags: keep one"
    return ""


def entries(filenames: Sequence[str]) -> dict[str, Entry]:
    """The models among the files, by name."""
    models, projectors = quants.variants(filenames), quants.projectors(filenames)
    tomls, by_name = defaultdict[str, list[str]](list), defaultdict[str, list[Variant]](list)
    for path in map(PurePosixPath, filenames):
        if path.suffix.lower() == ".toml":
            tomls[str(path.with_suffix(""))].append(str(path))
    for model in models:
        by_name[files.stem(model.path.name)].append(model)
    found = {}
    for name, namesakes in by_name.items():
        model = namesakes[0]
        flags_files = _flags_files(model, tomls)
        found[name] = Entry(
            parts=model.parts,
            projector=_projector(model, models, projectors),
            flags_file=next(iter(flags_files), None),
            refusal=_refusal(name, namesakes, flags_files),
        )
    return found


def unused(filenames: Sequence[str], found: dict[str, Entry]) -> list[str]:
    """The TOML files that go with no model, and the projectors of folders in which none does."""
    flags_files = {entry.flags_file for entry in found.values()}
    folders = {PurePosixPath(entry.projector).parent for entry in found.values() if entry.projector}
    return [
        *(name for name in filenames if name.lower().endswith(".toml") and name not in flags_files),
        *(each.parts[0] for each in quants.projectors(filenames) if each.path.parent not in folders),
    ]
