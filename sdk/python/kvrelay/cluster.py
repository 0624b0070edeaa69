"""A whole cluster on this machine, for the length of a `with` block."""

import os
import secrets
import shutil
import sysconfig
import tempfile
from typing import IO, Any, Self

from kvrelay._child import Child, flags
from kvrelay._credentials import SECRET_OPTIONS, CredentialOptions, Credentials
from kvrelay.client import Client
from kvrelay.errors import ClusterStartError

_STOP_S = 30.0


class LocalCluster:
    """Runs `kvrelay up` on free ports. `options` are its flags: `ctx=4096` is --ctx 4096, `exact=True` is --exact.

    Keys and certificates are given as to a `Client`, and `client` has them all.
    """

    address: str
    http_address: str
    client: Client

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        prefill: int = 1,
        decode: int = 1,
        start_timeout: float | None = None,
        **options: object,
    ) -> None:
        given: Any = {name: options[name] for name in CredentialOptions.__annotations__ if name in options}
        credentials = Credentials(**given)
        # With a token, `client` may make an operator's calls too.
        if (credentials.keys or credentials.ca) and not credentials.token:
            credentials.token = secrets.token_urlsafe()
        self._secrets = credentials.environment()
        self._credentials: CredentialOptions = {"api_key": credentials.keys, "cluster_token": credentials.token}
        front_cert: Any = options.get("front_cert")
        if authority := front_cert or credentials.ca or credentials.cert:
            # A certificate that comes without an authority may be its own.
            self._credentials |= {"tls_ca": authority, "tls_name": credentials.name}
        options = {name: value for name, value in options.items() if name not in SECRET_OPTIONS}
        free_port = "127.0.0.1:0"
        self._flags = flags(
            {"model": model, "prefill": prefill, "decode": decode, "grpc": free_port, "http": free_port, **options}
        )
        self._start_timeout = start_timeout
        self._log: IO[bytes] | None = None

    @property
    def base_url(self) -> str:
        """For OpenAI clients."""
        return f"{'https' if 'tls_ca' in self._credentials else 'http'}://{self.http_address}/v1"

    def logs(self) -> str:
        """What the servers have logged. Only inside the block."""
        if self._log is None:
            return ""
        return os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0).decode(errors="replace")

    def __enter__(self) -> Self:
        search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        if not (executable := shutil.which("kvrelay", path=search_path)):
            raise ClusterStartError("the kvrelay command is not installed")
        self._log = tempfile.TemporaryFile("a+b")
        # Credentials in our environment are for some other cluster.
        foreign = {f"KVRELAY_{name.upper()}" for name in CredentialOptions.__annotations__}
        env = {name: value for name, value in os.environ.items() if name not in foreign} | self._secrets
        self._child = Child([executable, "up", "--supervised", *self._flags], self._log, env)
        try:
            try:
                addresses = self._child.addresses(self._start_timeout)
            except TimeoutError:
                raise ClusterStartError(f"the cluster was not ready in {self._start_timeout:g} s") from None
            if addresses is None:
                raise ClusterStartError("the cluster did not start:\n" + "\n".join(self.logs().splitlines()[-8:]))
        except BaseException:
            self._stop()
            raise
        self.address, self.http_address = addresses["grpc"], addresses.get("http", "")
        self.client = Client(self.address, **self._credentials)
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()
        self._stop()

    def _stop(self) -> None:
        self._child.stop(_STOP_S)
        if self._log:
            self._log.close()
            self._log = None
