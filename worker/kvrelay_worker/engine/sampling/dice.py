"""An answer's random numbers. Each token has a generator of its own, so that any worker can go on from any token."""

import functools
import struct

import llama_cpp
import numpy as np
import xxhash


class Dice:
    """The random numbers of one choice of a request, at the token `index`."""

    def __init__(self, seed: int, choice: int, index: int) -> None:
        self._seed, self._choice, self.index = seed, choice, index

    def token_seed(self) -> int:
        digest = xxhash.xxh32_intdigest(struct.pack("<qII", self._seed, self._choice, self.index))
        return digest % int(llama_cpp.LLAMA_DEFAULT_SEED)  # to llama.cpp, that value means "random"

    @functools.cached_property
    def _generator(self) -> tuple[np.random.MT19937, np.random.RandomState]:
        bits = np.random.MT19937(0)
        return bits, np.random.RandomState(bits)

    def fraction(self, which: int = 0) -> float:
        """One of this token's numbers between 0 and 1. The first is the one that llama.cpp would draw."""
        bits, seeder = self._generator
        seeder.seed(self.token_seed())
        low, high = bits.random_raw(2 * which + 2)[-2:].tolist()
        return float(low + (high << 32)) / 2**64
