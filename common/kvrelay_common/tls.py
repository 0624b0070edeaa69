"""A server's side of TLS. Each new connection gets the certificate of that moment, and open ones are left alone."""

import ssl
from collections.abc import Callable
from datetime import UTC, datetime

import grpc

from kvrelay._credentials import Credentials
from kvrelay.errors import ConfigurationError


def check_dates(identity: Credentials) -> None:
    """Raises ConfigurationError if its certificate is not valid now."""
    from cryptography import x509  # only a server with TLS pays for the import

    assert identity.cert_pem is not None
    try:
        certificate = x509.load_pem_x509_certificates(identity.cert_pem)[0]
    except ValueError:
        raise ConfigurationError(f"{identity.cert} holds no whole PEM certificate") from None
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start <= datetime.now(UTC) <= end:
        raise ConfigurationError(f"{identity.cert} is valid only from {start:%F %R} to {end:%F %R} UTC")


def check_still_trusted(old: Credentials, new: Credentials) -> None:
    """Raises ConfigurationError if a node would stop trusting its own certificate, as its peers then would."""

    def trusts_itself(identity: Credentials) -> bool:
        from kvrelay_common.certificates import is_issued_by

        return bool(identity.cert_pem and identity.ca_pem and is_issued_by(identity.cert_pem, identity.ca_pem))

    if old.cert and trusts_itself(old) and not trusts_itself(new):
        raise ConfigurationError(f"{new.cert} is not signed by any authority in {new.ca}")


def grpc_serving(identity: Credentials, *, mutual: bool) -> grpc.ServerCredentials | None:
    """TLS for one gRPC port, which follows `identity` as it changes."""
    if not identity.cert:
        return None
    served = None

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks from a thread of its own, at each connection. None keeps what it has."""
        nonlocal served
        if (pems := identity.pems) == served:
            return None
        assert pems.key and pems.cert
        served = pems
        return grpc.ssl_server_certificate_configuration([(pems.key, pems.cert)], pems.ca if mutual else None)

    first = renewed()
    assert first is not None
    return grpc.dynamic_ssl_server_credentials(first, renewed, require_client_authentication=mutual)  # type: ignore[arg-type, unused-ignore]


def server_context(identity: Credentials, *, ask_certificate: bool = False) -> ssl.SSLContext | None:
    """TLS for HTTP, from the files as they are now. Raises ConfigurationError."""
    if not identity.cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(identity.cert, identity.key)
        if ask_certificate:
            context.load_verify_locations(identity.ca)
            context.verify_mode = ssl.CERT_OPTIONAL
    except OSError:
        raise ConfigurationError(f"{identity.cert} or its key changed while it was read") from None
    return context


def following(current: Callable[[], ssl.SSLContext | None]) -> ssl.SSLContext | None:
    """A context for a listener, which hands each new connection over to the `current` one."""

    def hand_over(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = current() or connection.context

    if first := current():
        first.sni_callback = hand_over  # it is called whether or not the client names a server
    return first
