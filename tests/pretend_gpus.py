"""Runs a module in a process whose llama.cpp sees GPUs: the CPU back end under other names, with memory of its own.

usage: python -m pretend_gpus MIB,MIB,... LEDGER MODULE ARGUMENT...

They are GPU0, GPU1 and so on. llama.cpp places tensors on them, copies between them, and fails to allocate beyond
their size. LEDGER is kept up to date with the bytes that each holds, as JSON. The offsets are those of ggml's
structures in the pinned version, in words. With PRETEND_GPUS_LACK=FLASH_ATTN_EXT, or another of ggml's operations, they
have no kernel for that.
"""

import ctypes
import json
import os
import runpy
import sys
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_size_t
from ctypes import c_void_p as pointer
from pathlib import Path

from kvrelay_worker.engine import library

_alive = []


def _words(address, count):
    return (c_size_t * count).from_address(address)


def _keep(thing):
    _alive.append(thing)
    return ctypes.cast(thing, pointer).value


def _method(function, result, *arguments):
    """Its first argument, the object, is dropped."""
    return _keep(CFUNCTYPE(result, pointer, *arguments)(lambda _, *values: function(*values)))


def _add(name, total_bytes, held, publish):
    cpu = next(device for device in library.devices() if device.name == "CPU")
    cpu_type = cpu.buffer_type()
    device, buffer_type = (c_size_t * 17)(*_words(cpu.handle, 17)), (c_size_t * 10)(*_words(cpu_type, 10))
    device_at, type_at, name_at = _keep(device), _keep(buffer_type), _keep(c_char_p(name.encode()))
    held[name] = 0

    def allocate(size):
        if held[name] + size > total_bytes:
            return None
        address = library.function("ggml_backend_buft_alloc_buffer", pointer, pointer, c_size_t)(cpu_type, size)
        buffer = _words(address, 15)
        free = CFUNCTYPE(None, pointer)(buffer[0])

        def release():
            held[name] -= size
            publish()
            free(address)

        buffer[0], buffer[14] = _method(release, None), type_at
        held[name] += size
        publish()
        return address

    def memory(free, total):
        _words(free, 1)[0], _words(total, 1)[0] = total_bytes - held[name], total_bytes

    def properties(address):
        # Name, description, memory, type, id, and of the capabilities only that it can load from a mapped file.
        _words(address, 7)[:] = [name_at, name_at, total_bytes - held[name], total_bytes, 1, 0, 1 << 32]

    def backend(_):
        address = library.function("ggml_backend_dev_init", pointer, pointer, pointer)(cpu.handle, None)
        _words(address, 18)[17] = device_at
        return address

    buffer_type[0] = device[0] = _method(lambda: name_at, pointer)
    buffer_type[1], buffer_type[8] = _method(allocate, pointer, c_size_t), device_at
    buffer_type[7] = 0  # not the host's memory
    device[2], device[3] = _method(memory, None, pointer, pointer), _method(lambda: 1, c_int)
    device[4], device[5] = _method(properties, None, pointer), _method(backend, pointer, pointer)
    device[6], device[8] = _method(lambda: type_at, pointer), 0
    device[10] = _method(lambda other: other == type_at, c_bool, pointer)
    if lacking := os.environ.get("PRETEND_GPUS_LACK", "").encode():
        name_of = library.function("ggml_op_desc", c_char_p, pointer)
        supports = library.function("ggml_backend_dev_supports_op", c_bool, pointer, pointer)
        device[9] = _method(lambda node: name_of(node) != lacking and supports(cpu.handle, node), c_bool, pointer)
    library.function("ggml_backend_device_register", None, pointer)(device_at)


if __name__ == "__main__":
    _, sizes, ledger, *sys.argv = sys.argv
    held = {}
    for index, mib in enumerate(sizes.split(",")):
        _add(f"GPU{index}", int(float(mib) * (1 << 20)), held, lambda: Path(ledger).write_text(json.dumps(held)))
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
