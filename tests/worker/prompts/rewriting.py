"""Copies of a tiny model with other metadata."""

import gguf
from gguf.vocab import bytes_to_unicode

from kvrelay_chaos import tiny_models


def rewritten(model, path, changes):
    """A change to None removes the key."""
    reader = gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in ("general.architecture", *changes):
            writer.add_key_value(name, field.contents(), *field.types)
    adders = {str: writer.add_string, list: writer.add_array, int: writer.add_uint32, bool: writer.add_bool}
    for name, value in changes.items():
        if value is not None:
            adders[type(value)](name, value)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_tekken(model):
    """The changes that give a tiny model Mistral's pre-tokenizer, whose regex recurses along a run of letters."""
    fields = gguf.GGUFReader(model).fields
    tokens, kinds = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "token_type"))
    for byte, letter in bytes_to_unicode().items():
        tokens[tiny_models.FIRST_BYTE + byte], kinds[tiny_models.FIRST_BYTE + byte] = (
            letter,
            gguf.TokenType.NORMAL.value,
        )
    tokens[-1] = "xy"
    changes = {
        "model": "gpt2",
        "pre": "tekken",
        "tokens": tokens,
        "token_type": kinds,
        "merges": ["x y"],
        "scores": None,
    }
    return {f"tokenizer.ggml.{name}": value for name, value in changes.items()}
