"""Reads safetensors files as float32, a few rows at a time."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvrelay_worker.models.convert.source import SourceModel

# numpy has no bfloat16. It is the upper half of a float32, so it is read as an integer and shifted.
STORAGE = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_CHUNK_VALUES = 1 << 20
_HEADER_LIMIT_BYTES = 100_000_000  # the format's own


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a safetensors file."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        """Runs of whole rows, in order."""
        row_values = math.prod(self.shape[1:])
        step = max(1, _CHUNK_VALUES // row_values)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.shape[0], step):
                n_rows = min(step, self.shape[0] - start)
                values = np.fromfile(file, STORAGE[self.dtype], n_rows * row_values)
                if self.dtype == "BF16":
                    values = (values.astype(np.uint32) << 16).view(np.float32)
                yield values.astype(np.float32, copy=False).reshape(n_rows, *self.shape[1:])


def read_index(source: SourceModel) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for filename in source.shard_names():
        path = source.path(filename)
        try:
            tensors |= _read_header(path)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise source.damaged(f"{filename} is not a whole safetensors file ({error})") from error
    return tensors


def _read_header(path: Path) -> dict[str, StoredTensor]:
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > min(file_bytes - 8, _HEADER_LIMIT_BYTES):
            raise ValueError("its header's length is impossible")
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    data_start = 8 + header_bytes
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensor = StoredTensor(path, data_start + begin, entry["dtype"], tuple(entry["shape"]))
        if not 0 <= begin <= end <= file_bytes - data_start:
            raise ValueError(f"it ends before {name} does")
        storage = STORAGE.get(tensor.dtype)
        if storage and end - begin != math.prod(tensor.shape) * np.dtype(storage).itemsize:
            raise ValueError(f"the size of {name} does not fit its shape")
        tensors[name] = tensor
    return tensors
