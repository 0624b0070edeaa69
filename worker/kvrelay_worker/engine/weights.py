"""A loaded model: its weights, where they are placed, and what llama.cpp says of it."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp

from kvrelay_worker.engine import library
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.errors import ModelError


@dataclass(frozen=True)
class Placement:
    gpu_layers: int | None = None  # None: all
    devices: tuple[str, ...] = ()  # empty: every GPU
    tensor_split: tuple[float, ...] = ()


def chosen_gpus(placement: Placement) -> list[library.Device]:
    available = library.devices()
    if not placement.devices:
        return [device for device in available if device.is_gpu]
    by_name = {device.name.lower(): device for device in available}
    names = [name for name in placement.devices if name.lower() != "none"]
    for name in names:
        if name.lower() not in by_name:
            raise ModelError(f"--device {name}: this build has {', '.join(device.name for device in available)}")
    return [by_name[name.lower()] for name in names if by_name[name.lower()].is_gpu]


def model_params(placement: Placement) -> Any:
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = -1 if placement.gpu_layers is None else placement.gpu_layers
    if placement.devices:
        gpus = chosen_gpus(placement)
        # Null-terminated. The field is a bare address, so the structure has to keep the array alive.
        params.device_list = (ctypes.c_void_p * (len(gpus) + 1))(*(gpu.handle for gpu in gpus))
        params.devices = ctypes.addressof(params.device_list)
    if placement.tensor_split:
        limit = llama_cpp.llama_max_devices()
        if len(placement.tensor_split) > limit:
            raise ModelError(f"--tensor-split takes at most {limit} shares")
        params.tensor_split = (ctypes.c_float * limit)(*placement.tensor_split)
    return params


class Weights:
    def __init__(self, paths: Sequence[Path], placement: Placement | None = None, *, mtp: bool = False) -> None:
        """`paths` is one GGUF file, or all the parts of a split one, in order. `mtp` loads its MTP head too."""
        library.start()
        placement = placement or Placement()
        names = (ctypes.c_char_p * len(paths))(*(bytes(path) for path in paths))
        params = model_params(placement)
        params.load_mtp = mtp
        self.handle = llama_cpp.llama_model_load_from_splits(names, len(paths), params)
        if not self.handle:
            raise ModelError(f"llama.cpp cannot load {paths[0]}: {library.take_errors()}")
        self.architecture = self.metadata("general.architecture") or "unknown"
        if (
            llama_cpp.llama_model_has_encoder(self.handle)
            or llama_cpp.llama_model_is_diffusion(self.handle)
            or self.metadata(f"{self.architecture}.attention.causal") == "false"
        ):
            raise ModelError(f"{paths[0]} is a {self.architecture} model: only causal, decoder-only models are served")
        self.gpus = [] if placement.gpu_layers == 0 else [gpu.name for gpu in chosen_gpus(placement)]
        self.vocabulary = Vocabulary(self.handle)
        self.trained_tokens: int = llama_cpp.llama_model_n_ctx_train(self.handle)
        self.window_tokens: int = llama_cpp.llama_model_n_swa(self.handle)
        self.is_recurrent: bool = llama_cpp.llama_model_is_recurrent(self.handle)
        self.is_hybrid: bool = llama_cpp.llama_model_is_hybrid(self.handle)

    def metadata(self, key: str) -> str | None:
        buffer = ctypes.create_string_buffer(256)
        length = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace") if length >= 0 else None

    def close(self) -> None:
        """Close every context on these weights first."""
        if self.handle:
            llama_cpp.llama_model_free(self.handle)
            self.handle = None
