"""The worker's end of llama.cpp's commands. It keeps cached weights off the network, and reads state ahead."""

import re
import threading
import time

from blake3 import blake3

from kvrelay_worker.lending import commands
from kvrelay_worker.lending.borrower.read_ahead import ReadAhead
from kvrelay_worker.lending.channel import Channel
from kvrelay_worker.lending.commands import MAX_OFFER_BYTES, SET_PLACE, TENSOR_BYTES, Forwarder, Tensor

# Only what comes from a model's files may reach a lender's disk. No input, activation or state has such a name.
_WEIGHTS_NAME = re.compile(rb"blk\.\d+\.[\w.]+|[\w.]+\.(weight|bias)")
_MIN_OFFER_BYTES = 2048
# All of them must fit the sockets' buffers, since the first reply is read only after the last is written.
_MAX_READS_AT_ONCE = 128


class BorrowerForwarder(Forwarder):
    """One thread runs it. Others may read its counts, and `probe`."""

    def __init__(self, client: Channel, server: Channel, *, caches_weights: bool) -> None:
        super().__init__(client, server)
        self._caches_weights, self._ahead, self._turn = caches_weights, ReadAhead(), threading.Lock()
        self.sent_weight_bytes = self.cached_weight_bytes = 0
        self.busy_since_s: float | None = None

    def probe(self, timeout_s: float) -> float | None:
        """Asks an idle server something, and returns the time that it took. None if it is not known to be idle."""
        if not self._turn.acquire(blocking=False):
            return None
        try:
            was_settled, self.busy_since_s = self._is_settled, (started_s := time.monotonic())
            self._server.socket.settimeout(timeout_s if was_settled else None)
            commands.count_devices(self._server)
            self._server.socket.settimeout(None)
            self._is_settled, self.busy_since_s = True, None
            return time.monotonic() - started_s if was_settled else None
        finally:
            self._turn.release()

    def _handle(self, command: int, n_bytes: int) -> None:
        with self._turn:
            self.busy_since_s = time.monotonic()
            if command == commands.GET_TENSOR:
                self._read(self._client.read(n_bytes))
            else:
                self._ahead.drop()
                self._change(command, n_bytes)
            self.busy_since_s = None

    def _change(self, command: int, n_bytes: int) -> None:
        start = b""
        if command == commands.FREE_BUFFER:
            start = self._client.read(n_bytes)
            self._ahead.forget_buffer(int.from_bytes(start, "little"))
        elif command == commands.SET_TENSOR:
            start = self._client.read(TENSOR_BYTES + SET_PLACE.size)
            if _WEIGHTS_NAME.fullmatch(Tensor.parse(start).name):
                if self._caches_weights and n_bytes >= _MIN_OFFER_BYTES:
                    self._offer_weights(start, n_bytes - len(start))
                    return
                self.sent_weight_bytes += n_bytes - len(start)
        self._forward(command, n_bytes, start)

    def _offer_weights(self, start: bytes, n_bytes: int) -> None:
        """Sends a tensor piece by piece, and of each only its digest if the lender has it."""
        server, (_, offset) = self._server, SET_PLACE.unpack_from(start, TENSOR_BYTES)
        for done in range(0, n_bytes, MAX_OFFER_BYTES):
            piece = self._client.read(min(n_bytes - done, MAX_OFFER_BYTES))
            place = start[:TENSOR_BYTES] + SET_PLACE.pack(0, offset + done)
            offer = place + commands.OFFER.pack(len(piece), blake3(piece).digest())
            self.round_trips += 1
            if any(commands.ask(server, commands.OFFER_WEIGHTS, offer, 1)):
                self.cached_weight_bytes += len(piece)
            else:
                server.write(piece)
                server.flush()
                self.sent_weight_bytes += len(piece)
        self._is_settled = False

    def _read(self, request: bytes) -> None:
        if (data := self._ahead.take(request)) is not None:
            commands.send_reply(self._client, data)
        elif later := self._ahead.requests_after(request):
            self._fetch([request, *later])
            self._read(request)
        else:
            self._forward(commands.GET_TENSOR, len(request), request)

    def _fetch(self, requests: list[bytes]) -> None:
        server = self._server
        for first in range(0, len(requests), _MAX_READS_AT_ONCE):
            batch = requests[first : first + _MAX_READS_AT_ONCE]
            for request in batch:
                commands.write_command(server, commands.GET_TENSOR, request)
            server.flush()
            self.round_trips += 1
            for request in batch:
                self._ahead.hold(request, server.read(commands.read_length(server)))
        self._is_settled = True
