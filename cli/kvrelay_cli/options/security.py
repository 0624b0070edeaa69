"""The flags for keys, tokens and certificates, and for etcd, which has its own."""

import functools
from collections.abc import Callable
from typing import Any, cast

import click

from kvrelay import Client, CredentialOptions
from kvrelay_cli.options import coordinators
from kvrelay_cli.options.base import together, under
from kvrelay_cli.ports import naming_wrong_ports
from kvrelay_common.etcd_config import EtcdConfig

_security, _etcd = under("Security"), under("Discovery through etcd")

_token = together(
    _security("--cluster-token", "The secret that nodes and operators share."),
    _security("--cluster-token-file", "A file that holds it.", metavar="FILE"),
)
_tls = together(
    _security("--tls-dir", "A folder with ca.crt, tls.crt and tls.key, as `kvrelay certs` makes.", metavar="DIR"),
    _security("--tls-ca", "The authority that the other side's certificate must come from.", metavar="FILE"),
    _security("--tls-cert", "This side's certificate.", metavar="FILE"),
    _security("--tls-key", "Its key.", metavar="FILE"),
    _security("--tls-name", "The name that a called server's certificate must have. By default, its host as given."),
    _security("--tls", "Call with TLS and the system's authorities. Any other --tls flag implies TLS.", is_flag=True),
)

node = together(
    _token,
    _tls,
    _security("--mutual-tls", "With an authority, workers ask callers for a certificate.", is_flag=True, default=True),
    _security("--insecure", "Listen beyond loopback without credentials.", is_flag=True),
)

front = together(
    _security("--api-key", "A key that clients may use. May be repeated.", multiple=True),
    _security("--api-key-file", "A file with a key on each line.", metavar="FILE"),
    _security("--keys", "A TOML file of named keys, each with its priority, models and limits.", metavar="FILE"),
    _security("--front-cert", "A certificate for --grpc and --http, in place of the node's.", metavar="FILE"),
    _security("--front-key", "Its key.", metavar="FILE"),
)

etcd = together(
    _etcd("--etcd", "Members of an etcd, in which workers list themselves.", metavar="[https://]HOST:PORT,..."),
    _etcd("--etcd-prefix", "Clusters that share an etcd each need their own.", default=EtcdConfig.prefix),
    _etcd("--etcd-ca", "The authority of etcd's certificate.", metavar="FILE"),
    _etcd("--etcd-cert", "A certificate to show to etcd.", metavar="FILE"),
    _etcd("--etcd-key", "Its key.", metavar="FILE"),
    _etcd("--etcd-user", "A user of etcd."),
    _etcd("--etcd-password", "That user's password."),
    _etcd("--etcd-password-file", "A file that holds it.", metavar="FILE"),
)

etcd_ttl = _etcd(
    "--etcd-ttl",
    "Seconds that etcd lists a worker that has died.",
    type=click.IntRange(2, 3600),
    default=EtcdConfig.ttl_s,
)

_key = together(
    _security("--api-key", "The key, if the server asks for one."),
    _security("--api-key-file", "A file whose first key is used.", metavar="FILE"),
)
http_caller = together(_key, _tls)
caller = together(_key, _token, _tls)


def take_credentials(values: dict[str, Any]) -> CredentialOptions:
    """Removes the values of the `caller` flags from a command's values, and returns them."""
    credentials = {name: values.pop(name) for name in CredentialOptions.__annotations__ if name in values}
    return cast(CredentialOptions, credentials)


def connected(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags that reach a coordinator, and in their place an open `client`."""

    @functools.wraps(command)
    def run(grpc: tuple[str, ...], **values: Any) -> None:
        credentials = take_credentials(values)
        with naming_wrong_ports(grpc, credentials), Client(grpc, **credentials) as client:
            command(client=client, **values)

    decorated: Callable[..., None] = together(coordinators, caller)(run)
    return decorated
