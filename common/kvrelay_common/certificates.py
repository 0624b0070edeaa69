"""A private certificate authority, and the certificates that it signs for nodes."""

import ipaddress
import itertools
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY_DAYS = 3650
# For hosts whose clocks are behind.
_BACKDATE = timedelta(days=1)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def subject_name(host: str) -> x509.GeneralName:
    """Raises ValueError."""
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if len(host) > 253 or not re.fullmatch(r"(\*\.)?[\w-]{1,63}(\.[\w-]{1,63})*", host, re.ASCII):
            raise ValueError(f"{host!r} is not a host name or an IP address (leave out any port)") from None
        return x509.DNSName(host)


def hosts_of(cert_pem: bytes) -> list[str]:
    """Those that the certificate is valid for."""
    for extension in x509.load_pem_x509_certificates(cert_pem)[0].extensions:
        if isinstance(names := extension.value, x509.SubjectAlternativeName):
            return [str(name.value) for name in names if isinstance(name, x509.DNSName | x509.IPAddress)]
    return []


def is_issued_by(chain_pem: bytes, authorities_pem: bytes) -> bool:
    """Whether one of the authorities has signed a certificate of the chain."""
    with suppress(ValueError):
        for certificate, authority in itertools.product(
            x509.load_pem_x509_certificates(chain_pem), x509.load_pem_x509_certificates(authorities_pem)
        ):
            with suppress(ValueError, TypeError, InvalidSignature):
                certificate.verify_directly_issued_by(authority)
                return True
    return False


def _usage(*, signs_certificates: bool) -> x509.KeyUsage:
    unused = ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        **dict.fromkeys((*unused, "encipher_only", "decipher_only"), False),
    )


@dataclass(frozen=True)
class Identity:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @property
    def cert_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    @property
    def key_pem(self) -> bytes:
        return self.key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    @classmethod
    def load(cls, cert_pem: bytes, key_pem: bytes) -> Self:
        """Raises ValueError, or TypeError for a key with a passphrase."""
        certificate, key = x509.load_pem_x509_certificate(cert_pem), serialization.load_pem_private_key(key_pem, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certificate.public_key():
            raise ValueError("the key is not the certificate's elliptic-curve key")
        return cls(certificate, key)


def _sign(name: str, days: int, issuer: Identity | None, *extensions: x509.ExtensionType) -> Identity:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name[:64])])
    signer = issuer.key if issuer else key
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer.certificate.subject if issuer else subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _BACKDATE)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(ca=not issuer, path_length=None if issuer else 0), critical=True)
        .add_extension(_usage(signs_certificates=not issuer), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    return Identity(builder.sign(signer, hashes.SHA256()), key)


def new_authority() -> Identity:
    return _sign(f"kvrelay CA {secrets.token_hex(4)}", AUTHORITY_DAYS, None)


def issue(authority: Identity, hosts: Sequence[str], days: int) -> Identity:
    """For both ends of a connection. It covers loopback too, for commands that run on the node itself."""
    names = x509.SubjectAlternativeName(map(subject_name, dict.fromkeys([*hosts, *_LOOPBACK])))
    purposes = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    return _sign(hosts[0], days, authority, names, purposes)
