"""The files that a run's servers reload: each one's certificate, and each coordinator's keys and list of workers."""

import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvrelay import CredentialOptions
from kvrelay._credentials import CA_FILE, CERT_FILE, KEY_FILE
from kvrelay_common import certificates

KEYS_FILE, CONFIG_FILE = "keys.toml", "coordinator.toml"
_CERTIFICATE_DAYS = 30


def rename_over(path: Path, content: bytes) -> None:
    """Replaces a file at one stroke."""
    draft = path.with_name(".incoming")
    draft.write_bytes(content)
    draft.replace(path)


def new_secret() -> str:
    return secrets.token_hex(16)


class ServerFiles:
    """A folder for each server, by its name, under an authority and a cluster token that are made for the run."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._authority = folder, certificates.new_authority()
        self._token_file = folder / "cluster.token"
        self._token_file.write_text(new_secret())
        self._client_keys = [new_secret(), new_secret()]
        # By coordinator: the key that faults replace, and that no client uses.
        self.guest_keys: dict[str, str] = {}
        self._certify("harness")
        self.operator: CredentialOptions = {"tls_dir": folder / "harness", "cluster_token_file": self._token_file}

    def path(self, name: str, file: str) -> Path:
        return self._folder / name / file

    def _certify(self, name: str) -> None:
        (self._folder / name).mkdir()
        self.path(name, CA_FILE).write_bytes(self._authority.cert_pem)
        self.renew_certificate(name)

    def node_flags(self, name: str) -> dict[str, Any]:
        """Writes a server's credentials, and returns the flags that name them."""
        self._certify(name)
        return {"tls_dir": self._folder / name, "cluster_token_file": self._token_file}

    def coordinator_flags(self, name: str, workers: Sequence[str]) -> dict[str, Any]:
        """As `node_flags`, with a coordinator's keys and workers."""
        flags = self.node_flags(name) | {"keys": self.path(name, KEYS_FILE), "config": self.path(name, CONFIG_FILE)}
        self.renew_guest_key(name)
        self.list_workers(name, workers)
        return flags

    def client(self, number: int) -> CredentialOptions:
        """Clients belong to two teams, of which one has a private cache."""
        return self.holder_of(self._client_keys[number % len(self._client_keys)])

    def holder_of(self, key: str) -> CredentialOptions:
        return {"tls_ca": self.path("harness", CA_FILE), "api_key": key}

    def renew_certificate(self, name: str) -> None:
        identity = certificates.issue(self._authority, [name], _CERTIFICATE_DAYS)
        rename_over(self.path(name, KEY_FILE), identity.key_pem)
        rename_over(self.path(name, CERT_FILE), identity.cert_pem)

    def keys_text(self, guest_key: str) -> str:
        shared, private = self._client_keys
        tables = [f'[shared]\nkey = "{shared}"', f'[private]\nkey = "{private}"\nprivate-cache = true']
        return "\n".join([*tables, f'[guest]\nkey = "{guest_key}"\n'])

    def renew_guest_key(self, name: str) -> None:
        self.guest_keys[name] = new_secret()
        rename_over(self.path(name, KEYS_FILE), self.keys_text(self.guest_keys[name]).encode())

    def list_workers(self, name: str, workers: Sequence[str]) -> None:
        rename_over(self.path(name, CONFIG_FILE), f"workers = {json.dumps(list(workers))}\n".encode())
