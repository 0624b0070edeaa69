"""Where a model's tensors go, and how they are read. None of this changes its state."""

import ctypes
from dataclasses import dataclass
from typing import Any

import llama_cpp

from kvrelay_worker.config.engine import LOAD_MODES
from kvrelay_worker.engine import library
from kvrelay_worker.errors import ModelError

_MOST_LAYERS = 512  # llama.cpp's limit
_MOST_GPUS = 15  # the same, with the CPU as the sixteenth
_SPLIT_MODES = ("none", "layer", "row", "tensor")  # in llama.cpp's order
_EXPERTS = r"\.ffn_(gate|up|gate_up|down)_(ch)?exps"


@dataclass(frozen=True)
class Offload:
    """Which device holds each of a model's tensors."""

    gpu_layers: int | None = None  # None: all
    devices: tuple[str, ...] = ()  # empty: every GPU
    tensor_split: tuple[float, ...] = ()
    # The experts of this many first layers stay on the CPU.
    cpu_moe_layers: int = 0
    # A regular expression for tensors' names, and their device. The first that matches wins, also over the above.
    overrides: tuple[tuple[str, str], ...] = ()
    load_mode: str = "auto"
    # One of _SPLIT_MODES. With "row" and "tensor", every GPU has a share of every layer.
    split_mode: str = "layer"


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def chosen_gpus(offload: Offload) -> list[library.Device]:
    """The GPUs that --device names, or else all. Raises ModelError for a name that this build lacks."""
    available = library.devices()
    if not offload.devices:
        gpus = [device for device in available if device.is_gpu]
        return (library.default_gpus() or gpus) if offload.split_mode == "tensor" else gpus
    by_name = {device.name.lower(): device for device in available}
    names = [name for name in offload.devices if name.lower() != "none"]
    for name in names:
        if name.lower() not in by_name:
            raise ModelError(f"--device {name}: this build has {', '.join(device.name for device in available)}")
    return list(dict.fromkeys(by_name[name.lower()] for name in names if by_name[name.lower()].is_gpu))


def _overrides(offload: Offload) -> list[_Override]:
    rules = list(offload.overrides)
    if offload.cpu_moe_layers >= _MOST_LAYERS:
        rules.append((_EXPERTS, "CPU"))
    elif offload.cpu_moe_layers:
        rules.append((rf"^blk\.({'|'.join(map(str, range(offload.cpu_moe_layers)))}){_EXPERTS}", "CPU"))
    if not rules:
        return []
    # llama.cpp aborts on a tensor whose device the model does not use.
    usable = [*(device for device in library.devices() if device.name == "CPU"), *chosen_gpus(offload)]
    by_name = {device.name.lower(): device for device in usable}
    for pattern, name in rules:
        if name.lower() not in by_name:
            names = ", ".join(device.name for device in usable)
            raise ModelError(f"--override-tensor {pattern}={name}: the devices in use are {names}")
    return [_Override(pattern.encode(), by_name[name.lower()].buffer_type()) for pattern, name in rules]


def model_params(offload: Offload) -> Any:
    """The offload as llama.cpp's parameters for loading a model."""
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = -1 if offload.gpu_layers is None else offload.gpu_layers
    params.load_mode = LOAD_MODES.index(offload.load_mode) - 1
    # Both lists end in a null. Their fields are bare addresses, so the structure has to keep the arrays alive.
    gpus = chosen_gpus(offload)
    if len(gpus) > _MOST_GPUS:
        raise ModelError(f"llama.cpp takes {_MOST_GPUS} devices, and there are {len(gpus)}: choose with --device")
    if gpus:
        params.split_mode = _SPLIT_MODES.index(offload.split_mode)
    if offload.devices or offload.split_mode == "tensor":  # for that, llama.cpp would take a BLAS library for a device
        params.device_list = (ctypes.c_void_p * (len(gpus) + 1))(*(gpu.handle for gpu in gpus))
        params.devices = ctypes.addressof(params.device_list)
    if overrides := _overrides(offload):
        params.override_list = (_Override * (len(overrides) + 1))(*overrides)
        params.tensor_buft_overrides = ctypes.addressof(params.override_list)
    if offload.tensor_split:
        limit = llama_cpp.llama_max_devices()
        if len(offload.tensor_split) > limit:
            raise ModelError(f"--tensor-split takes at most {limit} shares")
        params.tensor_split = (ctypes.c_float * limit)(*offload.tensor_split)
    return params
