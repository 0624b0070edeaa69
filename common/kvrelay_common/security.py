"""Who may call a server, and the checks that keep it from starting unprotected."""

import functools
import hashlib
import hmac
import logging
import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Self, Unpack

import grpc

from kvrelay._credentials import TOKEN_HEADER, CredentialOptions, Credentials, File, Headers, read_secrets, secret_lines
from kvrelay.errors import (
    AuthenticationError,
    ConfigurationError,
    KvrelayError,
    PermissionDeniedError,
    to_rpc_status,
)
from kvrelay_common import tls
from kvrelay_common.keys import NO_KEY, OPERATOR, UNNAMED, Caller, Key, read_keys
from kvrelay_common.network import is_loopback

log = logging.getLogger(__name__)

OPTIONS = (
    *CredentialOptions.__annotations__,
    *("front_cert", "front_key", "mutual_tls", "insecure", "metrics_key_file", "keys", "spare_token_file"),
)
_SECRET_FILES = ("api_key_file", "cluster_token_file", "spare_token_file", "metrics_key_file", "keys")
_HEALTH = "/grpc.health.v1.Health/"


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def _offered(headers: Headers) -> list[bytes]:
    secrets = []
    for name, value in headers:
        if name in ("x-api-key", TOKEN_HEADER):
            secrets.append(value)
        elif name == "authorization" and value[:7].lower() == "bearer ":
            secrets.append(value[7:])
    return [_digest(secret.strip()) for secret in secrets]


def _matches(offered: list[bytes], known: list[bytes]) -> bool:
    """Whether an offered secret is known. All digests are compared, so the time shows neither length nor place."""
    return sum(hmac.compare_digest(one, other) for one in offered for other in known) > 0


def _tokens(own: str | None, spare_file: File) -> set[str]:
    """The cluster tokens that a node accepts. The file of spare ones may be empty, which opens nothing."""
    if spare_file is None:
        return {own} if own else set()
    if not own:
        raise ConfigurationError("--spare-token-file needs --cluster-token-file too")
    return {own, *secret_lines("spare token", spare_file).values()}


class Security:
    """A server's certificates and secrets.

    `check_*` raise ConfigurationError for an address that would be unprotected. `admit_*` raise AuthenticationError
    or PermissionDeniedError for a caller that may not come in.
    """

    def __init__(
        self,
        *,
        front_cert: File = None,
        front_key: File = None,
        mutual_tls: bool = True,
        insecure: bool = False,
        metrics_key_file: File = None,
        keys: File = None,
        spare_token_file: File = None,
        **options: Unpack[CredentialOptions],
    ) -> None:
        self._options: dict[str, Any] = {
            "front_cert": front_cert,
            "front_key": front_key,
            "mutual_tls": mutual_tls,
            "insecure": insecure,
            "metrics_key_file": metrics_key_file,
            "keys": keys,
            "spare_token_file": spare_token_file,
            **options,
        }
        # What this node shows to other nodes. Clients' keys are not for them to see.
        self.node = Credentials(**options)
        unnamed, self.node.keys = self.node.keys, []
        self.front = Credentials(tls_cert=front_cert, tls_key=front_key) if front_cert or front_key else self.node
        for identity in {self.node, self.front}:
            if identity.cert:
                tls.check_dates(identity)
        self.mutual = bool(self.node.cert and self.node.ca) and mutual_tls
        self._insecure = insecure
        self._http_context = tls.server_context(self.front)
        self._metrics_context = tls.server_context(self.node, ask_certificate=self.mutual)
        tokens = _tokens(self.node.token, spare_token_file)
        self._operators = [*map(_digest, tokens)]
        self._take_keys(tokens, unnamed, keys, metrics_key_file)

    def _take_keys(self, tokens: set[str], unnamed: list[str], keys_file: File, metrics_key_file: File) -> None:
        if tokens.intersection(unnamed):
            raise ConfigurationError("the cluster token is also an API key, which would make every client an operator")
        # These open /metrics and nothing else, so that Prometheus need not be an operator.
        metrics_keys = read_secrets("metrics key", None, metrics_key_file)
        if tokens.intersection(metrics_keys):
            raise ConfigurationError("the cluster token is also a metrics key, which would make Prometheus an operator")
        taken = dict.fromkeys(unnamed, "in --api-key or --api-key-file") | dict.fromkeys(metrics_keys, "a metrics key")
        taken |= dict.fromkeys(tokens, "the cluster token")
        named = {} if keys_file is None else read_keys(keys_file, taken)
        self.keys, self.metrics_keys = unnamed, metrics_keys
        self.named_keys = {key.name: key for key in named.values()}
        self._scrapers = [*map(_digest, metrics_keys)]
        # By digest, so that the time of a look-up tells nothing about a secret.
        self._clients = {_digest(secret): key for secret, key in (dict.fromkeys(unnamed, UNNAMED) | named).items()}

    @property
    def has_keys(self) -> bool:
        """Whether clients need a key. No reload changes this, since a file without keys is refused."""
        return bool(self._clients)

    @classmethod
    def take(cls, values: dict[str, Any]) -> Self:
        """Removes its own flags from a command's."""
        return cls(**{name: values.pop(name) for name in OPTIONS if name in values})

    def read_again(self, options: Mapping[str, Any] | None = None) -> Callable[[], None]:
        """Reads its files, or those that new `options` name, and returns what puts them to use in this object.

        Raises ConfigurationError. Only the values may change: no reload turns a protection on or off.
        """
        fresh = Security(**(self._options if options is None else options))
        for protection, is_on in self._protections().items():
            if fresh._protections()[protection] != is_on:
                raise ConfigurationError(f"turning {protection} {'off' if is_on else 'on'} needs a restart")
        tls.check_still_trusted(self.node, fresh.node)
        return functools.partial(self._adopt, fresh)

    def _protections(self) -> dict[str, bool]:
        return {
            "TLS": self.node.tls,
            "the node's certificate": bool(self.node.cert),
            "mutual TLS": self.mutual,
            "--front-cert": self.front is not self.node,
            "the cluster token": bool(self.node.token),
            "API keys": self.has_keys,
            "metrics keys": bool(self.metrics_keys),
            "--insecure": self._insecure,
        }

    def _adopt(self, fresh: "Security") -> None:
        # Listeners and channels hold the two Credentials, so those change in place too.
        self.node.adopt(fresh.node)
        self.front.adopt(fresh.front)
        vars(self).update(vars(fresh), node=self.node, front=self.front)

    @property
    def files(self) -> list[File]:
        """All that it has read."""
        secrets = [self._options.get(name) for name in _SECRET_FILES]
        return [*secrets, self.node.ca, self.node.cert, self.node.key, self.front.cert, self.front.key]

    def node_tls(self) -> grpc.ServerCredentials | None:
        return tls.grpc_serving(self.node, mutual=self.mutual)

    def front_tls(self) -> grpc.ServerCredentials | None:
        return tls.grpc_serving(self.front, mutual=False)

    def http_tls(self) -> ssl.SSLContext | None:
        return tls.following(lambda: self._http_context)

    def metrics_tls(self) -> ssl.SSLContext | None:
        """TLS for a worker's metrics port. A caller's certificate is optional, since a Kubernetes probe has none."""
        return tls.following(lambda: self._metrics_context)

    def check_worker(self, address: str) -> None:
        if self.node.tls and not self.node.cert:
            raise ConfigurationError(
                "with TLS a worker needs a certificate: give --tls-dir, or --tls-cert and --tls-key"
            )
        wanted = "--cluster-token-file, or mutual TLS (--tls-dir, from `kvrelay certs`)"
        self._check(address, wanted, guarded=bool(self.node.token) or self.mutual, certificate=self.node.cert)

    @property
    def insecure(self) -> bool:
        return self._insecure

    def check_metrics(self, address: str) -> None:
        wanted = "--metrics-key-file, --cluster-token-file or mutual TLS"
        guarded = bool(self._scrapers or self._operators) or self.mutual
        self._check(address, wanted, guarded=guarded, certificate=self.node.cert)

    def check_front(self, address: str) -> None:
        self._check(address, "--api-key, --api-key-file or --keys", guarded=self.has_keys, certificate=self.front.cert)

    def _check(self, address: str, wanted: str, *, guarded: bool, certificate: File) -> None:
        if is_loopback(address):
            return
        if not guarded and not self._insecure:
            raise ConfigurationError(
                f"anyone who reaches {address} could use it: give {wanted}, or --insecure on a network that you trust"
            )
        if not guarded:
            log.warning("%s is open to anyone who reaches it", address)
        elif not certificate:
            log.warning("%s has no TLS: credentials and prompts cross the network in the clear", address)

    def admit_client(self, headers: Headers) -> None:
        offered = _offered(headers)
        if self.has_keys and not (self._clients.keys() & offered or _matches(offered, self._operators)):
            raise AuthenticationError(
                "the API key is wrong" if offered else "an API key is needed, as `authorization: Bearer KEY`"
            )

    def identify(self, headers: Headers, host: str, *, certified: bool = False) -> Caller:
        """Who makes a request. `certified` is for one who has shown a node's certificate.

        Of several keys the first known one counts, also beside the cluster token. Where a key is needed and none is
        known, the caller may use no model.
        """
        offered = _offered(headers)
        has_credential = certified or _matches(offered, self._operators)
        is_operator = has_credential or self._is_open
        if digest := next((digest for digest in offered if digest in self._clients), None):
            key = self._clients[digest]
            who = f"key {digest.hex() if key is UNNAMED else key.name}"
        elif has_credential:
            key, who = OPERATOR, OPERATOR.name
        elif self.has_keys:
            return Caller(host, Key("", models=frozenset()), sees_all=False)
        else:
            key, who = NO_KEY, host
        return Caller(who, key, is_operator, sees_all=is_operator or not self.named_keys)

    @property
    def _is_open(self) -> bool:
        return not (self.has_keys or self._operators or self.mutual)

    def admit_operator(self, headers: Headers) -> None:
        """Asks for the cluster token on a coordinator's front, where callers show no certificate."""
        if _matches(_offered(headers), self._operators) or self._is_open:
            return
        self.admit_client(headers)
        if self.node.token:
            wanted = "the cluster token, which is missing or wrong"
        elif self.mutual:
            wanted = "a node's certificate at the coordinator's --operator-grpc address"
        else:
            wanted = "a cluster token, and the coordinator was started without one"
        raise PermissionDeniedError(f"this is an operator's call: it needs {wanted}")

    def admit_node(self, headers: Headers) -> None:
        """Asks for the cluster token on a worker. TLS has already checked the certificate, if one is needed."""
        if self._operators and not _matches(_offered(headers), self._operators):
            raise AuthenticationError("the cluster token is missing or wrong")

    def admit_front_scraper(self, headers: Headers) -> None:
        """Named keys are refused, since the metrics tell of every model and key."""
        offered = _offered(headers)
        keys = [self._clients[digest] for digest in offered if digest in self._clients]
        if UNNAMED in keys or _matches(offered, [*self._scrapers, *self._operators]):
            return
        if keys:
            raise PermissionDeniedError("a named key cannot read /metrics: use a metrics key or the cluster token")
        if self._scrapers or self.has_keys:
            raise AuthenticationError("/metrics needs a metrics key or an API key, as `authorization: Bearer KEY`")

    def admit_worker_scraper(self, headers: Headers, *, certified: bool) -> None:
        """Asks for a metrics key, or else all that any other call to the worker needs."""
        if _matches(_offered(headers), self._scrapers):
            return
        if self.mutual and not certified:
            raise AuthenticationError("/metrics needs a metrics key, or a node's certificate")
        if self._scrapers and not (self.mutual or self._operators):
            raise AuthenticationError("/metrics needs a metrics key, as `authorization: Bearer KEY`")
        self.admit_node(headers)


class Gate(grpc.aio.ServerInterceptor):
    """Refuses a gRPC call, before any of its messages is read, if `admit(method, headers)` raises. Health is open."""

    def __init__(self, admit: Callable[[str, Headers], None]) -> None:
        self._admit = admit

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        try:
            if not handler_call_details.method.startswith(_HEALTH):
                self._admit(handler_call_details.method, handler_call_details.invocation_metadata or ())
        except KvrelayError as error:
            status = to_rpc_status(error)

            async def refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
                await context.abort(*status)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)
