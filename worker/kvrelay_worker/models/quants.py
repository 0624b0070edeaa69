"""Which of a repository's GGUF files a quantization's name means. It works on file names alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import files

# The usual balance of size and quality first, then upward in size.
DEFAULT_ORDER = ("Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "BF16", "F32")
_PROJECTOR_ORDER = ("F16", "BF16", "Q8_0", "F32")
# Files that draft tokens for a model. As in llama.cpp, case counts: "Model-MTP-Q4_K_M" is a model with its drafter.
_DRAFTERS = ("mtp", "dflash", "eagle3", "dspark")

_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|(?:BF|FP?)(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)


@dataclass(frozen=True)
class Variant:
    """One GGUF file, or the parts of a split one, with the quantization that its name gives."""

    quant: str | None
    parts: tuple[str, ...]

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self.parts[0])

    @property
    def is_drafter(self) -> bool:
        folders = [folder.lower() for folder in self.path.parent.parts]
        return any(f"{kind}-" in self.path.name or kind in folders for kind in _DRAFTERS)


def variants(filenames: Sequence[str]) -> list[Variant]:
    """The models and drafters among the files. Projectors and importance matrices are left out."""
    models = {files.part_names(name) for name in filenames if name.lower().endswith(".gguf")}
    found = [Variant(_quant_in(parts[0]), parts) for parts in sorted(models)]
    return [variant for variant in found if _holds_a_model(variant)]


def _quant_in(filename: str) -> str | None:
    # The last one: a folder or the model's own name may mention another.
    names = _QUANT.findall(files.stem(filename).upper())
    return names[-1] if names else None


def _holds_a_model(variant: Variant) -> bool:
    name = variant.path.name.lower()
    # With a quantization beside it, "imatrix" only says how a model was made.
    return "mmproj" not in name and not ("imatrix" in name and variant.quant is None)


def _with_quant(offered: Sequence[Variant], quant: str) -> list[Variant]:
    """Those with just this quantization, or else with its dynamic kind, as UD-Q4_K_M is of Q4_K_M."""
    exact = [variant for variant in offered if variant.quant == quant]
    return exact or [variant for variant in offered if variant.quant == f"UD-{quant}"]


def _with_tag(offered: Sequence[Variant], tag: str) -> list[Variant]:
    """Those with this quantization, or else with the tag as a whole word of their path."""
    word = re.compile(rf"(?:^|[-./]){re.escape(tag)}[.-]", re.IGNORECASE)
    return _with_quant(offered, tag.upper()) or [variant for variant in offered if word.search(variant.parts[0])]


def _default(offered: Sequence[Variant]) -> list[Variant]:
    for quant in DEFAULT_ORDER:
        if matches := _with_quant(offered, quant):
            return matches
    return list(offered) if len(offered) == 1 else []


def choose(repo: str, offered: Sequence[Variant], wanted: str | None) -> Variant:
    """The variant that `wanted` means: a file's name, a tag, or None (the default). Only a name takes a drafter."""
    if named := [variant for variant in offered if wanted in variant.parts]:
        return named[0]
    models = [variant for variant in offered if not variant.is_drafter]
    if not models:
        names = ", ".join(variant.parts[0] for variant in offered)
        raise ModelError(f"{repo} has only drafters for another model: to take one, write hf:{repo}:FILE with {names}")
    matches = _default(models) if wanted is None else _with_tag(models, wanted)
    if len(matches) == 1:
        return matches[0]
    if matches:
        names = ", ".join(variant.parts[0] for variant in matches)
        tag = wanted or matches[0].quant
        raise ModelError(f"{repo} has several {tag} models: write hf:{repo}:FILE with one of {names}")
    names = ", ".join(sorted({variant.quant or variant.parts[0] for variant in models}))
    raise ModelError(f"{repo} has no {wanted or 'default quantization'}: write hf:{repo}:QUANT with one of {names}")


def projectors(filenames: Sequence[str]) -> list[Variant]:
    names = sorted(name for name in filenames if name.lower().endswith(".gguf") and "mmproj" in name.lower())
    return [Variant(_quant_in(name), (name,)) for name in names]


def beside(model: Variant, offered: Sequence[Variant]) -> list[Variant]:
    """The projectors in the model's folder, or else in the nearest one above it. Other folders' are for other models.

    A subfolder called mmproj counts as the folder that it is in.
    """

    def home(projector: Variant) -> PurePosixPath:
        folder = projector.path.parent
        return folder.parent if folder.name.lower() == "mmproj" else folder

    for folder in model.path.parents:
        if found := [projector for projector in offered if home(projector) == folder]:
            return found
    return []


def best_projector(offered: Sequence[Variant]) -> Variant:
    """Prefers 16 bits: a projector is small, and loses more from quantization than a language model does."""
    ranked = (variant for quant in _PROJECTOR_ORDER for variant in offered if variant.quant == quant)
    return next(ranked, offered[0])
