"""The Llama architecture: what config.json says, as GGUF metadata and as the tensors that must exist."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from kvrelay_worker.models.convert.source import SourceModel

# llama.cpp runs a Llama's YaRN with these values, whatever the file says.
_YARN_FIXED = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "extrapolation_factor": 1,
    "attn_factor": 1,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}


@dataclass(frozen=True)
class TensorSpec:
    source_name: str
    name: str
    shape: tuple[int, ...]
    required: bool = True
    rotary: bool = False  # its rows are heads that RoPE rotates


class Llama:
    """A source model's hyperparameters. Raises ModelError for those that do not convert."""

    def __init__(self, source: SourceModel) -> None:
        config = source.config()

        def size(key: str, default: int | None = None) -> int:
            value = config.get(key) or default
            if type(value) is not int or not 0 < value < 2**32:
                raise source.damaged(f"config.json has no valid {key}")
            return value

        # The defaults are those of transformers, which may leave a default value out of the file.
        self.n_vocab = size("vocab_size")
        self.n_layers = size("num_hidden_layers")
        self.width = size("hidden_size")
        self.ffn_width = size("intermediate_size")
        self.n_heads = size("num_attention_heads")
        self.n_kv_heads = size("num_key_value_heads", self.n_heads)
        self.head_width = size("head_dim", self.width // self.n_heads)
        self.trained_tokens = size("max_position_embeddings", 2048)
        self.norm_epsilon = float(config.get("rms_norm_eps", 1e-6))
        self.tied = bool(config.get("tie_word_embeddings"))
        self.rope: dict[str, Any] = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self.rope_type = self.rope.get("rope_type") or self.rope.get("type") or "default"
        self.rope_base = float(self.rope.get("rope_theta") or config.get("rope_theta") or 10_000)

        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise source.unsupported(f"the {config['hidden_act']} activation")
        if (self.rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
            raise source.unsupported("RoPE on only a part of each head")
        if self.rope_type not in ("default", "linear", "yarn", "llama3"):
            raise source.unsupported(f"{self.rope_type} RoPE scaling")
        if self.rope_type == "yarn":
            for key, fixed in _YARN_FIXED.items():
                if self.rope.get(key) not in (None, fixed):
                    raise source.unsupported(f"YaRN scaling with its own {key}")

    def write_metadata(self, writer: gguf.GGUFWriter) -> None:
        writer.add_vocab_size(self.n_vocab)
        writer.add_block_count(self.n_layers)
        writer.add_context_length(self.trained_tokens)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.ffn_width)
        writer.add_head_count(self.n_heads)
        writer.add_head_count_kv(self.n_kv_heads)
        writer.add_key_length(self.head_width)
        writer.add_value_length(self.head_width)
        writer.add_layer_norm_rms_eps(self.norm_epsilon)
        writer.add_rope_dimension_count(self.head_width)
        writer.add_rope_freq_base(self.rope_base)
        if self.rope_type in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self.rope_type))
            writer.add_rope_scaling_factor(float(self.rope["factor"]))
        if self.rope_type == "yarn":
            original_tokens = self.rope.get("original_max_position_embeddings") or self.trained_tokens
            writer.add_rope_scaling_orig_ctx_len(int(original_tokens))

    def rope_divisors(self) -> NDArray[np.float32] | None:
        """A divisor for each RoPE frequency: Llama 3 slows long waves, keeps short ones, and blends those between."""
        if self.rope_type != "llama3":
            return None
        # Decimal, because pow() may differ in its last bit from one C library to another.
        exact = Context(prec=30)
        exponents = (exact.divide(i, self.head_width) for i in range(0, self.head_width, 2))
        wavelengths = math.tau * np.array([float(exact.power(Decimal(self.rope_base), e)) for e in exponents])
        turns = self.rope["original_max_position_embeddings"] / wavelengths
        low, high = self.rope["low_freq_factor"], self.rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > low) * 1.0
        return np.asarray(1 / (kept + (1 - kept) / self.rope["factor"]), dtype=np.float32)

    def tensors(self) -> Iterator[TensorSpec]:
        """The model's tensors in one fixed order, so that the way it was sharded does not show in the output."""
        queries, keys = self.n_heads * self.head_width, self.n_kv_heads * self.head_width
        projections = (
            ("self_attn.q_proj", "attn_q", queries, self.width),
            ("self_attn.k_proj", "attn_k", keys, self.width),
            ("self_attn.v_proj", "attn_v", keys, self.width),
            ("self_attn.o_proj", "attn_output", self.width, queries),
            ("mlp.gate_proj", "ffn_gate", self.ffn_width, self.width),
            ("mlp.up_proj", "ffn_up", self.ffn_width, self.width),
            ("mlp.down_proj", "ffn_down", self.width, self.ffn_width),
        )
        yield TensorSpec("model.embed_tokens.weight", "token_embd.weight", (self.n_vocab, self.width))
        for layer in range(self.n_layers):
            old, new = f"model.layers.{layer}", f"blk.{layer}"
            yield TensorSpec(f"{old}.input_layernorm.weight", f"{new}.attn_norm.weight", (self.width,))
            yield TensorSpec(f"{old}.post_attention_layernorm.weight", f"{new}.ffn_norm.weight", (self.width,))
            for theirs, ours, rows, columns in projections:
                rotary = ours in ("attn_q", "attn_k")
                yield TensorSpec(f"{old}.{theirs}.weight", f"{new}.{ours}.weight", (rows, columns), rotary=rotary)
                yield TensorSpec(f"{old}.{theirs}.bias", f"{new}.{ours}.bias", (rows,), required=False, rotary=rotary)
        yield TensorSpec("model.norm.weight", "output_norm.weight", (self.width,))
        yield TensorSpec("lm_head.weight", "output.weight", (self.n_vocab, self.width), required=not self.tied)

    def rotary_order(self, n_rows: int) -> NDArray[np.intp]:
        """transformers rotates row i of a head with row i + half; llama.cpp wants each such pair side by side."""
        head, within = np.divmod(np.arange(n_rows), self.head_width)
        return np.asarray(head * self.head_width + within // 2 + within % 2 * (self.head_width // 2), dtype=np.intp)
