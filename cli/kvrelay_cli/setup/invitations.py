"""An invitation: one file with all the credentials that a machine needs to join a cluster."""

from typing import Literal, Self

import click
import pydantic

from kvrelay._credentials import CA_FILE, CERT_FILE, KEY_FILE
from kvrelay_cli.setup.places import (
    API_KEY_FILE,
    METRICS_KEY_FILE,
    SETTINGS_FOLDER,
    SPARE_TOKEN_FILE,
    TOKEN_FILE,
    Owner,
    new_secret,
    write,
)
from kvrelay_common import certificates
from kvrelay_common.certificates import Identity

_NO_SPARE_TOKENS = "# Cluster tokens that are accepted but not sent, while the cluster changes its token.\n"
_PUBLIC_FILES = (CA_FILE, CERT_FILE)
# The cluster's own files, by the kind of server that needs them.
_FOR_ALL = (CA_FILE, TOKEN_FILE, SPARE_TOKEN_FILE)
SHARED_FILES = {
    "coordinator": (*_FOR_ALL, METRICS_KEY_FILE, API_KEY_FILE),
    "worker": (*_FOR_ALL, METRICS_KEY_FILE),
    "host": (*_FOR_ALL, METRICS_KEY_FILE),
    "lend": _FOR_ALL,
}


def new_cluster(authority: Identity) -> dict[str, str]:
    """The shared files of a cluster that has none yet."""
    secrets = {name: new_secret().decode() for name in (TOKEN_FILE, METRICS_KEY_FILE, API_KEY_FILE)}
    return {CA_FILE: authority.cert_pem.decode(), SPARE_TOKEN_FILE: _NO_SPARE_TOKENS, **secrets}


def this_cluster(server: str) -> dict[str, str]:
    """Those of this machine's shared files that such a server needs."""
    return {name: (SETTINGS_FOLDER / name).read_text("utf-8-sig") for name in SHARED_FILES[server]}


class Invitation(pydantic.BaseModel):
    """The files for a machine's settings folder, by name. A coordinator is also told the workers."""

    format: Literal["kvrelay-invitation-1"] = "kvrelay-invitation-1"
    files: dict[str, str]
    workers: list[str] = []

    @classmethod
    def issue(cls, authority: Identity, hosts: list[str], days: int, shared: dict[str, str]) -> Self:
        """Makes the machine's key and certificate, and puts them beside the cluster's `shared` files."""
        node = certificates.issue(authority, hosts, days)
        if not certificates.is_issued_by(node.cert_pem, shared[CA_FILE].encode()):
            raise click.ClickException(f"that authority is not one of those in {SETTINGS_FOLDER / CA_FILE}")
        return cls(files={**shared, KEY_FILE: node.key_pem.decode(), CERT_FILE: node.cert_pem.decode()})

    @classmethod
    def parse(cls, text: str, source: str, server: str) -> Self:
        """Reads an invitation for such a server. It keeps only the files that the server needs."""
        try:
            invitation = cls.model_validate_json(text)
        except pydantic.ValidationError:  # whose message would quote the secrets
            raise click.ClickException(f"{source} is not a whole invitation from `kvrelay invite`") from None
        needed = (*SHARED_FILES[server], KEY_FILE, CERT_FILE)
        if missing := [name for name in needed if name not in invitation.files]:
            advice = f"make one with `kvrelay invite --as {server}`"
            raise click.ClickException(f"{source} has no {missing[0]}, which a {server} needs: {advice}")
        return invitation.model_copy(update={"files": {name: invitation.files[name] for name in needed}})

    def check_same_cluster(self) -> None:
        """Refuses to replace the credentials of another cluster, whose servers on this machine would be cut off."""
        if not (SETTINGS_FOLDER / CERT_FILE).exists():
            return
        old_cert, old_ca = ((SETTINGS_FOLDER / name).read_bytes() for name in (CERT_FILE, CA_FILE))
        new_cert, new_ca = (self.files[name].encode() for name in (CERT_FILE, CA_FILE))
        if not (certificates.is_issued_by(new_cert, old_ca) or certificates.is_issued_by(old_cert, new_ca)):
            raise click.ClickException(f"this machine is in another cluster: to leave that, remove {SETTINGS_FOLDER}")

    def install(self, owner: Owner) -> None:
        """Writes the files. Only the service's user may read the secret ones."""
        for name, text in self.files.items():
            write(SETTINGS_FOLDER / name, text.encode(), 0o644 if name in _PUBLIC_FILES else 0o600, owner)
