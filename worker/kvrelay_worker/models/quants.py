"""Which of a repository's GGUF files a quantization's name means. It works on file names alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import files

# The usual balance of size and quality first, then upward in size.
DEFAULT_ORDER = ("Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "BF16", "F32")

_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|(?:BF|FP?)(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)


@dataclass(frozen=True)
class Variant:
    quant: str | None
    parts: tuple[str, ...]


def variants(filenames: Sequence[str]) -> list[Variant]:
    models = {files.part_names(name) for name in filenames if name.lower().endswith(".gguf")}
    found = [Variant(_quant_in(parts[0]), parts) for parts in sorted(models)]
    return [variant for variant in found if _is_model(variant)]


def _quant_in(filename: str) -> str | None:
    # The last one: a folder or the model's own name may mention another.
    names = _QUANT.findall(files.stem(filename).upper())
    return names[-1] if names else None


def _is_model(variant: Variant) -> bool:
    name = variant.parts[0].rpartition("/")[2].lower()
    # With a quantization beside it, "imatrix" only says how a model was made.
    return "mmproj" not in name and not ("imatrix" in name and variant.quant is None)


def choose(repo: str, offered: Sequence[Variant], wanted: str | None) -> Variant:
    """`wanted` is a quantization or a file's name."""
    if wanted is None:
        ranked = ([variant for variant in offered if variant.quant == quant] for quant in DEFAULT_ORDER)
        matches = next(filter(None, ranked), list(offered) if len(offered) == 1 else [])
    else:
        matches = [variant for variant in offered if variant.quant == wanted.upper() or wanted in variant.parts]
    if len(matches) == 1:
        return matches[0]
    if matches:
        names = ", ".join(variant.parts[0] for variant in matches)
        raise ModelError(f"{repo} has several {matches[0].quant} models: write hf:{repo}:FILE with one of {names}")
    names = ", ".join(sorted({variant.quant or variant.parts[0] for variant in offered}))
    raise ModelError(f"{repo} has no {wanted or 'default quantization'}: write hf:{repo}:QUANT with one of {names}")


def choose_projector(repo: str, filenames: Sequence[str], wanted: str | None) -> Variant | None:
    names = sorted(name for name in filenames if name.lower().endswith(".gguf") and "mmproj" in name.lower())
    offered = [Variant(_quant_in(name), (name,)) for name in names]
    if offered and wanted:
        return choose(repo, offered, wanted)
    # A projector is small, and loses more from quantization than a language model does.
    ranked = (variant for quant in ("F16", "BF16", "Q8_0", "F32") for variant in offered if variant.quant == quant)
    return next(ranked, offered[0] if offered else None)
