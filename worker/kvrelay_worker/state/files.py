"""The format of a cache file, which holds one section. docs/formats.md describes it."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

import xxhash

from kvrelay_common.pages import PAGE_TOKENS, Position, page_start
from kvrelay_worker.state import buffers
from kvrelay_worker.state.sections import CHECKPOINT, LOGITS, PAGE, Header, Section

SUFFIX, UNFINISHED_SUFFIX = ".kvc", ".kvc-draft"
_MAGIC, _VERSION = b"KVRCACHE", 1
# Magic, version, kind, n_tokens, next_pos, length, key, parent, digest.
_FIXED = struct.Struct("<8sIIIIQ16s16s16s")
_CHECKSUM_BYTES = 8
MAX_HEADER_BYTES = _FIXED.size + 4 * PAGE_TOKENS + _CHECKSUM_BYTES


def name_of(header: Header) -> str:
    return f"{header.key.hex()}-{header.kind}{SUFFIX}"


def write(folder: Path, section: Section) -> None:
    """Writes a section's file. There is no fsync: a file that a power cut tears fails its checks, and is a miss."""
    h = section.header
    front = _FIXED.pack(_MAGIC, _VERSION, h.kind, h.n_tokens, h.next_pos, h.length, h.key, h.parent, h.digest) + h.tail
    path = folder / name_of(h)
    unfinished = path.with_suffix(UNFINISHED_SUFFIX)
    try:
        # Prompts can be read back from these files.
        with open(unfinished, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(front + xxhash.xxh3_64_digest(front))
            file.write(section.data.data)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _read_header(file: BinaryIO, name: str) -> Header:
    fixed = file.read(_FIXED.size)
    if len(fixed) < _FIXED.size or not fixed.startswith(_MAGIC):
        raise ValueError("it is not a cache file")
    _, version, kind, n_tokens, next_pos, length, key, parent, digest = _FIXED.unpack(fixed)
    if version != _VERSION or kind not in (PAGE, CHECKPOINT, LOGITS):
        raise ValueError(f"it has version {version} and kind {kind}")
    tail = file.read(4 * (n_tokens - page_start(n_tokens)))
    header = Header(kind, key, n_tokens, Position(next_pos), length, digest, parent, tail)
    if file.read(_CHECKSUM_BYTES) != xxhash.xxh3_64_digest(fixed + tail) or name != name_of(header):
        raise ValueError("its header is damaged")
    if os.fstat(file.fileno()).st_size != file.tell() + length:
        raise ValueError("it has the wrong length")
    return header


def read_header(path: Path) -> Header:
    """Reads and checks a file's header. Raises OSError or ValueError."""
    with path.open("rb") as file:
        return _read_header(file, path.name)


def read(path: Path) -> Section:
    """Reads a section, whose digest the restore will check. Raises OSError or ValueError."""
    with path.open("rb") as file:
        header = _read_header(file, path.name)
        data = buffers.take(header.length)
        if file.readinto(data.data) != header.length:
            raise ValueError("it has the wrong length")
        return Section(header, data)
