"""The process-wide side of llama.cpp: its start, its log and its devices."""

import ctypes
import functools
import logging
from collections import deque
from dataclasses import dataclass
from typing import Any

import llama_cpp
from llama_cpp._ggml import libggml

log = logging.getLogger("llama.cpp")

VERSION = f"llama-cpp-python {llama_cpp.__version__}, state {llama_cpp.LLAMA_STATE_SEQ_VERSION}"

_LOG_LEVEL_ERROR = 4
_DEVICE_TYPES_GPU = (1, 2)  # discrete and integrated
_errors: deque[str] = deque(maxlen=3)


def _on_log(level: int, text: bytes, _: Any) -> None:
    line = text.decode(errors="replace").strip()
    if level == _LOG_LEVEL_ERROR:
        _errors.append(line)
    log.debug("%s", line)


_log_callback = llama_cpp.llama_log_callback(_on_log)


@functools.cache
def start() -> None:
    llama_cpp.llama_log_set(_log_callback, None)
    llama_cpp.llama_backend_init()


def take_errors() -> str:
    """What llama.cpp logged as errors since the last call: its functions themselves only return a null."""
    text = "; ".join(_errors) or "llama.cpp gave no reason"
    _errors.clear()
    return text


@dataclass(frozen=True)
class Device:
    name: str
    is_gpu: bool
    handle: int


def _ggml(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, libggml))


def devices() -> list[Device]:
    start()
    get = _ggml("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    name_of = _ggml("ggml_backend_dev_name", ctypes.c_char_p, ctypes.c_void_p)
    type_of = _ggml("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)
    handles = [get(i) for i in range(_ggml("ggml_backend_dev_count", ctypes.c_size_t)())]
    return [Device(name_of(handle).decode(), type_of(handle) in _DEVICE_TYPES_GPU, handle) for handle in handles]
