"""Writes the models of `--model synthetic:NAME`: random weights in real shapes, to measure a machine with no download.

Every machine writes the same bytes, so its workers may exchange state with any other's.
"""

import contextlib
import functools
import itertools
import math
import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType
from numpy.typing import NDArray
from tqdm import tqdm

from kvrelay_common.words import COMMON_WORDS
from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import cache
from kvrelay_worker.models.files import ModelFiles

# Raise it whenever the bytes change, so that files of the old kind are not used.
_VERSION = 2
_CONTROL = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>")
_FIRST_WORD = len(_CONTROL) + 256
_SPACE = "\u2581"
_CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
# With logits this far apart, a few tokens hold most of the probability, as in a trained model.
_LOGIT_SPREAD = 5.0
_POOL_BLOCKS = 1 << 14


@dataclass(frozen=True, kw_only=True)
class Dimensions:
    """Those of a Llama, which with `experts` is a mixture of them."""

    n_vocab: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int = 128
    width: int = 32
    feed_forward: int = 32
    experts: int = 0
    experts_used: int = 0
    encoding: GGMLQuantizationType = GGMLQuantizationType.F16


MODELS = {
    # These two have almost no arithmetic, and leave the host the work that it has beside a GPU.
    "wide-vocab": Dimensions(n_vocab=151_936, layers=1, heads=1, kv_heads=1, head_width=32),
    "wide-state": Dimensions(n_vocab=1024, layers=32, heads=8, kv_heads=8),
    # The shape of Llama 3 8B.
    "8b": Dimensions(
        n_vocab=128_256,
        layers=32,
        heads=32,
        kv_heads=8,
        width=4096,
        feed_forward=14336,
        encoding=GGMLQuantizationType.Q4_0,
    ),
    # The shape of Qwen3 30B-A3B.
    "moe": Dimensions(
        n_vocab=151_936,
        layers=48,
        heads=32,
        kv_heads=4,
        width=2048,
        feed_forward=768,
        experts=128,
        experts_used=8,
        encoding=GGMLQuantizationType.Q4_0,
    ),
}


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # the input's width comes last
    encoding: GGMLQuantizationType
    spread: float  # 0 for a norm, whose weights are all 1

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return tuple(gguf.quant_shape_to_byte_shape(self.shape, self.encoding))


def resolve(name: str) -> ModelFiles:
    """Writes the model into the cache, unless it is there. Raises ModelError."""
    if (dimensions := MODELS.get(name := name.lower())) is None:
        raise ModelError(f"there is no synthetic model {name!r}: choose from {', '.join(MODELS)}")
    path = cache.home() / "synthetic" / f"v{_VERSION}" / f"{name}.gguf"
    return ModelFiles(name, (cache.build_once(path, functools.partial(write, dimensions)),))


def write(dimensions: Dimensions, path: Path) -> None:
    """Writes a GGUF file, holding one tensor at a time."""
    tensors, weights = list(_tensors(dimensions)), _Weights()
    with contextlib.closing(gguf.GGUFWriter(path, "llama")) as writer:
        _describe(writer, dimensions)
        _add_vocabulary(writer, dimensions.n_vocab)
        for tensor in tensors:
            shape = tensor.byte_shape
            writer.add_tensor_info(
                f"{tensor.name}.weight", shape, np.dtype(np.uint8), math.prod(shape), tensor.encoding
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tqdm(tensors, desc=f"Writing {path.stem}", unit=" tensors", delay=2, mininterval=1):
            rows = weights.rows(tensor)
            if tensor.name == "output":
                # Answers then hold whole words only, and never end by themselves.
                rows[:_FIRST_WORD] = 0
            writer.write_tensor_data(rows)


def _describe(writer: gguf.GGUFWriter, dimensions: Dimensions) -> None:
    writer.add_context_length(131_072)
    writer.add_block_count(dimensions.layers)
    writer.add_embedding_length(dimensions.width)
    writer.add_feed_forward_length(dimensions.feed_forward)
    writer.add_head_count(dimensions.heads)
    writer.add_head_count_kv(dimensions.kv_heads)
    writer.add_key_length(dimensions.head_width)
    writer.add_value_length(dimensions.head_width)
    writer.add_layer_norm_rms_eps(1e-5)
    if dimensions.experts:
        writer.add_expert_count(dimensions.experts)
        writer.add_expert_used_count(dimensions.experts_used)


def _pieces() -> Iterator[str]:
    """The common words, then made-up ones. Each comes after its prefixes, through which the tokenizer reaches it."""
    for word in COMMON_WORDS:
        yield from (_SPACE + word[:length] for length in range(len(word) + 1))
    for length in itertools.count(1):
        yield from (_SPACE + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=length))


def _add_vocabulary(writer: gguf.GGUFWriter, n_vocab: int) -> None:
    types = dict.fromkeys(_CONTROL, TokenType.CONTROL) | {"<unk>": TokenType.UNKNOWN}
    types |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    pieces = _pieces()
    while len(types) < n_vocab:
        types[next(pieces)] = TokenType.NORMAL
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(types))
    writer.add_token_types([int(kind) for kind in types.values()])
    writer.add_bos_token_id(_CONTROL.index("<s>"))
    writer.add_eos_token_id(_CONTROL.index("</s>"))
    writer.add_add_space_prefix(False)
    writer.add_chat_template(_CHAT_TEMPLATE)


def _tensors(dimensions: Dimensions) -> Iterator[_Tensor]:
    width, hidden = dimensions.width, dimensions.feed_forward
    query, state = dimensions.heads * dimensions.head_width, dimensions.kv_heads * dimensions.head_width
    experts, suffix = ((dimensions.experts,), "_exps") if dimensions.experts else ((), "")

    def matrix(name: str, *shape: int, gain: float = 1.0) -> _Tensor:
        return _Tensor(name, shape, dimensions.encoding, gain / math.sqrt(shape[-1]))

    def norm(name: str) -> _Tensor:
        return _Tensor(name, (width,), GGMLQuantizationType.F32, 0.0)

    yield matrix("token_embd", dimensions.n_vocab, width, gain=math.sqrt(width))
    for layer in range(dimensions.layers):
        block = f"blk.{layer}"
        yield norm(f"{block}.attn_norm")
        yield matrix(f"{block}.attn_q", query, width)
        yield matrix(f"{block}.attn_k", state, width)
        yield matrix(f"{block}.attn_v", state, width)
        yield matrix(f"{block}.attn_output", width, query)
        yield norm(f"{block}.ffn_norm")
        if experts:
            yield matrix(f"{block}.ffn_gate_inp", *experts, width)._replace(encoding=GGMLQuantizationType.F32)
        yield matrix(f"{block}.ffn_gate{suffix}", *experts, hidden, width)
        yield matrix(f"{block}.ffn_up{suffix}", *experts, hidden, width)
        yield matrix(f"{block}.ffn_down{suffix}", *experts, width, hidden)
    yield norm("output_norm")
    yield matrix("output", dimensions.n_vocab, width, gain=_LOGIT_SPREAD)


class _Weights:
    """Random rows at the speed of a copy: each is a stretch of a small pool of weights that were encoded once."""

    def __init__(self) -> None:
        # Unlike numpy's newer generators, this one gives the same numbers in every version.
        self._random = np.random.RandomState(0)
        self._pools: dict[tuple[GGMLQuantizationType, float, int], NDArray[np.uint8]] = {}

    def rows(self, tensor: _Tensor) -> NDArray[Any]:
        if not tensor.spread:
            return np.ones(tensor.shape, np.float32)
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[tensor.encoding]
        n_rows = math.prod(tensor.shape[:-1])
        # Equal rows matter only in the output, where they would make tokens tie.
        distinct = tensor.name == "output"
        blocks = _POOL_BLOCKS + (n_rows if distinct else 0)
        if (key := (tensor.encoding, tensor.spread, blocks)) not in self._pools:
            values = self._random.normal(0, tensor.spread, (blocks, block_weights)).astype(np.float32)
            self._pools[key] = gguf.quantize(values, tensor.encoding).view(np.uint8).ravel()
        stretches = np.lib.stride_tricks.sliding_window_view(self._pools[key], tensor.byte_shape[-1])[::block_bytes]
        return stretches[self._random.choice(len(stretches), n_rows, replace=not distinct)]
