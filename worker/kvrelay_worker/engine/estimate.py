"""What a model would need of each device, from dry runs: llama.cpp plans every allocation and makes none."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import llama_cpp

from kvrelay_worker.engine import library
from kvrelay_worker.engine.breakdown import breakdown
from kvrelay_worker.engine.fit import HOST, Needs, Usage
from kvrelay_worker.engine.layout import EngineOptions, lay_out
from kvrelay_worker.engine.offload import Offload
from kvrelay_worker.engine.shape import ContextShape, open_context
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import ModelError
from kvrelay_worker.models.files import part_names

# Even a dry context keeps a record of each cell, so a larger one is extrapolated.
_MOST_DRY_CELLS = 1 << 20
_CELL_RECORD_BYTES = 52
_LOGIT_BYTES = 4


def _sum(*parts: Needs) -> Needs:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: sum((part.get(name, Usage()) for part in parts), Usage()) for name in names}


def _without_weights(needs: Needs) -> Needs:
    return {name: dataclasses.replace(usage, weights=0) for name, usage in needs.items()}


@library.trial()
def _dry_context(weights: Weights, shape: ContextShape, mtp: bool) -> Needs:
    contexts = [open_context(weights, shape)]
    try:
        needs = breakdown(contexts[0])
        if mtp and llama_cpp.llama_model_n_layer_nextn(weights.handle):
            contexts.append(open_context(weights, dataclasses.replace(shape, snapshots=0), contexts[0]))
            needs = _sum(needs, _without_weights(breakdown(contexts[1])))
    finally:
        for context in reversed(contexts):
            llama_cpp.llama_free(context)
    # llama.cpp's account leaves these out.
    records = 0 if weights.is_recurrent else shape.cells * _CELL_RECORD_BYTES
    logits = shape.outputs * weights.vocabulary_size * _LOGIT_BYTES
    return _sum(needs, {HOST: Usage(0, len(contexts) * records, len(contexts) * logits)})


def _one_context(weights: Weights, shape: ContextShape, mtp: bool) -> Needs:
    if shape.cells <= _MOST_DRY_CELLS:
        return _dry_context(weights, shape, mtp)
    half = _MOST_DRY_CELLS // 2
    small, large = (_dry_context(weights, dataclasses.replace(shape, cells=n * half), mtp) for n in (1, 2))

    def extend(low: Usage, high: Usage) -> Usage:
        pairs = zip(dataclasses.astuple(low), dataclasses.astuple(high), strict=True)
        return Usage(*(a + (b - a) * (shape.cells - half) // half for a, b in pairs))

    return {name: extend(small[name], large[name]) for name in large}


def _by_tensor_split(needs: Needs, weights: Weights) -> Needs:
    """llama.cpp counts the GPUs of a tensor split as one. Each has a share of weights and state, and all buffers."""
    joined = sum((usage for name, usage in needs.items() if name != HOST), Usage())
    given = [*weights.offload.tensor_split, *[0.0] * len(weights.devices)][: len(weights.devices)]
    shares = given if any(given) else [1.0] * len(given)
    return {HOST: needs[HOST]} | {
        gpu.name: Usage(
            int(joined.weights * share / sum(shares)), int(joined.state * share / sum(shares)), joined.buffers
        )
        for gpu, share in zip(weights.devices, shares, strict=True)
    }


def needs_of(weights: Weights, options: EngineOptions, *, mtp: bool = False) -> Needs:
    """The memory that an engine with these options would take. `weights` must be dry."""
    layout = lay_out(weights, options)
    first = _one_context(weights, layout.shape, mtp)
    needs = _sum(first, *[_without_weights(first)] * (layout.contexts - 1))
    return _by_tensor_split(needs, weights) if weights.offload.split_mode == "tensor" else needs


def _needs_beside(parts: Sequence[Path], offload: Offload, options: EngineOptions, device: str) -> Needs:
    try:
        with contextlib.closing(Weights(parts, offload, dry=True)) as draft:
            return needs_of(draft, options)
    except ModelError:  # a projector, an adapter, or a draft model that works on its target's state
        return {device: Usage(sum(part.stat().st_size for part in parts if part.exists()))}


class Estimator:
    """Estimates the memory of a model and of the files loaded `beside` it, which go on its GPUs if it uses any."""

    def __init__(self, paths: Sequence[Path], weights: Weights, beside: Sequence[Path], *, mtp: bool) -> None:
        """`weights` are dry ones of `paths`. They are closed and replaced for each other offload."""
        self._paths, self.weights, self._mtp = paths, weights, mtp
        self._beside = list(dict.fromkeys(tuple(map(path.with_name, part_names(path.name))) for path in beside))
        self._needs_beside = functools.cache(_needs_beside)

    def needs(self, offload: Offload, options: EngineOptions) -> Needs:
        if offload != self.weights.offload:
            self.weights.close()
            self.weights = Weights(self._paths, offload, mtp=self._mtp, dry=True)
        gpus = self.weights.gpus
        near, device = Offload(None if gpus else 0, offload.devices), gpus[0] if gpus else HOST
        others = (self._needs_beside(parts, near, options, device) for parts in self._beside)
        return _sum(needs_of(self.weights, options, mtp=self._mtp), *others)

    def close(self) -> None:
        self.weights.close()
