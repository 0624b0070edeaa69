"""Looks for NaN and infinity in state. Finite logits do not rule them out: quantizing activations can swallow a NaN.

This is the one place that knows the layout inside llama.cpp's blobs. It only reads, and stops where the layout is not
the one it knows, which leaves the rest to the check of the logits.
"""

import math
import struct
from collections.abc import Iterator

import numpy as np

from kvrelay_worker.engine.context import Blob

# By ggml type: the bytes of a block, where in it a 16-bit word holds an exponent, and that exponent when all ones.
_EXPONENTS = {
    0: (4, 2, 0x7F80),  # f32
    1: (2, 0, 0x7C00),  # f16
    30: (2, 0, 0x7F80),  # bf16
    # Quantized types: the block's f16 scale.
    2: (18, 0, 0x7C00),
    3: (20, 0, 0x7C00),
    6: (22, 0, 0x7C00),
    7: (24, 0, 0x7C00),
    8: (34, 0, 0x7C00),
    20: (18, 0, 0x7C00),
}
_TENSOR_HEADER = struct.Struct("<iQ")  # type, bytes per cell
_TRANSPOSED_HEADER = struct.Struct("<iII")  # type, bytes per value, values per cell
_BLOB_HEADER_BYTES = 8


class _Reader:
    def __init__(self, blob: Blob) -> None:
        self._blob, self.offset = blob, _BLOB_HEADER_BYTES

    def words(self, count: int) -> tuple[int, ...]:
        values = struct.unpack_from(f"<{count}I", self._blob.data, self.offset)
        self.offset += 4 * count
        return values

    def tensors(self, cells: int, layers: int, *, transposed: bool = False) -> Iterator[tuple[int, Blob]]:
        """Every layer's K, and then every layer's V, which is transposed without flash attention."""
        for index in range(2 * layers):  # some layers have none
            header = _TRANSPOSED_HEADER if transposed and index >= layers else _TENSOR_HEADER
            kind, *sizes = header.unpack_from(self._blob.data, self.offset)
            start, cell_bytes = self.offset + header.size, math.prod(sizes)
            end = start + cells * cell_bytes
            if kind not in _EXPONENTS or not start < end <= len(self._blob) or cell_bytes % _EXPONENTS[kind][0]:
                return
            self.offset = end
            yield kind, self._blob[start:end]

    def attention(self, cell_bytes: int) -> Iterator[tuple[int, Blob]]:
        _, cells = self.words(2)
        if cells:
            self.offset += cells * cell_bytes
            transposed, layers, _, _ = self.words(4)
            yield from self.tensors(cells, layers, transposed=bool(transposed))

    def recurrent(self) -> Iterator[tuple[int, Blob]]:
        (cells,) = self.words(1)
        self.offset += cells * 8
        _, layers = self.words(2)
        yield from self.tensors(cells, layers)


def cell_bytes_of(page: Blob) -> int:
    """The bytes that describe one cell, from a page of positions 0 and 1. Some models add three words to each."""
    return 12 if len(page) < 36 or struct.unpack_from("<II", page.data, 28) == (1, 1) else 24


def recurrent_cells(checkpoint: Blob) -> int:
    """Of a checkpoint that has no window. llama.cpp aborts on most counts but 1."""
    return int.from_bytes(checkpoint[_BLOB_HEADER_BYTES : _BLOB_HEADER_BYTES + 4].tobytes(), "little")


def is_finite(blob: Blob, cell_bytes: int, *, attention: bool, recurrent: bool) -> bool:
    """The flags say which parts the blob has."""
    reader = _Reader(blob)
    parts = [*([reader.attention(cell_bytes)] if attention else []), *([reader.recurrent()] if recurrent else [])]
    try:
        for kind, data in (tensor for part in parts for tensor in part):
            block_bytes, offset, all_ones = _EXPONENTS[kind]
            words = data.view("<u2")[offset // 2 :: block_bytes // 2]
            # The largest positive and the largest negative value, with no array in between.
            if words.view(np.int16).max() >= all_ones or words.max() >= 0x8000 | all_ones:
                return False
    except struct.error:
        pass  # the end of the blob
    return True
