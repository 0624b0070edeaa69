"""Asks a lender for its devices, or opens a session with a plain llama.cpp server."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvrelay_worker.lending import commands, terms
from kvrelay_worker.lending.channel import Channel
from kvrelay_worker.lending.terms import LentDevice, LoanError


@dataclass(frozen=True, kw_only=True)
class Dial:
    """Whom to call, and with what."""

    host: str
    port: int
    timeout_s: float
    worker_id: str
    engine_version: str
    token: str | None = field(repr=False)
    # What the lender's certificate must be for. None: no TLS.
    tls_name: str | None
    ca: str | None
    cert: str | None
    key: str | None
    allows_plain: bool


class Grant(NamedTuple):
    """The connections of a loan. A plain server has no `pulses`."""

    devices: list[LentDevice]
    server: Channel
    pulses: Channel | None


@contextmanager
def explained(timeout_s: float) -> Iterator[None]:
    """Turns a connection's failure into a LoanError."""
    try:
        yield
    except TimeoutError:
        raise LoanError("unreachable", f"it was silent for {timeout_s:g} s") from None
    except ssl.SSLCertVerificationError as error:
        raise LoanError("refused", f"its certificate is not accepted: {error.verify_message}") from None
    except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
        raise LoanError("unreachable", "the connection was closed") from None
    except ssl.SSLError as error:
        if error.reason == "WRONG_VERSION_NUMBER":
            raise LoanError("refused", "it has no TLS, and this worker has: give both the same --tls flags") from None
        raise LoanError("refused", f"TLS failed ({error.reason}): both need certificates of one authority") from None
    except (OSError, UnicodeError) as error:
        raise LoanError("unreachable", getattr(error, "strerror", None) or str(error)) from None


def _greet(dial: Dial, stack: ExitStack, ticket: str = "") -> tuple[Channel, dict[str, Any]]:
    """Opens a connection, which `stack` closes. Returns it with the lender's welcome."""
    connection = stack.enter_context(socket.create_connection((dial.host, dial.port), dial.timeout_s))
    try:
        if dial.tls_name:
            context = ssl.create_default_context(cafile=dial.ca)
            if dial.cert:
                context.load_cert_chain(dial.cert, dial.key)
            connection = context.wrap_socket(connection, server_hostname=dial.tls_name)
        channel = stack.enter_context(closing(Channel(connection)))
        # A lender that refuses our certificate may have hung up already. Its reason is still there to be read.
        with suppress(ConnectionError, ssl.SSLEOFError):
            channel.send_message(
                version=terms.VERSION,
                engine=dial.engine_version,
                token=dial.token,
                worker=dial.worker_id,
                timeout_s=dial.timeout_s,
                ticket=ticket,
            )
        welcome = channel.receive_message()
    except (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError):
        raise _HungUpError from None
    except TimeoutError:
        detail = f"it was silent for {dial.timeout_s:g} s"
        if dial.allows_plain:
            detail += ", as a plain llama.cpp server is while another client has taken it"
        raise LoanError("unreachable", detail) from None
    if "refusal" in welcome:
        raise LoanError(welcome["state"], welcome["refusal"])
    return channel, welcome


class _HungUpError(Exception):
    """The server closed the connection without a word, as llama.cpp's own does at anything but its HELLO."""


def _from_lender(dial: Dial) -> Grant:
    with ExitStack() as stack:
        pulses, welcome = _greet(dial, stack)
        server, _ = _greet(dial, stack, welcome["ticket"])
        stack.pop_all()
    return Grant([LentDevice(*device) for device in welcome["devices"]], server, pulses)


def _from_plain_server(dial: Dial) -> Grant:
    with ExitStack() as stack:
        server = stack.enter_context(closing(Channel(socket.create_connection((dial.host, dial.port), dial.timeout_s))))
        if (version := commands.say_hello(server)) != commands.RPC_VERSION:
            theirs, ours = (".".join(map(str, each)) for each in (version, commands.RPC_VERSION))
            raise LoanError("refused", f"it has version {theirs} of llama.cpp's RPC protocol, and this worker {ours}")
        devices = [LentDevice(str(index)) for index in range(commands.count_devices(server))]
        stack.pop_all()
    return Grant(devices, server, None)


def borrow(dial: Dial) -> Grant:
    """Raises LoanError."""
    with explained(dial.timeout_s):
        try:
            return _from_lender(dial)
        except _HungUpError:
            pass
        try:
            grant = _from_plain_server(dial)
        except ConnectionResetError:
            raise LoanError("unreachable", "it hangs up: it is not a lender, or of a much older llama.cpp") from None
    if not dial.allows_plain:
        grant.server.close()
        raise LoanError(
            "refused",
            "it is a plain llama.cpp server, with no protection: run `kvrelay lend` there, or give --insecure",
        )
    return grant
