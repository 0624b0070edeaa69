"""kvrelay certs"""

import os
import secrets
from pathlib import Path

import click

from kvrelay._credentials import CA_FILE, CERT_FILE, KEY_FILE
from kvrelay_cli import display, options
from kvrelay_common import certificates
from kvrelay_common.certificates import Identity
from kvrelay_common.settings import items_of

_CA_KEY_FILE = "ca.key"
_SECRET_FILES = {"cluster.token": "for --cluster-token-file", "api.key": "for --api-key-file"}


def _hosts(text: str) -> list[str]:
    hosts = [item.removeprefix("[").removesuffix("]") for item in items_of(text)]
    for host in hosts:
        certificates.subject_name(host)
    return hosts


def _write(path: Path, data: bytes, mode: int) -> None:
    """Writes a file so that it is never half written, and never more readable than `mode`."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(data)
    scratch.replace(path)


def _authority(out: Path, made: list[tuple[Path, str]]) -> Identity:
    cert, key = out / CA_FILE, out / _CA_KEY_FILE
    if cert.exists() or key.exists():
        try:
            return Identity.load(cert.read_bytes(), key.read_bytes())
        except (ValueError, TypeError):
            raise click.ClickException(f"{cert} and {key} are not an authority that `kvrelay certs` made") from None
    authority = certificates.new_authority()
    _write(key, authority.key_pem, 0o600)
    _write(cert, authority.cert_pem, 0o644)
    made += [(cert, "for clients' --tls-ca"), (key, "signs further nodes: keep it off the servers")]
    return authority


def _make(out: Path, nodes: dict[Path, list[str]], days: int) -> list[tuple[Path, str]]:
    made: list[tuple[Path, str]] = []
    out.mkdir(parents=True, exist_ok=True)
    authority = _authority(out, made)
    for name, use in _SECRET_FILES.items():
        if not (out / name).exists():
            _write(out / name, f"{secrets.token_hex(32)}\n".encode(), 0o600)
            made.append((out / name, use))
    for folder, hosts in nodes.items():
        node = certificates.issue(authority, hosts, days)
        folder.mkdir(exist_ok=True)
        _write(folder / CA_FILE, authority.cert_pem, 0o644)
        _write(folder / KEY_FILE, node.key_pem, 0o600)
        _write(folder / CERT_FILE, node.cert_pem, 0o644)
        made.append((folder, f"for --tls-dir on {', '.join(hosts)}, until {node.certificate.not_valid_after_utc:%F}"))
    return made


@options.command("certs")
@click.argument("nodes", metavar="NODE...", nargs=-1, required=True, type=options.Parsed("host,...", _hosts))
@options.flag("--out", "The folder. An authority that is there is used again.", metavar="DIR", default="certs")
@options.flag(
    "--days", "How long a node's certificate lasts.", type=click.IntRange(1, certificates.AUTHORITY_DAYS), default=825
)
@options.flag("--renew", "Replace the certificates of nodes that have one.", is_flag=True)
def command(nodes: tuple[list[str], ...], out: str, days: int, renew: bool) -> None:
    """Make a private authority, a cluster token, an API key, and a certificate for each NODE.

    A NODE lists the names and addresses by which others call one host, as gpu1,10.0.0.1. The first names its folder.
    """
    folders = {Path(out, hosts[0].replace("*", "_").replace(":", "_")): hosts for hosts in nodes}
    if len(folders) < len(nodes):
        raise click.UsageError("two nodes start with the same name")
    for folder in folders:
        if folder.name in (CA_FILE, _CA_KEY_FILE, *_SECRET_FILES):
            raise click.UsageError(f"a node cannot start with the name {folder.name}")
        if (folder / CERT_FILE).exists() and not renew:
            raise click.ClickException(f"{folder} has a certificate already: --renew replaces it")
    try:
        click.echo(display.table(_make(Path(out), folders, days)))
    except OSError as error:
        raise click.ClickException(f"{error.filename}: {error.strerror}") from None
