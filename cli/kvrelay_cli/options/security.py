"""The flags for keys, tokens and certificates, and for etcd, which has its own."""

import functools
from collections.abc import Callable
from typing import Any, cast

from kvrelay import Client, CredentialOptions
from kvrelay_cli.options import coordinators
from kvrelay_cli.options.base import ADDRESS, Decorator, flag, together
from kvrelay_common.etcd_config import EtcdConfig


def _file(name: str, help: str) -> Decorator[Any]:
    return flag(name, help, metavar="FILE")


_token = together(
    flag("--cluster-token", "The secret that nodes and operators share."),
    _file("--cluster-token-file", "A file that holds it."),
)
_tls = together(
    flag("--tls-dir", "A folder with ca.crt, tls.crt and tls.key, as `kvrelay certs` makes.", metavar="DIR"),
    _file("--tls-ca", "The authority that the other side's certificate must come from."),
    _file("--tls-cert", "This side's certificate."),
    _file("--tls-key", "Its key."),
    flag("--tls-name", "The name that a called server's certificate must have. By default, its host as given."),
    flag("--tls", "Call with TLS and the system's authorities. Any other --tls flag implies TLS.", is_flag=True),
)

node = together(
    _token,
    _tls,
    flag("--mutual-tls", "With an authority, workers ask callers for a certificate.", is_flag=True, default=True),
    flag("--insecure", "Listen beyond loopback without credentials.", is_flag=True),
)

front = together(
    flag("--api-key", "A key that clients may use. May be repeated.", multiple=True),
    _file("--api-key-file", "A file with a key on each line."),
    _file("--front-cert", "A certificate for --grpc and --http, in place of the node's."),
    _file("--front-key", "Its key."),
    flag("--operator-grpc", "Where to serve gRPC to callers with a node's certificate.", type=ADDRESS),
)

etcd = together(
    flag("--etcd", "Members of an etcd, in which workers list themselves.", metavar="[https://]HOST:PORT,..."),
    flag("--etcd-prefix", "Clusters that share an etcd each need their own.", default=EtcdConfig.prefix),
    _file("--etcd-ca", "The authority of etcd's certificate."),
    _file("--etcd-cert", "A certificate to show to etcd."),
    _file("--etcd-key", "Its key."),
    flag("--etcd-user", "A user of etcd."),
    flag("--etcd-password", "That user's password."),
    _file("--etcd-password-file", "A file that holds it."),
)

_key = together(
    flag("--api-key", "The key, if the server asks for one."),
    _file("--api-key-file", "A file whose first key is used."),
)
http_caller = together(_key, _tls)
caller = together(_key, _token, _tls)


def take_credentials(values: dict[str, Any]) -> CredentialOptions:
    """Removes the flags of `caller` from a command's."""
    credentials = {name: values.pop(name) for name in CredentialOptions.__annotations__ if name in values}
    return cast(CredentialOptions, credentials)


def connected(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags that reach a coordinator, and in their place an open `client`."""

    @functools.wraps(command)
    def run(grpc: tuple[str, ...], **values: Any) -> None:
        with Client(grpc, **take_credentials(values)) as client:
            command(client=client, **values)

    decorated: Callable[..., None] = together(coordinators, caller)(run)
    return decorated
