"""GGUF files on disk: the names of a split model's parts, and the checks that come before llama.cpp opens them."""

import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path

from kvrelay_worker.errors import ModelError

_SPLIT = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>(?!0{5})\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class ModelFiles:
    """A model that is on this machine's disk."""

    name: str  # what clients call the model
    paths: tuple[Path, ...]  # one GGUF, or all the parts of a split one in order


def stem(filename: str) -> str:
    split = _SPLIT.fullmatch(filename)
    return split["stem"] if split else re.sub(r"(?i)(?<=.)\.gguf$", "", filename)


def part_names(filename: str) -> tuple[str, ...]:
    """Every part of the model that `filename` belongs to, in order."""
    split = _SPLIT.fullmatch(filename)
    if not split:
        return (filename,)
    numbers = range(1, int(split["count"]) + 1)
    return tuple(f"{split['stem']}-{number:05}-of-{split['count']}{split['suffix']}" for number in numbers)


def from_path(path: Path) -> ModelFiles:
    """The model that a GGUF file is, or is a part of. Raises ModelError."""
    check_gguf(path)
    parts = tuple(path.with_name(name) for name in part_names(path.name))
    for number, part in enumerate(parts, 1):
        if not os.path.exists(part):
            raise ModelError(f"part {number} of {len(parts)} is missing: put {part.name} in {part.parent}")
        check_gguf(part)
    return ModelFiles(stem(path.name), parts)


def check_gguf(path: Path) -> None:
    if read_start(path).startswith(b"GGUF"):
        return
    if path.suffix == ".safetensors":
        raise ModelError(f"{path} is not a GGUF file: to convert it, pass its folder, {path.parent}")
    raise ModelError(f"{path} is not a GGUF file: pass a .gguf file, a safetensors folder or hf:org/repo")


def read_start(path: Path) -> bytes:
    """The first bytes of one of a model's files, once it is known to be readable and to hold real content."""
    try:
        # Opening a pipe would wait for a writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"{path} is not a regular file: save the model to disk and pass that path")
        with path.open("rb") as file:
            start = file.read(64)
    except (FileNotFoundError, NotADirectoryError):
        raise ModelError(f"{path} does not exist: check the path, or write hf:org/repo to download a model") from None
    except OSError as error:
        raise unreadable(path, error) from error
    if not start:
        raise ModelError(f"{path} is empty: download it again")
    if start.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository")
    return start


def unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"cannot read {path} ({error.strerror}): check the path and its permissions")
