"""Writes a Llama source model as a Q8_0 GGUF file, holding one tensor at a time.

The bytes depend on the model's content alone (no name, path, time or hash order): their digest decides which
workers may exchange state.
"""

import contextlib
import math
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray
from tqdm import tqdm

from kvrelay_worker.models.convert import safetensors, tokenizer
from kvrelay_worker.models.convert.llama import Llama, TensorSpec
from kvrelay_worker.models.convert.safetensors import StoredTensor
from kvrelay_worker.models.convert.source import SourceModel


def write_gguf(source: SourceModel, target: Path) -> None:
    with contextlib.closing(gguf.GGUFWriter(target, "llama")) as writer:
        # The description comes first, so that a model is refused before its weights are downloaded.
        try:
            model = Llama(source)
            writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            model.write_metadata(writer)
            divisors = model.rope_divisors()
            tokenizer.write_metadata(source, model.n_vocab, writer)
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise source.damaged(f"its configuration or tokenizer is malformed ({error!r})") from error

        plan = _match_tensors(source, model)
        for spec, _ in plan:
            shape = gguf.quant_shape_to_byte_shape(spec.shape, _encoding(spec))
            writer.add_tensor_info(spec.name, shape, np.dtype(np.uint8), math.prod(shape), _encoding(spec))
        if divisors is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

        total = sum(math.prod(spec.shape) for spec, _ in plan)
        with tqdm(desc=f"Converting {source.label}", total=total, unit=" weights", unit_scale=True) as bar:
            for spec, stored in plan:
                rows = _encode(source, spec, stored)
                writer.write_tensor_data(rows[model.rotary_order(len(rows))] if spec.rotary else rows)
                bar.update(math.prod(spec.shape))
        if divisors is not None:
            writer.write_tensor_data(divisors)


def _match_tensors(source: SourceModel, model: Llama) -> list[tuple[TensorSpec, StoredTensor]]:
    """Pairs each tensor of the architecture with the stored one, and refuses any that is missing or left over."""
    unmatched = safetensors.read_index(source)
    plan = []
    for spec in model.tensors():
        stored = unmatched.pop(spec.source_name, None)
        if stored is None:
            if spec.required:
                raise source.damaged(f"the tensor {spec.source_name} is missing")
            continue
        if stored.dtype not in safetensors.STORAGE:
            raise source.unsupported(f"{stored.dtype} weights ({spec.source_name})")
        if stored.shape != spec.shape:
            raise source.damaged(f"{spec.source_name} has shape {stored.shape}, but config.json implies {spec.shape}")
        plan.append((spec, stored))
    for name in unmatched:
        # Older models store RoPE's frequencies, which follow from the configuration.
        if not name.endswith("rotary_emb.inv_freq"):
            raise source.unsupported(f"a tensor that is no part of a Llama ({name})")
    return plan


def _encoding(spec: TensorSpec) -> GGMLQuantizationType:
    if len(spec.shape) == 1:
        return GGMLQuantizationType.F32
    block_values, _ = gguf.GGML_QUANT_SIZES[GGMLQuantizationType.Q8_0]
    return GGMLQuantizationType.F16 if spec.shape[1] % block_values else GGMLQuantizationType.Q8_0


def _encode(source: SourceModel, spec: TensorSpec, stored: StoredTensor) -> NDArray[np.uint8]:
    """One row of bytes for each of the tensor's rows."""
    encoding = _encoding(spec)
    total_bytes = math.prod(gguf.quant_shape_to_byte_shape(spec.shape, encoding))
    rows = np.empty(total_bytes, np.uint8).reshape(spec.shape[0], -1)
    start = 0
    for chunk in stored.chunks():
        # Rounding a NaN to an integer gives different bytes on different processors, and a useless model on all.
        if not np.isfinite(chunk).all():
            raise source.damaged(f"{spec.source_name} holds NaN or infinity")
        rows[start : start + len(chunk)] = gguf.quantize(chunk, encoding).view(np.uint8).reshape(len(chunk), -1)
        start += len(chunk)
    return rows
