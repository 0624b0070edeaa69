"""kvrelay certs"""

from pathlib import Path

import click

from kvrelay._credentials import CA_FILE, CERT_FILE, KEY_FILE
from kvrelay_cli import display, options
from kvrelay_cli.setup import authority
from kvrelay_cli.setup.authority import CA_KEY_FILE
from kvrelay_cli.setup.places import API_KEY_FILE, TOKEN_FILE, new_secret, plain_errors, write
from kvrelay_common import certificates

_SECRET_FILES = {TOKEN_FILE: "for --cluster-token-file", API_KEY_FILE: "for --api-key-file"}


def _make(out: Path, nodes: dict[Path, list[str]], days: int) -> list[tuple[Path, str]]:
    made: list[tuple[Path, str]] = []
    out.mkdir(parents=True, exist_ok=True)
    if authority.exists(out):
        signer = authority.load(out)
    else:
        signer = authority.create(out)
        made.append((out / CA_FILE, "for clients' --tls-ca"))
        made.append((out / CA_KEY_FILE, "signs further nodes: keep it off the servers"))
    for name, use in _SECRET_FILES.items():
        if not (out / name).exists():
            write(out / name, new_secret(), 0o600)
            made.append((out / name, use))
    for folder, hosts in nodes.items():
        node = certificates.issue(signer, hosts, days)
        folder.mkdir(exist_ok=True)
        write(folder / CA_FILE, signer.cert_pem, 0o644)
        write(folder / KEY_FILE, node.key_pem, 0o600)
        write(folder / CERT_FILE, node.cert_pem, 0o644)
        made.append((folder, f"for --tls-dir on {', '.join(hosts)}, until {node.certificate.not_valid_after_utc:%F}"))
    return made


@options.command("certs")
@click.argument("nodes", metavar="NODE...", nargs=-1, required=True, type=authority.NODE)
@options.flag("--out", "The folder. An authority that is there is used again.", metavar="DIR", default="certs")
@authority.days
@options.flag("--renew", "Replace the certificates of nodes that have one.", is_flag=True)
def command(nodes: tuple[list[str], ...], out: str, days: int, renew: bool) -> None:
    """Make a private authority, a cluster token, an API key, and a certificate for each NODE.

    A NODE lists the names and addresses by which others call one host, as gpu1,10.0.0.1. The first names its folder.
    """
    folders = {Path(out, authority.file_name_of(hosts)): hosts for hosts in nodes}
    if len(folders) < len(nodes):
        raise click.UsageError("two nodes start with the same name")
    for folder in folders:
        if folder.name in (CA_FILE, CA_KEY_FILE, *_SECRET_FILES):
            raise click.UsageError(f"a node cannot start with the name {folder.name}")
        if (folder / CERT_FILE).exists() and not renew:
            raise click.ClickException(f"{folder} has a certificate already: --renew replaces it")
    with plain_errors():
        click.echo(display.table(_make(Path(out), folders, days)))
