"""Reads llama.cpp's account of the memory of a context and its model.

Its only form is a C++ std::map, so this is the one place that knows how a standard library lays that out.
"""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from kvrelay_worker.engine import library
from kvrelay_worker.engine.fit import HOST, Needs, Usage

_WORD = ctypes.c_size_t
# In words: where a map has its root and its size, and where a node has its two children.
_LIBSTDCXX, _LIBCXX = (2, 5, 2), (1, 2, 0)


class _Map(ctypes.Structure):
    """So large that every ABI returns it through a hidden pointer, as it does a std::map."""

    _fields_ = (("words", _WORD * 8),)


@functools.cache
def _layout() -> tuple[int, int, int]:
    try:
        library.function("_ZSt18_Rb_tree_incrementPKSt18_Rb_tree_node_base", None)
    except AttributeError:
        return _LIBCXX
    return _LIBSTDCXX


def _take(node: int) -> Iterator[list[int]]:
    """The entries under a node, which is freed. Each is a buffer type and its three sizes."""
    if node:
        words, children = list((_WORD * 8).from_address(node)), _layout()[2]
        library.function("_ZdlPv", None, ctypes.c_void_p)(node)  # operator delete
        yield words[4:]
        for child in words[children : children + 2]:
            yield from _take(child)


def _owner(buffer_type: int) -> str:
    handle = library.function("ggml_backend_buft_get_device", ctypes.c_void_p, ctypes.c_void_p)(buffer_type)
    # A GPU's pinned buffers are in RAM.
    if not handle or library.function("ggml_backend_buft_is_host", ctypes.c_bool, ctypes.c_void_p)(buffer_type):
        return HOST
    device = library.device_at(handle)
    return device.name if device.is_gpu else HOST


def breakdown(context: Any) -> Needs:
    """The memory that a context and its model take on each device."""
    root, size, _ = _layout()
    words = library.function("_Z26llama_get_memory_breakdownPK13llama_context", _Map, ctypes.c_void_p)(context).words
    entries = list(_take(words[root]))
    assert len(entries) == words[size]
    needs: dict[str, Usage] = {}
    for buffer_type, *sizes in entries:
        owner = _owner(buffer_type)
        needs[owner] = needs.get(owner, Usage()) + Usage(*sizes)
    return needs
