"""Keys, tokens and certificates: read and checked once, and put on every call. No message here quotes a secret."""

import json
import os
import re
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack

import grpc

from kvrelay.errors import ConfigurationError

TOKEN_HEADER = "kvrelay-cluster-token"
SECRET_OPTIONS = ("api_key", "api_key_file", "cluster_token", "cluster_token_file")
# As in a Kubernetes TLS secret.
CA_FILE, CERT_FILE, KEY_FILE = "ca.crt", "tls.crt", "tls.key"
# gRPC drops a call whose metadata outgrows 8 KiB.
_MAX_SECRET_CHARACTERS = 2048
_PEM_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")

File = str | os.PathLike[str] | None
Headers = Sequence[tuple[str, str]]


class CredentialOptions(TypedDict, total=False):
    """Named as the command line's flags are. Of several keys, a client sends the first."""

    api_key: str | Sequence[str] | None
    api_key_file: File
    cluster_token: str | None
    cluster_token_file: File
    # TLS with the system's authorities. Each of the options below implies TLS.
    tls: bool
    tls_dir: File
    tls_ca: File
    tls_cert: File
    tls_key: File
    tls_name: str | None


class Pems(NamedTuple):
    """The contents of a side's TLS files."""

    ca: bytes | None
    cert: bytes | None
    key: bytes | None


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}") from None


def secret_lines(what: str, file: str | os.PathLike[str]) -> dict[int, str]:
    """A file's lines by number, less comments and empty ones. Only a comment may hold bytes that are not text."""
    data = _read(file)
    lines = enumerate(map(str.strip, data.decode(json.detect_encoding(data), "replace").splitlines()), 1)
    secrets = {number: line for number, line in lines if line and not line.startswith("#")}
    for number, line in secrets.items():
        if "\N{REPLACEMENT CHARACTER}" in line:
            cause = f"line {number} is not text in UTF-8, UTF-16 or UTF-32"
            raise ConfigurationError(f"the {what} in {file} is damaged: {cause}")
    return secrets


def read_secrets(
    what: str, given: str | Sequence[str] | None, file: File, check: Callable[[str], None] = lambda secret: None
) -> list[str]:
    """The secrets given, and those in `file`, one on each line.

    An empty one is refused, or a mistake would leave a server open. `check` may refuse others.
    """
    secrets = [secret.strip() for secret in ([given] if isinstance(given, str) else given or ())]
    if not all(secrets):
        raise ConfigurationError(f"the {what} is empty")
    for secret in secrets:
        check(secret)
    if file is None:
        return secrets
    if not (lines := secret_lines(what, file)):
        raise ConfigurationError(f"there is no {what} in {file}")
    for number, line in lines.items():
        try:
            check(line)
        except ConfigurationError as error:
            raise ConfigurationError(f"{file}, line {number}: {error.message}") from None
    return [*secrets, *lines.values()]


def read_secret(
    what: str, given: str | None, file: File, check: Callable[[str], None] = lambda secret: None
) -> str | None:
    """As `read_secrets`, where there may be only one."""
    if len(secrets := set(read_secrets(what, given, file, check))) > 1:
        raise ConfigurationError(f"{file}: give one {what}, not {len(secrets)}")
    return secrets.pop() if secrets else None


def _check_sendable(what: str, secret: str) -> None:
    if not re.fullmatch(r"[!-~]+", secret) or len(secret) > _MAX_SECRET_CHARACTERS:
        raise ConfigurationError(f"{what} must be 1 to {_MAX_SECRET_CHARACTERS} ASCII characters, without spaces")


def _check_keys(keys: str) -> None:
    for key in keys.split(","):
        _check_sendable("an API key", key.strip())


def _check_token(token: str) -> None:
    _check_sendable("the cluster token", token)


def ssl_context(ca: File, cert: File, key: File) -> ssl.SSLContext:
    """A client's TLS context. Making it names what is wrong with the files, where gRPC would only fail to connect."""

    def no_passphrase() -> str:
        raise ConfigurationError(f"{key} has a passphrase: give the key without one")

    if (cert is None) != (key is None):
        raise ConfigurationError(f"{cert or key} needs its {'key' if key is None else 'certificate'} too")
    for path in filter(None, (ca, cert, key)):
        _read(path)
    try:
        context = ssl.create_default_context(cafile=ca)
    except ssl.SSLError:
        raise ConfigurationError(f"{ca} holds no PEM certificate") from None
    try:
        if cert is not None:
            context.load_cert_chain(cert, key, no_passphrase)
    except ssl.SSLError:
        raise ConfigurationError(f"{cert} and {key} are not a PEM certificate and its key") from None
    return context


def _system_authorities(context: ssl.SSLContext) -> bytes | None:
    """The certificates that this system trusts, as PEM. Without them gRPC trusts only a list of its own."""
    paths = ssl.get_default_verify_paths()
    files: list[File] = [paths.cafile, os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")]
    if paths.capath:
        files += Path(paths.capath).glob("*.[0-9]")  # OpenSSL looks them up by hashed names
    texts = [ssl.DER_cert_to_PEM_cert(der).encode() for der in context.get_ca_certs(binary_form=True)]
    for file in filter(None, files):
        with suppress(OSError):
            texts.append(Path(file).read_bytes())
    return b"\n".join(dict.fromkeys(_PEM_CERTIFICATE.findall(b"".join(texts)))) or None


class _WithHeaders:
    """A channel that adds headers to every call. An interceptor would cost time for each message."""

    def __init__(self, channel: Any, headers: Headers) -> None:
        self._channel, self._headers = channel, headers

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._channel, name)
        if name not in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
            return member

        def method(*args: Any, **kwargs: Any) -> Callable[..., Any]:
            start = member(*args, **kwargs)
            return lambda *request, metadata=(), **rest: start(*request, metadata=(*self._headers, *metadata), **rest)

        return method


class Credentials:
    """What a caller shows to a server, and whom it trusts. Raises ConfigurationError."""

    def __init__(self, **options: Unpack[CredentialOptions]) -> None:
        if unknown := options.keys() - CredentialOptions.__annotations__.keys():
            raise TypeError(f"unknown option: {', '.join(sorted(unknown))}")
        lists = read_secrets("API key", options.get("api_key"), options.get("api_key_file"), _check_keys)
        self.keys = [key.strip() for keys in lists for key in keys.split(",")]
        self.token = read_secret(
            "cluster token", options.get("cluster_token"), options.get("cluster_token_file"), _check_token
        )

        self.ca, self.cert, self.key = options.get("tls_ca"), options.get("tls_cert"), options.get("tls_key")
        if (folder := options.get("tls_dir")) is not None:
            self.ca = self.ca or Path(folder, CA_FILE)
            if not self.cert and any(os.path.lexists(Path(folder, name)) for name in (CERT_FILE, KEY_FILE)):
                self.cert, self.key = Path(folder, CERT_FILE), self.key or Path(folder, KEY_FILE)
        self.name = options.get("tls_name")
        self.tls = bool(options.get("tls") or self.ca or self.cert or self.key or self.name)
        self.context = ssl_context(self.ca, self.cert, self.key) if self.tls else None
        self.pems = Pems(*(_read(file) if file else None for file in (self.ca, self.cert, self.key)))
        self.ca_pem, self.cert_pem, self.key_pem = self.pems
        self._authorities = _system_authorities(self.context) if self.context and not self.ca else self.ca_pem
        # Stays the same object for as long as a channel that was opened with these credentials is up to date.
        self.version = object()

    def adopt(self, fresh: "Credentials") -> None:
        """Takes over all that `fresh` has read, so that whoever holds these credentials has the new ones."""
        same = (self.pems, self.headers, self.name) == (fresh.pems, fresh.headers, fresh.name)
        vars(self).update(vars(fresh), version=self.version if same else fresh.version)

    @property
    def headers(self) -> Headers:
        key = [("authorization", f"Bearer {key}") for key in self.keys[:1]]
        return [*key, (TOKEN_HEADER, self.token)] if self.token else key

    def environment(self) -> dict[str, str]:
        """The secrets, for a child process. Every user of a host can read a command line."""
        variables = {"KVRELAY_API_KEY": ",".join(self.keys), "KVRELAY_CLUSTER_TOKEN": self.token}
        return {name: value for name, value in variables.items() if value}

    def authorize(self, channel: Any) -> Any:
        return _WithHeaders(channel, headers) if (headers := self.headers) else channel

    def open(self, api: Any, target: str, options: Sequence[tuple[str, object]], name: str = "") -> Any:
        """Opens a channel with `api`, grpc or grpc.aio. The server's certificate is for `name`, or else its host."""
        if not self.tls:
            return self.authorize(api.insecure_channel(target, options))
        if name := self.name or name:
            options = [*options, ("grpc.ssl_target_name_override", name)]
        tls = grpc.ssl_channel_credentials(self._authorities, self.key_pem, self.cert_pem)
        return self.authorize(api.secure_channel(target, tls, options))
