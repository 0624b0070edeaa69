"""Where a machine keeps kvrelay's files, and how they are written."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import click

SETTINGS_FOLDER = Path("/etc/kvrelay")
STATE_FOLDER = Path("/var/lib/kvrelay")
# Only root may enter it: no server needs the authority's key.
AUTHORITY_FOLDER = SETTINGS_FOLDER / "authority"
TOKEN_FILE, SPARE_TOKEN_FILE, API_KEY_FILE, METRICS_KEY_FILE = "cluster.token", "spare.tokens", "api.key", "metrics.key"


class Owner(NamedTuple):
    uid: int
    gid: int


def write(path: Path, data: bytes, mode: int, owner: Owner | None = None) -> None:
    """Writes a file so that it is never half written, and never more readable than `mode`."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            if owner:
                os.fchown(file.fileno(), *owner)
            file.write(data)
        scratch.replace(path)
    except OSError as error:
        scratch.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def new_secret() -> bytes:
    return f"{secrets.token_hex(32)}\n".encode()


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turns a failure with a file into one line."""
    try:
        yield
    except OSError as error:
        hint = " (it needs sudo)" if isinstance(error, PermissionError) and os.geteuid() else ""
        raise click.ClickException(f"{error.filename}: {error.strerror}{hint}") from None
