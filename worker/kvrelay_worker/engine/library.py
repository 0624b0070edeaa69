"""The process-wide side of llama.cpp: its start, its log and its devices."""

import contextlib
import ctypes
import functools
import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import llama_cpp

log = logging.getLogger("llama.cpp")

VERSION = f"llama-cpp-python {llama_cpp.__version__}, state {llama_cpp.LLAMA_STATE_SEQ_VERSION}"

_LOG_LEVEL_ERROR = 4
_DEVICE_TYPES_GPU = (1, 2)  # discrete and integrated
_errors: deque[str] = deque(maxlen=3)
_listeners: list[list[str]] = []


def _on_log(level: int, text: bytes, _: Any) -> None:
    line = text.decode(errors="replace").strip()
    if level == _LOG_LEVEL_ERROR:
        _errors.append(line)
    for lines in _listeners:
        lines.append(line)
    log.debug("%s", line)


log_callback = llama_cpp.llama_log_callback(_on_log)


@functools.cache
def start() -> None:
    llama_cpp.llama_log_set(log_callback, None)
    llama_cpp.llama_backend_init()


def take_errors() -> str:
    """What llama.cpp logged as errors since the last call: its functions themselves only return a null."""
    text = "; ".join(_errors) or "llama.cpp gave no reason"
    _errors.clear()
    return text


@contextlib.contextmanager
def listening() -> Iterator[list[str]]:
    """The lines that llama.cpp logs meanwhile. Some of what a load does shows nowhere else."""
    lines: list[str] = []
    _listeners.append(lines)
    try:
        yield lines
    finally:
        _listeners.pop()


def function(symbol: str, result: Any, *arguments: Any) -> Any:
    """One that the binding leaves out. C++ functions go by their mangled names, which the pinned version keeps fixed.

    ggml's are found through libllama too: the binding's own libggml is a second copy, with its own list of devices.
    """
    return ctypes.CFUNCTYPE(result, *arguments)((symbol, llama_cpp.llama_cpp._lib))


@dataclass(frozen=True)
class Device:
    name: str
    is_gpu: bool
    handle: int

    def buffer_type(self) -> int:
        return int(function("ggml_backend_dev_buffer_type", ctypes.c_void_p, ctypes.c_void_p)(self.handle))

    def free_bytes(self) -> int | None:
        """None if its back end does not tell."""
        free, total, size_p = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.POINTER(ctypes.c_size_t)
        function("ggml_backend_dev_memory", None, ctypes.c_void_p, size_p, size_p)(self.handle, free, total)
        return free.value if total.value else None


def device_at(handle: int) -> Device:
    name = function("ggml_backend_dev_name", ctypes.c_char_p, ctypes.c_void_p)(handle)
    kind = function("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)(handle)
    return Device(name.decode(), kind in _DEVICE_TYPES_GPU, handle)


def devices() -> list[Device]:
    start()
    get = function("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    return [device_at(get(i)) for i in range(function("ggml_backend_dev_count", ctypes.c_size_t)())]
