"""Chooses tokens from rows of logits. A choice depends only on the row, the tokens so far, the seed and the index."""

import ctypes
import struct
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, Protocol

import llama_cpp
import numpy as np
import xxhash

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.limits import REPEAT_WINDOW_TOKENS
from kvrelay_worker.engine.budget import ReasoningBudget
from kvrelay_worker.engine.context import Logits
from kvrelay_worker.engine.vocabulary import Vocabulary

_BAN_BIAS = -100.0
# Below this, logits divided by the temperature can overflow, and the result is greedy anyway.
_GREEDY_TEMPERATURE = 1e-5
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class Constraint(Protocol):
    def mask(self, logits: Logits) -> None: ...

    def accept(self, token: int) -> None: ...


class Sampler:
    def __init__(
        self,
        vocabulary: Vocabulary,
        settings: pb.Sampling,
        choice: int,
        prompt: Sequence[int],
        accepted: Sequence[int],
        constraint: Constraint | None = None,
        budget: ReasoningBudget | None = None,
    ) -> None:
        """`constraint` and `budget` have already accepted the tokens in `accepted`."""
        self._settings, self._choice, self._constraint, self._budget = settings, choice, constraint, budget
        self._index = len(accepted)
        self._counts = Counter(accepted)
        self._recent = deque([*prompt[-REPEAT_WINDOW_TOKENS:], *accepted], maxlen=REPEAT_WINDOW_TOKENS)
        self._repeat = settings.repeat_penalty if settings.HasField("repeat_penalty") else 1.0
        self._counts_matter = bool(settings.presence_penalty or settings.frequency_penalty)

        vocabulary.check(list(settings.logit_bias), "logit_bias")
        bias = {token: -np.inf if value <= _BAN_BIAS else value for token, value in settings.logit_bias.items()}
        # A finished grammar allows nothing but an end token.
        ignored = vocabulary.ends if settings.ignore_eos and constraint is None else frozenset()
        bias |= dict.fromkeys(vocabulary.suppressed | ignored, -np.inf)
        self._bias_ids = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)
        self._adjusts = bool(bias or constraint or self._counts_matter or self._repeat != 1.0)

        temperature = settings.temperature if settings.HasField("temperature") else 1.0
        self._greedy = temperature < _GREEDY_TEMPERATURE or settings.top_k == 1
        if not self._greedy:
            self._filters = _filter_chain(settings, temperature)
            weakref.finalize(self, llama_cpp.llama_sampler_free, self._filters)
            self._ids = np.arange(vocabulary.size, dtype=np.int32)
            self._candidates = np.zeros(vocabulary.size, _CANDIDATE)
            self._array = llama_cpp.llama_token_data_array(
                data=self._candidates.ctypes.data_as(llama_cpp.llama_token_data_p)
            )

    def sample(self, row: Logits) -> int:
        """Leaves `row` as it is."""
        if (narrowed := self._narrowed(row)) is not None:
            row = narrowed
        elif self._adjusts:
            row = self._adjusted(row)
            if row.max() == -np.inf:
                raise InvalidRequestError("logit_bias and the constraint together allow no token")
        token = int(row.argmax()) if self._greedy else self._draw(row)
        self._index += 1
        self._counts[token] += 1
        self._recent.append(token)
        if self._constraint:
            self._constraint.accept(token)
        if self._budget:
            self._budget.accept(token)
        return token

    def _narrowed(self, original: Logits) -> Logits | None:
        """The row with only what a spent budget allows. That overrules biases and penalties, but not a grammar."""
        if not self._budget or not (choices := list(self._budget.choices())):
            return None
        row = np.full_like(original, -np.inf)
        row[choices] = original[choices]
        if self._constraint:
            self._constraint.mask(row)
        return row if row.max() > -np.inf else None

    def _adjusted(self, original: Logits) -> Logits:
        row = original.copy()
        row[self._bias_ids] += self._bias
        if self._repeat != 1.0:
            ids = np.fromiter(set(self._recent), np.intp)
            row[ids] = np.where(row[ids] > 0, row[ids] / self._repeat, row[ids] * self._repeat)
        if self._counts_matter:
            ids, counts = np.fromiter(self._counts, np.intp), np.fromiter(self._counts.values(), np.float32)
            row[ids] -= self._settings.presence_penalty + self._settings.frequency_penalty * counts
        if self._constraint:
            self._constraint.mask(row)
        return row

    def _draw(self, row: Logits) -> int:
        # llama.cpp's filters reorder and shorten the candidates in place.
        self._candidates["id"], self._candidates["logit"] = self._ids, row
        self._array.size, self._array.selected, self._array.sorted = len(row), -1, False
        candidates = ctypes.byref(self._array)
        llama_cpp.llama_sampler_apply(self._filters, candidates)
        # A generator of its own for each token, so that any worker can go on from any token.
        seed = xxhash.xxh32_intdigest(struct.pack("<qII", self._settings.seed, self._choice, self._index))
        draw = llama_cpp.llama_sampler_init_dist(seed % llama_cpp.LLAMA_DEFAULT_SEED)  # that value means "random"
        llama_cpp.llama_sampler_apply(draw, candidates)
        llama_cpp.llama_sampler_free(draw)
        token = int(self._candidates["id"][self._array.selected])
        # At the very ends of the unit interval llama.cpp can pick a token of probability zero.
        return token if row[token] > -np.inf else int(row.argmax())


def _filter_chain(settings: pb.Sampling, temperature: float) -> Any:
    params = llama_cpp.llama_sampler_chain_default_params()
    params.no_perf = True
    chain = llama_cpp.llama_sampler_chain_init(params)
    for sampler in (
        llama_cpp.llama_sampler_init_top_k(settings.top_k),
        llama_cpp.llama_sampler_init_top_p(settings.top_p if settings.HasField("top_p") else 1.0, 1),
        llama_cpp.llama_sampler_init_min_p(settings.min_p, 1),
        llama_cpp.llama_sampler_init_temp(temperature),
    ):
        llama_cpp.llama_sampler_chain_add(chain, sampler)
    return chain


def log_softmax(row: Logits) -> Logits:
    shifted: Logits = row - row.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def top_logprobs(row: Logits, token: int, count: int) -> list[tuple[int, float]]:
    """(id, logprob) of `token`, and then of the `count` most likely tokens."""
    logprobs = log_softmax(row)
    count = min(count, len(row))
    top = np.argpartition(logprobs, -count)[-count:] if count else np.empty(0, np.intp)
    ids = [token, *top[np.lexsort((top, -logprobs[top]))].tolist()]
    return list(zip(ids, logprobs[ids].tolist(), strict=True))
