"""How to reach etcd. It stands apart from the client, which a cluster without etcd never imports."""

import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from kvrelay._credentials import File, read_secret, ssl_context
from kvrelay.errors import ConfigurationError
from kvrelay_common.network import split_address


def _url(member: str, default_scheme: str) -> str:
    scheme, _, address = member.strip().rstrip("/").rpartition("://")
    if "@" in address:
        raise ConfigurationError("--etcd takes no user or password: give --etcd-user and --etcd-password-file")
    try:
        split_address(address)
    except ValueError as error:
        raise ConfigurationError(f"--etcd: {error}") from None
    if scheme not in ("", "https", default_scheme):
        raise ConfigurationError(f"--etcd: {member} should start with {default_scheme}://")
    return f"{scheme or default_scheme}://{address}"


@dataclass(kw_only=True)
class EtcdConfig:
    """The members to try, where the keys lie, and the credentials, which a reload may replace."""

    urls: tuple[str, ...]
    prefix: str = "/kvrelay"
    ttl_s: int = 10
    context: ssl.SSLContext | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    tls_files: tuple[File, File, File] = (None, None, None)  # the authority, the certificate and its key
    password_file: File = None

    @property
    def files(self) -> list[File]:
        return [*self.tls_files, self.password_file]

    def read_again(self) -> Callable[[], None]:
        """Reads its files, and returns what puts them to use. Raises ConfigurationError."""
        context = ssl_context(*self.tls_files) if any(self.tls_files) else self.context
        password = read_secret("etcd password", None, self.password_file) or self.password

        def apply() -> None:
            self.context, self.password = context, password

        return apply

    @classmethod
    def take(cls, values: dict[str, Any]) -> Self | None:
        """Removes --etcd and its companions from a command's flags. Raises ConfigurationError."""
        own = {name: values.pop(name) for name in list(values) if name.startswith("etcd")}
        if not own.get("etcd"):
            return None
        files = (own.get("etcd_ca"), own.get("etcd_cert"), own.get("etcd_key"))
        password = read_secret("etcd password", own.get("etcd_password"), own.get("etcd_password_file"))
        if bool(password) != bool(own.get("etcd_user")):
            raise ConfigurationError("give both --etcd-user and its password, or neither")
        return cls(
            urls=tuple(_url(member, "https" if any(files) else "http") for member in own["etcd"].split(",")),
            prefix=own.get("etcd_prefix", cls.prefix),
            ttl_s=own.get("etcd_ttl", cls.ttl_s),
            context=ssl_context(*files) if any(files) else None,
            user=own.get("etcd_user"),
            password=password,
            tls_files=files,
            password_file=own.get("etcd_password_file"),
        )
