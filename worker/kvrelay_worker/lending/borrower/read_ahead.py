"""Guesses the reads of an export, so that a run of cells costs one round trip and not one for each tensor.

llama.cpp reads the same rows of every tensor of a cache, one after another, and waits for each. A wrong guess only
wastes bytes: an answer is used for exactly the request that fetched it, and only until any other command.
"""

from collections import defaultdict

from kvrelay_worker.lending.commands import GET_PLACE, TENSOR_BYTES, Tensor

_MAX_HELD_BYTES = 256 << 20


class ReadAhead:
    """Learns the tensors of each cache from the reads that pass, and holds what was fetched early. It does no I/O."""

    def __init__(self) -> None:
        # By buffer: the descriptions of its state tensors, in the order of their first reads.
        self._tensors: defaultdict[int, dict[bytes, Tensor]] = defaultdict(dict)
        self._held: dict[bytes, bytes] = {}
        self._held_bytes = 0

    def requests_after(self, request: bytes) -> list[bytes]:
        """The GET_TENSOR requests that are likely to follow this one."""
        tensor, (offset, n_bytes) = Tensor.parse(request), GET_PLACE.unpack_from(request, TENSOR_BYTES)
        if not tensor.name.startswith(b"cache_") or offset % tensor.row_bytes or n_bytes % tensor.row_bytes:
            return []
        known, description = self._tensors[tensor.buffer], request[:TENSOR_BYTES]
        known[description] = tensor
        first_row, n_rows = offset // tensor.row_bytes, n_bytes // tensor.row_bytes
        requests, room_bytes, descriptions = [], _MAX_HELD_BYTES - self._held_bytes - n_bytes, list(known)
        for later in descriptions[descriptions.index(description) + 1 :]:
            other = known[later]
            if other.n_rows == tensor.n_rows and (room_bytes := room_bytes - n_rows * other.row_bytes) >= 0:
                requests.append(later + GET_PLACE.pack(first_row * other.row_bytes, n_rows * other.row_bytes))
        return [each for each in requests if each not in self._held]

    def hold(self, request: bytes, data: bytes) -> None:
        self._held[request] = data
        self._held_bytes += len(data)

    def take(self, request: bytes) -> bytes | None:
        if (data := self._held.pop(request, None)) is not None:
            self._held_bytes -= len(data)
        return data

    def drop(self) -> None:
        """Call it at every command that might change a tensor."""
        self._held.clear()
        self._held_bytes = 0

    def forget_buffer(self, buffer: int) -> None:
        self._tensors.pop(buffer, None)
