"""A cluster's certificate authority, as a folder."""

from pathlib import Path

import click

from kvrelay._credentials import CA_FILE
from kvrelay_cli import options
from kvrelay_cli.setup.places import write
from kvrelay_common import certificates
from kvrelay_common.certificates import Identity
from kvrelay_common.settings import Parsed, items_of

CA_KEY_FILE = "ca.key"


def _hosts(text: str) -> list[str]:
    hosts = [item.removeprefix("[").removesuffix("]") for item in items_of(text)]
    for host in hosts:
        certificates.subject_name(host)
    return hosts


# The names and addresses by which others call one machine.
NODE = Parsed("host,...", _hosts)
days = options.flag(
    "--days", "How long a node's certificate lasts.", type=click.IntRange(1, certificates.AUTHORITY_DAYS), default=825
)


def file_name_of(hosts: list[str]) -> str:
    """What a node's folder or invitation is called."""
    return hosts[0].replace("*", "_").replace(":", "_")


def exists(folder: Path) -> bool:
    return (folder / CA_FILE).exists() or (folder / CA_KEY_FILE).exists()


def load(folder: Path) -> Identity:
    cert, key = folder / CA_FILE, folder / CA_KEY_FILE
    try:
        return Identity.load(cert.read_bytes(), key.read_bytes())
    except (ValueError, TypeError):
        raise click.ClickException(f"{cert} and {key} are not an authority that `kvrelay certs` made") from None


def create(folder: Path) -> Identity:
    authority = certificates.new_authority()
    write(folder / CA_KEY_FILE, authority.key_pem, 0o600)
    write(folder / CA_FILE, authority.cert_pem, 0o644)
    return authority
