"""The lender's end of llama.cpp's commands. It fills in cached weights, and tells the truth about free RAM."""

import struct

import psutil
from blake3 import blake3

from kvrelay_worker.lending import commands
from kvrelay_worker.lending.channel import Channel
from kvrelay_worker.lending.commands import OFFER, Forwarder
from kvrelay_worker.lending.lender.backend import Backend
from kvrelay_worker.lending.lender.store import WeightStore

_MEMORY = struct.Struct("<QQ")


class LenderForwarder(Forwarder):
    """Passes one worker's commands to a backend."""

    def __init__(self, client: Channel, backend: Backend, store: WeightStore) -> None:
        super().__init__(client, backend.server)
        self._backend, self._store = backend, store
        self._cpus = {index for index, device in enumerate(backend.devices) if device.is_cpu}

    def _handle(self, command: int, n_bytes: int) -> None:
        if command == commands.OFFER_WEIGHTS:
            self._set_weights(self._client.read(n_bytes))
        elif command == commands.GET_DEVICE_MEMORY:
            self._tell_memory(self._client.read(n_bytes))
        elif command == commands.COMM_INIT:
            raise OSError("the worker asked llama.cpp to open a port of its own to the network")
        else:
            self._forward(command, n_bytes)

    def _set_weights(self, offer: bytes) -> None:
        place, (n_bytes, digest) = offer[: -OFFER.size], OFFER.unpack(offer[-OFFER.size :])
        piece = self._store.get(digest)
        commands.send_reply(self._client, bytes([piece is not None]))
        if piece is None:
            piece = self._client.read(n_bytes)
            if blake3(piece).digest() != digest:
                raise OSError("weights were damaged on their way here")
            self._store.put(digest, piece)
        self._server.write(commands.HEADER.pack(commands.SET_TENSOR, len(place) + len(piece)) + place)
        self._server.write(piece)

    def _tell_memory(self, request: bytes) -> None:
        """For a CPU, llama.cpp calls all the machine's RAM free. It is asked all the same, for `remote.wait_for`."""
        reply = commands.ask(self._server, commands.GET_DEVICE_MEMORY, request, _MEMORY.size)
        if int.from_bytes(request, "little") in self._cpus:
            reply = _MEMORY.pack(self._backend.free_ram_bytes(), psutil.virtual_memory().total)
        commands.send_reply(self._client, reply)
