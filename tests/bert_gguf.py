"""Converts a BERT model on Hugging Face to a GGUF file with f16 matrices, without torch."""

import json
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download


def _tensors(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:start]).items():
        if entry.get("dtype") == "F32":
            first, last = entry["data_offsets"]
            yield (
                name.removeprefix("bert."),
                np.frombuffer(data[start + first : start + last], "<f4").reshape(entry["shape"]),
            )


def _piece(word):
    """llama.cpp marks the start of a word, where WordPiece marks what continues one."""
    return word if word[0] == "[" and word[-1] == "]" else word[2:] if word.startswith("##") else f"\u2581{word}"


def convert(repository, path):
    """A model with a classifier becomes a reranker, and any other pools by the mean."""
    folder = Path(snapshot_download(repository, allow_patterns=["config.json", "vocab.txt", "model.safetensors"]))
    config, tensors = json.loads((folder / "config.json").read_text()), dict(_tensors(folder / "model.safetensors"))
    words, ranks = (folder / "vocab.txt").read_text().rstrip("\n").split("\n"), "classifier.weight" in tensors
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.RANK if ranks else gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([_piece(word) for word in words])
    special = {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"}
    writer.add_token_types([gguf.TokenType.CONTROL if word in special else gguf.TokenType.NORMAL for word in words])
    writer.add_token_type_count(config["type_vocab_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, values in tensors.items():
        module, _, kind = name.rpartition(".")
        target = {"pooler.dense": "cls", "classifier": "cls.output"}.get(module) or names.get_name(module)
        if ranks or not target.startswith("cls"):
            is_matrix = values.ndim == 2 and target.startswith(("blk.", "token_embd"))
            writer.add_tensor(f"{target}.{kind}", values.astype(np.float16 if is_matrix else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
