"""Writes tiny GGUF models with seeded random weights, one for each way that llama.cpp keeps state.

They share a vocabulary of single bytes, so a prompt of n ASCII characters is n tokens and a BOS.
Shapes are in ggml's order: the input width comes first.
"""

from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

CONTROL = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>")
BOS, EOS = 1, 2
FIRST_BYTE = len(CONTROL)
N_VOCAB = FIRST_BYTE + 256 + 1
WINDOW_TOKENS = 32
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_HEADS, _HEAD_WIDTH, _CONV, _EXPERTS = 2, 32, 4, 4


class _Builder:
    has_head = False
    trained_tokens = 131072

    def __init__(self, path: Path, architecture: str, seed: int, width: int, state: int) -> None:
        self.writer = gguf.GGUFWriter(path, architecture)
        self.architecture, self.width, self.state = architecture, width, state
        self._random = np.random.default_rng(seed)

    def tensor(self, name: str, *shape: int, mean: float = 0.0, spread: float | None = None) -> None:
        values = self._random.normal(mean, shape[0] ** -0.5 if spread is None else spread, shape[::-1])
        self.writer.add_tensor(name, values.astype(np.float32))

    def weights(self, layer: int, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            self.tensor(f"blk.{layer}.{name}.weight", *shape)

    def norms(self, layer: int, *names: str, shape: tuple[int, ...] = (), gain: float = 1.0) -> None:
        for name in names:
            self.tensor(f"blk.{layer}.{name}.weight", *(shape or (self.width,)), mean=gain, spread=0.05)

    def decay(self, layer: int, *shape: int) -> None:
        """Slow, so that an early token still shows in the logits."""
        self.tensor(f"blk.{layer}.ssm_a", *shape, mean=-0.05, spread=0.005)

    def trunk(self, layers: int, *, attention: bool = True, output: bool = True) -> None:
        writer = self.writer
        writer.add_context_length(self.trained_tokens)
        writer.add_embedding_length(self.width)
        writer.add_block_count(layers)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_feed_forward_length(2 * self.width if attention else 0)
        writer.add_head_count(_HEADS if attention else 0)
        if attention:
            writer.add_head_count_kv(1)
            writer.add_key_length(_HEAD_WIDTH)
            writer.add_value_length(_HEAD_WIDTH)
            writer.add_rope_freq_base(10000.0)
        # Gemma scales its embeddings up by itself.
        spread = self.width**-0.5 if self.architecture.startswith("gemma") else 1.0
        self.tensor("token_embd.weight", self.width, N_VOCAB, spread=spread)
        self.tensor("output_norm.weight", self.width, mean=1.0, spread=0.05)
        if output:
            self.tensor("output.weight", self.width, N_VOCAB)

    def vocabulary(self, chat_template: str) -> None:
        kinds = gguf.TokenType
        writer = self.writer
        writer.add_tokenizer_model("llama")
        writer.add_token_list([*CONTROL, *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581"])
        writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * (FIRST_BYTE - 1), *[kinds.BYTE] * 256, kinds.NORMAL])
        writer.add_token_scores([0.0] * N_VOCAB)
        writer.add_unk_token_id(0)
        writer.add_bos_token_id(BOS)
        writer.add_eos_token_id(EOS)
        writer.add_add_space_prefix(False)
        writer.add_chat_template(chat_template)

    def attention(self, layer: int, *, gated: bool = False, qk_gain: float | None = None, kv: bool = True) -> None:
        inner = _HEADS * _HEAD_WIDTH
        self.norms(layer, "attn_norm")
        self.weights(layer, attn_q=(self.width, inner * (2 if gated else 1)), attn_output=(inner, self.width))
        if kv:
            self.weights(layer, attn_k=(self.width, _HEAD_WIDTH), attn_v=(self.width, _HEAD_WIDTH))
        if qk_gain is not None:
            self.norms(layer, "attn_q_norm", *(["attn_k_norm"] if kv else []), shape=(_HEAD_WIDTH,), gain=qk_gain)

    def feed_forward(self, layer: int, *norms: str) -> None:
        up = (self.width, 2 * self.width)
        self.norms(layer, *norms)
        self.weights(layer, ffn_gate=up, ffn_up=up, ffn_down=up[::-1])

    def experts(self, layer: int, *norms: str) -> None:
        routed, shared = (self.width, self.width, _EXPERTS), (self.width, self.width)
        self.norms(layer, *norms)
        self.weights(layer, ffn_gate_exps=routed, ffn_up_exps=routed, ffn_down_exps=routed)
        self.weights(layer, ffn_gate_shexp=shared, ffn_up_shexp=shared, ffn_down_shexp=shared)
        self.weights(layer, ffn_gate_inp=(self.width, _EXPERTS), ffn_gate_inp_shexp=(self.width,))

    def recurrence(self, inner: int, rank: int, groups: int | None) -> None:
        self.writer.add_ssm_conv_kernel(_CONV)
        self.writer.add_ssm_inner_size(inner)
        self.writer.add_ssm_state_size(self.state)
        self.writer.add_ssm_time_step_rank(rank)
        if groups is not None:
            self.writer.add_ssm_group_count(groups)

    def finish(self) -> None:
        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()


def _dense(model: _Builder) -> None:
    model.trunk(2)
    if model.architecture == "qwen2vl":
        model.writer.add_rope_dimension_sections([4, 6, 6, 0])
    for layer in range(2):
        model.attention(layer)
        model.feed_forward(layer, "ffn_norm")


def _gemma(model: _Builder) -> None:
    fourth = model.architecture == "gemma4"
    layers, extra = 6 if fourth else 4, 16
    model.trunk(layers)
    model.writer.add_sliding_window(WINDOW_TOKENS)
    model.writer.add_sliding_window_pattern([layer % 2 == 0 for layer in range(layers)])
    if fourth:
        model.writer.add_shared_kv_layers(2)
        model.writer.add_embedding_length_per_layer_input(extra)
        model.writer.add_key_length_swa(_HEAD_WIDTH)
        model.writer.add_value_length_swa(_HEAD_WIDTH)
        model.tensor("rope_freqs.weight", _HEAD_WIDTH // 2, mean=1.0, spread=0.0)
        model.tensor("per_layer_token_embd.weight", extra * layers, N_VOCAB)
        model.tensor("per_layer_model_proj.weight", model.width, extra * layers)
        model.tensor("per_layer_proj_norm.weight", extra, mean=1.0, spread=0.05)
    for layer in range(layers):
        # Gemma 4 leaves attention scores unscaled, so its norms have to keep them small.
        model.attention(layer, qk_gain=0.45 if fourth else 1.0, kv=layer < 4)
        model.feed_forward(layer, "post_attention_norm", "ffn_norm", "post_ffw_norm")
        if fourth:
            model.weights(layer, inp_gate=(model.width, extra), proj=(extra, model.width))
            model.norms(layer, "post_norm")


def _mamba(model: _Builder) -> None:
    second = model.architecture == "mamba2"
    inner, rank = 2 * model.width, 4
    mixed = inner + 2 * model.state if second else inner
    model.trunk(2, attention=False)
    model.recurrence(inner, rank, 1 if second else None)
    for layer in range(2):
        model.norms(layer, "attn_norm")
        model.weights(layer, ssm_conv1d=(_CONV, mixed), ssm_out=(inner, model.width))
        model.tensor(f"blk.{layer}.ssm_conv1d.bias", mixed)
        model.tensor(f"blk.{layer}.ssm_dt.bias", rank if second else inner)
        model.tensor(f"blk.{layer}.ssm_d", *((1, rank) if second else (inner,)), mean=1.0, spread=0.05)
        if second:
            model.weights(layer, ssm_in=(model.width, inner + mixed + rank))
            model.norms(layer, "ssm_norm", shape=(inner, 1))
            model.decay(layer, 1, rank)
        else:
            model.weights(
                layer, ssm_in=(model.width, 2 * inner), ssm_x=(inner, rank + 2 * model.state), ssm_dt=(rank, inner)
            )
            model.decay(layer, model.state, inner)


def _qwen35(model: _Builder) -> None:
    key_heads, value_heads = 2, 4
    inner, mixed = model.state * value_heads, model.state * (2 * key_heads + value_heads)
    model.trunk(4 + model.has_head)
    model.recurrence(inner, value_heads, key_heads)
    model.writer.add_rope_dimension_count(16)
    model.writer.add_rope_dimension_sections([3, 3, 2, 0])
    model.writer.add_full_attention_interval(2)
    moe = model.architecture == "qwen35moe"
    if moe:
        model.writer.add_expert_count(_EXPERTS)
        # Every token uses all of them. With a choice, rounding could tip it, and move logits as wrong state does.
        model.writer.add_expert_used_count(_EXPERTS)
        model.writer.add_expert_feed_forward_length(model.width)
        model.writer.add_expert_shared_feed_forward_length(model.width)
    for layer in range(4):
        if layer % 2:
            model.attention(layer, gated=True, qk_gain=1.0)
        else:
            per_head = (model.width, value_heads)
            model.norms(layer, "attn_norm")
            model.norms(layer, "ssm_norm", shape=(model.state,))
            model.weights(layer, attn_qkv=(model.width, mixed), attn_gate=(model.width, inner))
            model.weights(layer, ssm_conv1d=(_CONV, mixed), ssm_out=(inner, model.width))
            model.weights(layer, ssm_alpha=per_head, ssm_beta=per_head)
            model.tensor(f"blk.{layer}.ssm_dt.bias", value_heads)
            model.decay(layer, value_heads)
        (model.experts if moe else model.feed_forward)(layer, "post_attention_norm")
    if model.has_head:
        model.writer.add_nextn_predict_layers(1)
        model.attention(4, gated=True, qk_gain=1.0)
        model.feed_forward(4, "post_attention_norm", "nextn.enorm", "nextn.hnorm")
        # It passes on the token's embedding, as the trunk does. A wholly random head would never draft a right token.
        mix = np.hstack([2 * np.eye(model.width), np.eye(model.width)[::-1] / 2])
        model.writer.add_tensor("blk.4.nextn.eh_proj.weight", mix.astype(np.float32))


def _gemma4_assistant(model: _Builder) -> None:
    """An MTP head in a file of its own. It has no K or V, since it reads those of a gemma4 model."""
    target_width, model.width = model.width, model.width // 2
    model.trunk(2, output=False)
    model.writer.add_nextn_predict_layers(2)
    model.writer.add_embedding_length_out(target_width)
    model.writer.add_sliding_window(WINDOW_TOKENS)
    model.writer.add_sliding_window_pattern([True, False])
    model.writer.add_key_length_swa(_HEAD_WIDTH)
    model.writer.add_value_length_swa(_HEAD_WIDTH)
    model.tensor("nextn.pre_projection.weight", 2 * target_width, model.width)
    model.tensor("nextn.post_projection.weight", model.width, target_width)
    model.tensor("rope_freqs.weight", _HEAD_WIDTH // 2, mean=1.0, spread=0.0)
    for layer in range(2):
        model.attention(layer, qk_gain=0.45, kv=False)
        model.feed_forward(layer, "post_attention_norm", "ffn_norm", "post_ffw_norm")
        model.norms(layer, "layer_output_scale", shape=(1,))


FAMILIES: dict[str, Callable[[_Builder], None]] = {
    "llama": _dense,
    "qwen2vl": _dense,
    "gemma3": _gemma,
    "gemma4": _gemma,
    "mamba": _mamba,
    "mamba2": _mamba,
    "qwen35": _qwen35,
}
# These bring no new kind of state.
_VARIANTS = {"qwen35moe": _qwen35, "gemma4-assistant": _gemma4_assistant}


def write(
    path: Path,
    family: str,
    *,
    seed: int = 0,
    width: int = 64,
    state: int = 16,
    chat_template: str = CHAT_TEMPLATE,
    mtp: bool = False,
    trained_tokens: int = 131072,
) -> Path:
    """`state` sizes the recurrent state; K-quants need a `width` of 256. `mtp` gives qwen35 an MTP head."""
    model = _Builder(path, family, seed, width, state)
    model.has_head, model.trained_tokens = mtp, trained_tokens
    model.vocabulary(chat_template)
    (FAMILIES | _VARIANTS)[family](model)
    model.finish()
    return path


def write_encoder(path: Path, *, seed: int = 0, ranks: bool = False, trained_tokens: int = 512) -> Path:
    """A BERT model that pools by the mean; or with `ranks`, one with a classifier, which scores pairs.

    Its WordPiece vocabulary has the printable ASCII characters, so a text has a token for each but the spaces.
    """
    model, letters = _Builder(path, "bert", seed, 64, 0), [chr(code) for code in range(33, 127)]
    writer, width, control = model.writer, model.width, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*control, *letters, *(f"\u2581{letter}" for letter in letters)]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_type_count(2)
    writer.add_pad_token_id(0)
    writer.add_unk_token_id(1)
    writer.add_bos_token_id(2)
    writer.add_sep_token_id(3)
    writer.add_mask_token_id(4)
    writer.add_context_length(trained_tokens)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(2 * width)
    writer.add_block_count(2)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    for name, rows in (("token_embd", len(tokens)), ("token_types", 2), ("position_embd", trained_tokens)):
        model.tensor(f"{name}.weight", width, rows, spread=1.0)
    norms, square = ["token_embd_norm"], (width, width)
    for layer in range(2):
        model.weights(layer, attn_q=square, attn_k=square, attn_v=square, attn_output=square)
        model.weights(layer, ffn_up=(width, 2 * width), ffn_down=(2 * width, width))
        norms += [f"blk.{layer}.attn_output_norm", f"blk.{layer}.layer_output_norm"]
    for name in norms:
        model.tensor(f"{name}.weight", width, mean=1.0, spread=0.05)
        model.tensor(f"{name}.bias", width, spread=0.02)
    if ranks:
        model.tensor("cls.weight", *square)
        model.tensor("cls.output.weight", width, 1)
    else:
        writer.add_pooling_type(gguf.PoolingType.MEAN)
    model.finish()
    return path


def write_adapter(path: Path, family: str = "llama", *, seed: int = 0, width: int = 64, rank: int = 4) -> Path:
    """A LoRA adapter for K and V of the second layer, which has attention in every family that has any."""
    adapter = _Builder(path, family, seed, width, 0)
    adapter.writer.add_type("adapter")
    adapter.writer.add_string("adapter.type", "lora")
    adapter.writer.add_float32("adapter.lora.alpha", rank)
    for name in ("blk.1.attn_k.weight", "blk.1.attn_v.weight"):
        adapter.tensor(f"{name}.lora_a", width, rank)
        adapter.tensor(f"{name}.lora_b", rank, _HEAD_WIDTH)
    adapter.finish()
    return path


def write_projector(path: Path, family: str, *, seed: int = 0, width: int = 64) -> Path:
    """For an M-RoPE family, Qwen2-VL's kind: a cell for each 28 x 28 pixels, and fewer positions than cells.

    For the others, Gemma 3's kind: 64 cells that attend to each other.
    """
    model, patch = _Builder(path, "clip", seed, 32, 0), 14
    writer, inner, merges = model.writer, model.width, family.startswith("qwen")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("qwen2vl_merger" if merges else "gemma3")
    writer.add_vision_use_gelu(True)
    writer.add_vision_embedding_length(inner)
    writer.add_vision_feed_forward_length(2 * inner)
    writer.add_vision_block_count(1)
    writer.add_vision_projection_dim(width)
    writer.add_vision_head_count(_HEADS)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_size(16 * patch)
    writer.add_vision_patch_size(patch)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    linear = {f"v.blk.0.attn_{name}": (inner, inner) for name in ("q", "k", "v", "out")}
    linear |= {"v.blk.0.ffn_up": (inner, 2 * inner), "v.blk.0.ffn_down": (2 * inner, inner)}
    model.tensor("v.patch_embd.weight", patch, patch, 3, inner, spread=0.04)
    if merges:
        model.tensor("v.patch_embd.weight.1", patch, patch, 3, inner, spread=0.04)
        linear |= {"mm.0": (4 * inner, 4 * inner), "mm.2": (4 * inner, width)}
    else:
        writer.add_vision_projector_scale_factor(2)
        model.tensor("v.position_embd.weight", inner, 16 * 16)
        model.tensor("mm.soft_emb_norm.weight", inner, mean=1.0, spread=0.05)
        model.tensor("mm.input_projection.weight", width, inner)
    for name, shape in linear.items():
        model.tensor(f"{name}.weight", *shape)
        model.tensor(f"{name}.bias", shape[1], spread=0.02)
    for name in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"):
        model.tensor(f"{name}.weight", inner, mean=1.0, spread=0.05)
        model.tensor(f"{name}.bias", inner, spread=0.02)
    model.finish()
    return path
