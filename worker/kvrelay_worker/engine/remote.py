"""llama.cpp's RPC back end: serving this machine's devices, and using another's."""

import ctypes
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kvrelay_worker.engine import library
from kvrelay_worker.errors import ModelError

_POINTER, _SIZE, _TEXT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p


class Traits(NamedTuple):
    """What llama.cpp does not know of a lent device: to it, each is a GPU."""

    is_cpu: bool
    shares_ram: bool
    round_trip_s: Callable[[], float]


# By the device's name here, such as RPC0. Like llama.cpp's list of devices, it only grows.
lent: dict[str, Traits] = {}


def require() -> None:
    """Raises ModelError unless this build has the back end."""
    # Either would let llama.cpp open connections of its own, past the tunnel.
    os.environ["GGML_RPC_NO_RDMA"] = os.environ["GGML_RPC_NO_COMM"] = "1"
    if not library.has_backend("RPC"):
        raise ModelError(
            "this build of llama.cpp has no RPC back end: run `make engine` in a clone of kvrelay, or build "
            'llama-cpp-python with CMAKE_ARGS="-DGGML_RPC=ON" (see docs/install.md)'
        )


def shares_ram(device: library.Device) -> bool:
    """Whether the device's memory is its machine's RAM."""
    if traits := lent.get(device.name):
        return traits.shares_ram
    return not device.is_gpu or device.is_integrated or device.name.startswith("MTL")


def is_cpu(name: str) -> bool:
    """Whether the device that llama.cpp calls a GPU of this name is a lender's CPU."""
    return name in lent and lent[name].is_cpu


def devices_to_lend(names: Sequence[str]) -> list[library.Device]:
    """Those named, or else every GPU, or else the CPU. Raises ModelError."""
    require()
    by_name = {device.name.lower(): device for device in library.devices() if device.is_gpu or device.name == "CPU"}
    for name in names:
        if name.lower() not in by_name:
            raise ModelError(f"--device {name}: this build has {', '.join(each.name for each in by_name.values())}")
    return list(dict.fromkeys(by_name[name.lower()] for name in names)) or library.default_gpus() or [by_name["cpu"]]


def serve(address: str, devices: Sequence[library.Device], threads: int) -> None:
    """Runs llama.cpp's server, without its cache. It returns only if it cannot listen."""
    start = library.backend_function("RPC", "ggml_backend_rpc_start_server", None, _TEXT, _TEXT, _SIZE, _SIZE, _POINTER)
    start(address.encode(), None, threads, len(devices), (_POINTER * len(devices))(*(each.handle for each in devices)))


def attach(address: str, traits: Sequence[Traits]) -> list[str]:
    """Adds the devices of the server at `address` to llama.cpp's, and returns their names. It connects twice."""
    known = library.devices()
    if not (
        server := library.backend_function("RPC", "ggml_backend_rpc_add_server", _POINTER, _TEXT)(address.encode())
    ):
        raise ModelError(f"llama.cpp cannot add a lender: {library.take_errors()}")
    library.function("ggml_backend_register", None, _POINTER)(server)
    added = [device for device in library.devices() if device not in known]
    # llama.cpp connects afresh whenever nothing holds the connection. This back end does, and is never freed.
    if not library.function("ggml_backend_dev_init", _POINTER, _POINTER, _TEXT)(added[0].handle, None):
        raise ModelError(f"llama.cpp cannot use a lender: {library.take_errors()}")
    lent.update(zip((device.name for device in added), traits, strict=True))
    return [device.name for device in added]


def wait_for(devices: Iterable[library.Device]) -> None:
    """Waits until the lent ones among them have taken up their work. llama.cpp waits only until it is sent."""
    for device in devices:
        if device.name in lent:
            device.memory()
