"""Small Llama source models in the Hugging Face layout. Their bytes depend on no library's random numbers."""

import json
import math
import struct

import numpy as np
from blake3 import blake3

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
# Between them, every path through the converter. upstream.json records what llama.cpp's converter makes of each.
VARIANTS = {
    "plain": {},
    "llama3-gqa-tied": {"num_key_value_heads": 2, "tie_word_embeddings": True, "rope_scaling": LLAMA3_ROPE},
    "linear-biases-f16": {
        "dtype": "F16",
        "num_key_value_heads": 1,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "yarn-sharded-f32": {
        "dtype": "F32",
        "shards": 3,
        "head_dim": 32,
        "intermediate_size": 80,  # no whole number of Q8_0 blocks
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    },
}
# Ids are not in the order of merging, so a converter that loses the scores tokenizes differently.
MERGES = [("h", "e"), ("▁", "t"), ("i", "n"), ("▁t", "he"), ("e", "r"), ("t", "h"), ("▁", "a"), ("in", "g"), ("r", "e")]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = ["<unk>", "<s>", "</s>", *BYTES, *sorted(a + b for a, b in MERGES), *"▁abcdefghijklmnopqrstuvwxyz"]
END, TOOL = len(PIECES), len(PIECES) + 1


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def write(folder, *, dtype="BF16", shards=1, edit=lambda tensors: None, **changes):
    """`changes` go into config.json; `edit` may alter the tensors before they are stored."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": 50_000.0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | changes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    _write_sentencepiece(folder)
    tensors = {name: _values(name, shape) for name, shape in _shapes(config).items()}
    edit(tensors)
    names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    weight_map = {name: names[i % shards] if shards > 1 else "model.safetensors" for i, name in enumerate(tensors)}
    for filename in set(weight_map.values()):
        _write_safetensors(folder / filename, {k: v for k, v in tensors.items() if weight_map[k] == filename}, dtype)
    if shards > 1:
        edit_json(folder / "model.safetensors.index.json", metadata={}, weight_map=weight_map)
    return folder


def _shapes(config):
    width, ffn = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    q, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention = {"q": (q, width), "k": (kv, width), "v": (kv, width), "o": (width, q)}
    mlp = {"gate": (ffn, width), "up": (ffn, width), "down": (width, ffn)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        shapes[f"{layer}.input_layernorm.weight"] = shapes[f"{layer}.post_attention_layernorm.weight"] = (width,)
        for block, projections, bias in (("self_attn", attention, "attention_bias"), ("mlp", mlp, "mlp_bias")):
            for name, shape in projections.items():
                shapes[f"{layer}.{block}.{name}_proj.weight"] = shape
                if config.get(bias):
                    shapes[f"{layer}.{block}.{name}_proj.bias"] = shape[:1]
    return shapes


def _values(name, shape):
    noise = np.frombuffer(blake3(name.encode()).digest(2 * math.prod(shape)), "<i2").reshape(shape) / 2**17
    return (noise + ("norm" in name)).astype(np.float32)


def _write_safetensors(path, tensors, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        if dtype == "BF16":
            raw = (values.view(np.uint32) >> 16).astype("<u2").tobytes()
        else:
            raw = values.astype({"F16": "<f2", "F32": "<f4", "I8": "i1"}[dtype]).tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _field(number, body):
    """A protobuf field of under 128 bytes."""
    return bytes([number << 3 | 2, len(body)]) + body


def _write_sentencepiece(folder):
    scores = {a + b: -1.0 - rank for rank, (a, b) in enumerate(MERGES)}
    kinds = {"<unk>": 2, "<s>": 3, "</s>": 3} | dict.fromkeys(BYTES, 6)
    model = b"".join(
        _field(1, _field(1, p.encode()) + struct.pack("<BfBB", 0x15, scores.get(p, -100.0), 0x18, kinds.get(p, 1)))
        for p in PIECES
    )
    model += _field(2, b"\x18\x02\x98\x02\x01")  # BPE, with byte fallback
    model += _field(3, b"\x20\x00")  # runs of spaces are kept
    (folder / "tokenizer.model").write_bytes(model)
    added = {END: {"content": "<|end|>", "special": True}, TOOL: {"content": "<tool>", "special": False}}
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "add_bos_token": True, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"added_tokens_decoder": added}))
