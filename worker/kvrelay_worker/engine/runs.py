"""Counts the runs of neighbouring cells that a sequence lies in. llama.cpp copies state run by run, and has no count.

So its state is written to an object of ours that copies nothing. This is the one place that knows that C++ class.
"""

import ctypes
from typing import Any

from kvrelay_worker.engine import library

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
# Its virtual methods: two destructors, write, write_tensor and n_bytes.
_N_METHODS, _WRITE_TENSOR = 5, 3
_WriteTensor = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _SIZE, _SIZE)
_WRITE_STATE = "_ZN13llama_context20state_seq_write_dataER16llama_io_write_iij"


def count_runs(context: Any, sequence: int) -> int:
    """Those of the sequence's first attention layer. No device is read."""
    does_nothing = ctypes.cast(ctypes.CDLL(None).labs, _POINTER)
    methods = (_POINTER * _N_METHODS)(*[does_nothing] * _N_METHODS)
    tensors: list[int] = []

    def write_tensor(_: int, tensor: int, *__: int) -> None:
        tensors.append(tensor)
        if tensor != tensors[0]:  # every other tensor would repeat the count, at the price of a call into Python each
            methods[_WRITE_TENSOR] = does_nothing

    callback = _WriteTensor(write_tensor)
    methods[_WRITE_TENSOR] = ctypes.cast(callback, _POINTER)
    writer = _POINTER(ctypes.addressof(methods))
    write_state = library.function(_WRITE_STATE, _SIZE, _POINTER, _POINTER, ctypes.c_int32, ctypes.c_uint32)
    write_state(context, ctypes.byref(writer), sequence, 0)
    return tensors.count(tensors[0]) if tensors else 0
