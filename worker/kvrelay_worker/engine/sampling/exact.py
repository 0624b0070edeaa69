"""The draw of `--exact`, through llama.cpp's own samplers.

It sorts the vocabulary, but gives bit for bit the tokens of every earlier release, so a stream may move among them.
"""

import ctypes
import weakref

import llama_cpp
import numpy as np

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.sampling import value_of
from kvrelay_worker.engine.context import Logits

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class ExactDraw:
    """Applies top_k, top_p, min_p and the temperature, and draws."""

    def __init__(self, settings: pb.Sampling, n_vocab: int) -> None:
        params = llama_cpp.llama_sampler_chain_default_params()
        params.no_perf = True
        self._filters = llama_cpp.llama_sampler_chain_init(params)
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._filters)
        for sampler in (
            llama_cpp.llama_sampler_init_top_k(settings.top_k),
            llama_cpp.llama_sampler_init_top_p(value_of(settings, "top_p"), 1),
            llama_cpp.llama_sampler_init_min_p(settings.min_p, 1),
            llama_cpp.llama_sampler_init_temp(value_of(settings, "temperature")),
        ):
            llama_cpp.llama_sampler_chain_add(self._filters, sampler)
        self._ids = np.arange(n_vocab, dtype=np.int32)
        self._candidates = np.zeros(n_vocab, _CANDIDATE)
        self._array = llama_cpp.llama_token_data_array(
            data=self._candidates.ctypes.data_as(llama_cpp.llama_token_data_p)
        )

    def __call__(self, row: Logits, seed: int) -> int:
        # llama.cpp's filters reorder and shorten the candidates in place.
        self._candidates["id"], self._candidates["logit"] = self._ids, row
        self._array.size, self._array.selected, self._array.sorted = len(row), -1, False
        candidates = ctypes.byref(self._array)
        llama_cpp.llama_sampler_apply(self._filters, candidates)
        draw = llama_cpp.llama_sampler_init_dist(seed)
        llama_cpp.llama_sampler_apply(draw, candidates)
        llama_cpp.llama_sampler_free(draw)
        token = int(self._candidates["id"][self._array.selected])
        # At the very ends of the unit interval llama.cpp can pick a token of probability zero.
        return token if row[token] > -np.inf else int(row.argmax())
