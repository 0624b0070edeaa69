"""Facts about a GGUF file, and the script that records them for llama.cpp's own converter in upstream.json:

    PYTHONPATH=tests python -m worker.models.upstream TORCH_PYTHON CONVERT_HF_TO_GGUF_PY OUTPUT_FOLDER

kvrelay's converter takes no part in the recording.
"""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import gguf
from blake3 import blake3

from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.models import DEFAULT_MODEL
from worker.models import sources

RECORD = Path(__file__).with_name("upstream.json")
TRICKY_TEXT = (
    "<|im_start|>user\nThere's nothing  in   the ring; I'LL pay $1234567.89!\r\n\n\t naïve Straße 你好，世界 🦙👩‍👩‍👧 "
    "x=f(a/b)//c\n٣٤٥ ½ camelCaseHTTP<|im_end|><tool> other</s><|end|>  "
)


def loaded(path):
    return contextlib.closing(Weights([path]))


def _digest(value):
    return blake3(json.dumps(value).encode()).hexdigest(16)


def facts(path):
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    divisors = tensors.pop("rope_freqs.weight", None)
    settings = {key: field.contents() for key, field in reader.fields.items() if key.startswith("llama.")}
    # Optional in the file: llama.cpp takes the same default.
    for key in ("llama.attention.key_length", "llama.attention.value_length"):
        settings.setdefault(key, settings["llama.embedding_length"] // settings["llama.attention.head_count"])
    lists = (
        reader.get_field(f"tokenizer.ggml.{key}")
        for key in ("model", "pre", "tokens", "token_type", "scores", "merges")
    )
    with loaded(path) as weights:
        vocabulary = weights.vocabulary
        return {
            "tensors": _digest(
                [
                    (name, tensor.tensor_type.name, tensor.shape.tolist(), blake3(tensor.data.tobytes()).hexdigest())
                    for name, tensor in sorted(tensors.items())
                ]
            ),
            "rope_divisors": divisors.data.tolist() if divisors else [],
            "settings": settings,
            "tokenizer": _digest([field and field.contents() for field in lists]),
            "chat_template": _digest(vocabulary.chat_template),
            "special": [vocabulary.bos, vocabulary.eos, vocabulary.wants_bos, sorted(vocabulary.ends)],
            "tricky_ids": " ".join(map(str, vocabulary.tokenize(TRICKY_TEXT, parse_special=True))),
        }


def record(python, converter, output):
    from huggingface_hub import snapshot_download

    folders = {name: sources.write(output / name, **options) for name, options in sources.VARIANTS.items()}
    repo = DEFAULT_MODEL.removeprefix("hf:")
    folders["default"] = snapshot_download(
        repo, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
    )
    recorded = {}
    for name, source in folders.items():
        target = output / f"{name}.gguf"
        subprocess.run([python, converter, source, "--outtype", "q8_0", "--outfile", target], check=True)
        recorded[name] = facts(target)
    RECORD.write_text(json.dumps(recorded, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    record(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
