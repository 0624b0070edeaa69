"""The process-wide side of llama.cpp: its start, its log and its devices."""

import contextlib
import ctypes
import functools
import logging
import os
import re
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp

from kvrelay_worker.errors import ModelError

log = logging.getLogger("llama.cpp")

VERSION = f"llama-cpp-python {llama_cpp.__version__}, state {llama_cpp.LLAMA_STATE_SEQ_VERSION}"

_LOG_LEVEL_WARNING, _LOG_LEVEL_ERROR, _LOG_LEVEL_CONTINUED = 3, 4, 5
# Warnings that a healthy worker gets: llama.cpp has mended the matter itself, or the worker says it in its own words.
_ROUTINE = re.compile(
    "|".join(
        [
            r"^[\w:]+:[\s*]*$",  # the frame around another warning
            "control-looking token",
            "special_eog_ids",
            "attribute to USER_DEFINED",
            "removing it from EOG list",
            "empty token at index",
            "newline token",
            "to 'true' for Gemma4",
            "model has unused tensor",
            "tensor overrides to CPU are used with mmap",
            "failed to mlock",
            "n_ctx_train",
            "yarn_attn_factor",
            "sharing with layer",
            "to match the shared source cache",
            "does not match expectation",
            "model default pooling_type",
            "non-consecutive token position",  # after an image, or a window that has moved on
            "usually due to missing support|not supported, set to disabled",  # a fused kernel, which has a plain twin
            "Added a BOS token|Added a EOS token",
        ]
    )
)
# The last stands for the GPUs of a tensor split together.
_DISCRETE_GPU, _INTEGRATED_GPU, _JOINED_GPUS = 1, 2, 4
_errors: deque[str] = deque(maxlen=3)
_warned: set[str] = set()


class _ThreadLog(threading.local):
    def __init__(self) -> None:
        self.listeners: list[list[str]] = []
        self.is_trial = False
        # Of the last line, which the next may continue.
        self.level = logging.DEBUG


_thread = _ThreadLog()


def _level_of(level: int, line: str) -> int:
    """Errors keep their level. So does a warning, unless it is routine or repeats one but for its numbers."""
    if _thread.is_trial:
        return logging.DEBUG
    if level == _LOG_LEVEL_CONTINUED:
        return _thread.level if line.strip(".") else logging.DEBUG  # dots show a load's progress
    if level == _LOG_LEVEL_ERROR:
        return logging.ERROR
    if level != _LOG_LEVEL_WARNING or _ROUTINE.search(line) or (kind := re.sub(r"\d+", "", line)) in _warned:
        return logging.DEBUG
    _warned.add(kind)
    return logging.WARNING


def _on_log(level: int, text: bytes, _: Any) -> None:
    line = text.decode(errors="replace").strip()
    if level == _LOG_LEVEL_ERROR:
        _errors.append(line)
    for lines in _thread.listeners:
        lines.append(line)
    _thread.level = _level_of(level, line)
    log.log(_thread.level, "llama.cpp: %s", line)


def _on_abort(text: bytes) -> None:
    log.critical("llama.cpp aborts: %s", text.decode(errors="replace").strip())


log_callback = llama_cpp.llama_log_callback(_on_log)
_abort_callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_on_abort)


@functools.cache
def start() -> None:
    """Starts llama.cpp, once, with its log and the cause of an abort sent to ours."""
    # This also keeps an aborting process from waiting for a debugger to print its stack.
    function("ggml_set_abort_callback", ctypes.c_void_p, type(_abort_callback))(_abort_callback)
    llama_cpp.llama_log_set(log_callback, None)
    if not function("ggml_backend_reg_count", ctypes.c_size_t)():
        _load_backends(Path(llama_cpp.llama_cpp._base_path))
    llama_cpp.llama_backend_init()
    # llama.cpp reads this only in a build that has no back end compiled in.
    path = os.environ.get("GGML_BACKEND_PATH")
    if path and not function("ggml_backend_load", ctypes.c_void_p, ctypes.c_char_p)(os.fsencode(path)):
        raise ModelError(f"GGML_BACKEND_PATH: llama.cpp cannot load the back end {path}: {take_errors()}")


def _load_backends(folder: Path) -> None:
    """Loads the back ends of a portable build: the best for this CPU, and each other one whose libraries are here.

    Left to itself, llama.cpp would look for them beside the Python interpreter and in the working directory.
    """
    function("ggml_backend_load_all_from_path", None, ctypes.c_char_p)(os.fsencode(folder))
    if not (cpu := _backend_file("CPU")):
        raise ModelError(f"none of llama.cpp's CPU back ends in {folder} runs on this machine")
    log.info("llama.cpp computes on this CPU with %s", cpu.name)
    # llama.cpp passes over a back end that does not load, and does not say why.
    for path in sorted(folder.glob("libggml-*.so")):
        if not path.name.startswith("libggml-cpu"):
            try:
                ctypes.CDLL(str(path))
            except OSError as error:
                log.info("llama.cpp runs without %s: %s", path.name, error)


def take_errors() -> str:
    """What llama.cpp logged as errors since the last call: its functions themselves only return a null."""
    text = "; ".join(_errors) or "llama.cpp gave no reason"
    _errors.clear()
    return text


@contextlib.contextmanager
def listening() -> Iterator[list[str]]:
    """The lines that llama.cpp logs on this thread meanwhile. Some of what a load does shows nowhere else."""
    lines: list[str] = []
    _thread.listeners.append(lines)
    try:
        yield lines
    finally:
        _thread.listeners.pop()


@contextlib.contextmanager
def trial() -> Iterator[None]:
    """Logs this thread's lines at DEBUG meanwhile. For a run that may fail harmlessly, or that the real one repeats."""
    was_trial, _thread.is_trial = _thread.is_trial, True
    try:
        yield
    finally:
        _thread.is_trial = was_trial


def function(symbol: str, result: Any, *arguments: Any) -> Any:
    """A function that the binding leaves out. C++ ones go by their mangled names, which the pinned version fixes.

    ggml's are found through libllama too: the binding's own libggml may be a second copy, with its own devices.
    """
    return ctypes.CFUNCTYPE(result, *arguments)((symbol, llama_cpp.llama_cpp._lib))


class _AddressInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("after", ctypes.c_void_p * 3))


def _backend_file(name: str) -> Path | None:
    """The library that the back end of this name was loaded from. None if there is no such back end."""
    backend = function("ggml_backend_reg_by_name", ctypes.c_void_p, ctypes.c_char_p)(name.encode())
    info = _AddressInfo()
    if not backend or not ctypes.CDLL(None).dladdr(ctypes.c_void_p(backend), ctypes.byref(info)):
        return None
    return Path(os.fsdecode(info.file))


def has_backend(name: str) -> bool:
    """Whether this build has the back end of this name, such as "RPC"."""
    start()
    return _backend_file(name) is not None


def backend_function(backend: str, symbol: str, result: Any, *arguments: Any) -> Any:
    """A function of the back end of this name. `function` finds none of these in a portable build."""
    start()
    if not (path := _backend_file(backend)):
        raise ModelError(f"this build of llama.cpp has no {backend} back end: see docs/install.md")
    return ctypes.CFUNCTYPE(result, *arguments)((symbol, ctypes.CDLL(str(path))))


class Memory(NamedTuple):
    free_bytes: int
    total_bytes: int


class _Properties(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 5), ("card_id", ctypes.c_char_p), ("after", ctypes.c_size_t * 8))


@dataclass(frozen=True)
class Device:
    """A CPU, GPU or accelerator that llama.cpp can compute on."""

    name: str
    is_gpu: bool
    handle: int
    is_integrated: bool = False

    def buffer_type(self) -> int:
        return int(function("ggml_backend_dev_buffer_type", ctypes.c_void_p, ctypes.c_void_p)(self.handle))

    def backend_name(self) -> str:
        backend = function("ggml_backend_dev_backend_reg", ctypes.c_void_p, ctypes.c_void_p)(self.handle)
        return str(function("ggml_backend_reg_name", ctypes.c_char_p, ctypes.c_void_p)(backend).decode())

    def card_id(self) -> bytes | None:
        """The same under every back end that sees this card, if they tell it."""
        properties = _Properties()
        function("ggml_backend_dev_get_props", None, ctypes.c_void_p, ctypes.POINTER(_Properties))(
            self.handle, properties
        )
        card_id: bytes | None = properties.card_id
        return card_id

    def memory(self) -> Memory | None:
        """None if its back end does not tell."""
        free, total, size_p = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.POINTER(ctypes.c_size_t)
        function("ggml_backend_dev_memory", None, ctypes.c_void_p, size_p, size_p)(self.handle, free, total)
        return Memory(free.value, total.value) if total.value else None


def device_at(handle: int) -> Device:
    name = function("ggml_backend_dev_name", ctypes.c_char_p, ctypes.c_void_p)(handle)
    kind = function("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)(handle)
    return Device(
        name.decode(), kind in (_DISCRETE_GPU, _INTEGRATED_GPU, _JOINED_GPUS), handle, kind == _INTEGRATED_GPU
    )


def devices() -> list[Device]:
    start()
    get = function("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    return [device_at(get(i)) for i in range(function("ggml_backend_dev_count", ctypes.c_size_t)())]


def default_gpus() -> list[Device]:
    """This machine's GPUs that llama.cpp uses when none is named: each discrete card once, or else the integrated."""
    gpus = [device for device in devices() if device.is_gpu and device.backend_name() != "RPC"]
    cards: dict[bytes | int, Device] = {}
    for gpu in gpus:
        if not gpu.is_integrated:
            cards.setdefault(gpu.card_id() or gpu.handle, gpu)
    return list(cards.values()) or [gpu for gpu in gpus if gpu.backend_name() == gpus[0].backend_name()]
