"""The operator's changes to a model's rotary embedding. They change every cached K, so the fingerprint states them."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np


@dataclass(frozen=True)
class Rope:
    """None keeps the model's value. The names are those of llama.cpp's context parameters."""

    rope_scaling_type: str | None = None
    rope_freq_base: float | None = None
    rope_freq_scale: float | None = None
    yarn_orig_ctx: int | None = None
    yarn_ext_factor: float | None = None
    yarn_attn_factor: float | None = None
    yarn_beta_fast: float | None = None
    yarn_beta_slow: float | None = None

    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    def apply(self, params: Any) -> None:
        for name, value in self._given().items():
            scaling = isinstance(value, str)
            setattr(params, name, getattr(llama_cpp, f"LLAMA_ROPE_SCALING_TYPE_{value.upper()}") if scaling else value)

    def describe(self) -> str:
        # As llama.cpp holds them, so that --rope-scale 3 equals --rope-freq-scale 0.33333334.
        words = [
            f"{name}={value if name in _EXACT_KINDS else np.float32(value)!s}" for name, value in self._given().items()
        ]
        return " ".join(words) or "the model's"

    @classmethod
    def parse(cls, description: str) -> "Rope":
        pairs = (word.rstrip(",").split("=") for word in description.split() if "=" in word)
        values: dict[str, Any] = {name: _EXACT_KINDS.get(name, float)(value) for name, value in pairs}
        return cls(**values)

    def reach(self, trained_tokens: int, original_tokens: int) -> int:
        """The length that the model is good for, once scaled."""
        if self.rope_freq_scale is None or self.rope_scaling_type == "none":
            return trained_tokens
        return round((self.yarn_orig_ctx or original_tokens) / self.rope_freq_scale)


_EXACT_KINDS: dict[str, type] = {"rope_scaling_type": str, "yarn_orig_ctx": int}
