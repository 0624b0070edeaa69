"""Reads and writes saved state. docs/formats.md describes the format."""

import os
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from google.protobuf.message import DecodeError

from kvrelay.errors import InvalidRequestError
from kvrelay.types import StateInfo
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb

StatePath = str | os.PathLike[str]

VERSION = 1
_MAGIC = b"KVRSTATE"
_PREAMBLE = struct.Struct("<8sI")
_RECORD = struct.Struct("<II")  # length, CRC-32
_MAX_RECORD_BYTES = 32 << 20


def _refuse(path: StatePath, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{path} {problem}", field="state")


@contextmanager
def writing(path: StatePath) -> Iterator[Callable[[pb.StateRecord], None]]:
    """The file appears, or replaces an older one, only when the block ends without an error."""
    target = Path(path)
    if target.is_dir():
        raise _refuse(path, "is a folder")
    try:
        descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    except OSError as error:
        raise _refuse(path, f"cannot be written: {error.strerror}") from None
    try:
        with open(descriptor, "wb") as file:
            file.write(_PREAMBLE.pack(_MAGIC, VERSION))

            def write(record: pb.StateRecord) -> None:
                data = record.SerializeToString()
                file.writelines([_RECORD.pack(len(data), zlib.crc32(data)), data])

            yield write
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, target)
    except OSError as error:
        raise _refuse(path, f"cannot be written: {error.strerror}") from None
    finally:
        Path(draft).unlink(missing_ok=True)


def records(path: StatePath) -> Iterator[pb.StateRecord]:
    """A header, frames and a manifest; anything else raises InvalidRequestError."""
    try:
        with open(path, "rb") as file:
            preamble = file.read(_PREAMBLE.size)
            if len(preamble) < _PREAMBLE.size or not preamble.startswith(_MAGIC):
                raise _refuse(path, "is not a kvrelay state file")
            if (version := _PREAMBLE.unpack(preamble)[1]) != VERSION:
                raise _refuse(path, f"has format version {version}, and this kvrelay reads version {VERSION}")
            allowed: tuple[str, ...] = ("header",)
            while allowed:
                offset = file.tell()
                length, checksum = _RECORD.unpack(file.read(_RECORD.size))
                data = file.read(min(length, _MAX_RECORD_BYTES))
                if len(data) < min(length, _MAX_RECORD_BYTES):
                    raise struct.error
                record = pb.StateRecord.FromString(data if zlib.crc32(data) == checksum else b"")
                if record.WhichOneof("kind") not in allowed:
                    raise _refuse(path, f"is damaged in the record at byte {offset}")
                allowed = () if record.HasField("manifest") else ("frame", "manifest")
                yield record
    except (struct.error, DecodeError):
        raise _refuse(path, "is cut short") from None
    except OSError as error:
        raise _refuse(path, f"cannot be read: {error.strerror}") from None


def inspect_state(path: StatePath) -> StateInfo:
    """Reads the whole file, so it also shows that the file is intact. It needs no cluster."""
    checkpoints: set[int] = set()
    try:
        for record in records(path):
            if record.HasField("header"):
                header = record.header
            elif record.HasField("manifest"):
                manifest = wpb.Manifest.FromString(record.manifest).state
            elif (section := wpb.TransferRequest.FromString(record.frame).section).kind == wpb.SECTION_KIND_CHECKPOINT:
                checkpoints.add(section.n_tokens)
    except DecodeError:
        raise _refuse(path, "has a record that cannot be read") from None
    return StateInfo(
        version=VERSION,
        model=header.model,
        fingerprint=dict(sorted(header.fingerprint.items())),
        cache_salt=header.cache_salt,
        tokens=list(header.tokens),
        checkpoints=sorted(checkpoints),
        state_bytes=manifest.state_bytes,
        file_bytes=os.path.getsize(path),
    )
