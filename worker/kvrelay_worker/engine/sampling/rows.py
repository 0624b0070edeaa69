"""Arithmetic on rows of logits. A row may have 250,000 values, so each function makes few passes and sorts none."""

import ctypes
import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from kvrelay_worker.engine import library
from kvrelay_worker.engine.context import Logits

Indices = NDArray[np.intp]

_BLOCK = 128


@functools.cache
def _exponentiate() -> Callable[[int, int, int, float], float]:
    """ggml's kernel that subtracts, exponentiates and sums in one pass, in a quarter of numpy's time."""
    arguments = (ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_float)
    kernel: Callable[[int, int, int, float], float] = library.backend_function(
        "CPU", "ggml_vec_soft_max_f32", ctypes.c_double, *arguments
    )
    return kernel


def is_finite(row: Logits) -> bool:
    """Whether one row, or an array of them, is free of NaN and infinity. Either would carry over into the sum."""
    return math.isfinite(np.einsum("i->", row.reshape(-1)))


def weigh(row: Logits, top: float) -> tuple[Logits, float]:
    """exp(row - top), and its sum. `top` is the row's highest value."""
    row, weights = np.ascontiguousarray(row, np.float32), np.empty(len(row), np.float32)
    return weights, _exponentiate()(len(row), weights.ctypes.data, row.ctypes.data, top)


def highest(row: Logits, count: int) -> Indices:
    """The indices of the `count` highest values, ascending. Among equal values, the first win."""
    if count >= len(row):
        return np.arange(len(row))
    if count <= 1:
        return np.array([row.argmax()])[:count]
    # Fold the row into columns. So many of their maxima are at least `floor`, so nothing below it is wanted.
    depth = max(min(_BLOCK, len(row) // (8 * count)), 1)
    maxima = row[: len(row) // depth * depth].reshape(depth, -1).max(axis=0)
    floor = np.partition(maxima, -count)[-count]
    indices = np.flatnonzero(row >= floor)
    values = row[indices]
    best: Indices = indices[down_to(values, np.partition(values, -count)[-count], count)]
    return best


def down_to(values: Logits, least: float, count: int) -> Indices:
    """As `highest`, where the lowest of those values is known to be `least`."""
    indices = np.flatnonzero(values >= least)
    if surplus := len(indices) - count:
        indices = np.delete(indices, np.flatnonzero(values[indices] == least)[-surplus:])
    return indices


def index_at(weights: Logits, fraction: float) -> int:
    """Where the running sum of `weights` passes that fraction of the whole. Never at a weight of zero."""
    start = 0
    if len(weights) > 16 * _BLOCK:
        whole = len(weights) // _BLOCK * _BLOCK
        sums = np.append(np.einsum("ij->i", weights[:whole].reshape(-1, _BLOCK)), weights[whole:].sum())
        block, fraction = _locate(sums, fraction)
        start = block * _BLOCK
        weights = weights[start : start + _BLOCK]
    return start + _locate(weights, fraction)[0]


def _locate(weights: Logits, fraction: float) -> tuple[int, float]:
    """The weight in which that fraction of their sum falls, and how far into it."""
    running = weights.astype(np.float64).cumsum()
    target = min(fraction * running[-1], math.nextafter(running[-1], 0))
    index = int(running.searchsorted(target, side="right"))
    before = running[index - 1] if index else 0.0
    return index, float((target - before) / (running[index] - before))


def _normalizer(row: Logits) -> tuple[np.float32, np.float32]:
    top = row.max()
    return top, np.float32(math.log(weigh(row, top)[1]))


def log_softmax(row: Logits) -> Logits:
    top, log_total = _normalizer(row)
    logprobs: Logits = row - top - log_total
    return logprobs


def top_logprobs(row: Logits, token: int, count: int) -> list[tuple[int, float]]:
    """(id, logprob) of `token`, and then of the `count` most likely tokens."""
    top, log_total = _normalizer(row)
    best = highest(row, count)
    ids = np.append(token, best[np.argsort(-row[best], kind="stable")])
    return list(zip(ids.tolist(), (row[ids] - top - log_total).tolist(), strict=True))
