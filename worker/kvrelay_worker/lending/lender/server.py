"""A lender's life: start llama.cpp's server, listen, admit workers, and leave."""

import asyncio
import functools
import logging
import socket
import ssl
import threading
from contextlib import ExitStack, closing, suppress
from typing import Any, NoReturn

from kvrelay._credentials import TOKEN_HEADER
from kvrelay.errors import AuthenticationError
from kvrelay_common.network import bind, join_address, split_address
from kvrelay_common.process import Announce, cancel, first_of
from kvrelay_common.security import Security
from kvrelay_worker.config.lender import LenderConfig
from kvrelay_worker.lending.channel import Channel
from kvrelay_worker.lending.lender.backend import Backend
from kvrelay_worker.lending.lender.desk import Desk
from kvrelay_worker.lending.terms import LoanError

log = logging.getLogger(__name__)

# As long as a worker takes to move its streams and stop.
_LEAVE_S = 6.0
_GREETING_S = 5.0
_MAX_CONNECTIONS = 64
_ACCEPT_PAUSE_S = 0.1
_TLS_HANDSHAKE = b"\x16"


async def serve(
    config: LenderConfig, stop: asyncio.Event, announce: Announce, log_level: str = "info", log_format: str = "text"
) -> None:
    """Runs a lender until `stop` is set. Raises ConfigurationError, ListenError or ModelError."""
    config.security.check_worker(config.listen)
    loop, desk = asyncio.get_running_loop(), Desk(config, functools.partial(Backend, config, log_level, log_format))
    with bind(config.listen) as listener:
        address = join_address(split_address(config.listen)[0], listener.getsockname()[1])
        started: asyncio.Queue[Backend] = asyncio.Queue()

        def on_ready(backend: Backend) -> None:
            loop.call_soon_threadsafe(started.put_nowait, backend)

        async def listen() -> NoReturn:
            names = ",".join(device.name for device in (await started.get()).devices)
            log.info("lending %s on %s, with %d threads", names, address, config.threads)
            announce({"listen": address})
            await _accept(listener, config.security, desk)

        running = asyncio.create_task(asyncio.to_thread(desk.run, on_ready))
        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(listen()), asyncio.create_task(stop.wait())]
        try:
            for finished in await first_of(running, *tasks):
                finished.result()
            await asyncio.to_thread(desk.leave, _LEAVE_S)
        finally:
            await cancel(*tasks)
            desk.close()
            await asyncio.wait([running])


async def _accept(listener: socket.socket, security: Security, desk: Desk) -> NoReturn:
    """Gives each connection a thread, whose blocking calls cost a round trip less than an event loop's would."""
    loop, room = asyncio.get_running_loop(), threading.Semaphore(_MAX_CONNECTIONS)
    # A refused worker asks again and again, and is logged once.
    warn = functools.lru_cache(256)(functools.partial(log.warning, "refused %s: %s"))
    listener.setblocking(False)

    def receive(connection: socket.socket, host: str) -> None:
        try:
            _receive(connection, host, security, desk)
        except LoanError as error:
            warn(host, error.detail)
        except ssl.SSLError as error:
            warn(host, f"TLS failed ({error.reason})")
        except OSError:  # such as a probe, which connects and leaves
            pass
        finally:
            room.release()

    while True:
        try:
            connection, (host, *_) = await loop.sock_accept(listener)
        except OSError:
            await asyncio.sleep(_ACCEPT_PAUSE_S)
            continue
        if room.acquire(blocking=False):
            threading.Thread(target=receive, args=(connection, host), daemon=True).start()
        else:
            connection.close()


def _receive(connection: socket.socket, host: str, security: Security, desk: Desk) -> None:
    with ExitStack() as stack:
        stack.enter_context(connection).settimeout(_GREETING_S)
        context, speaks_tls = security.metrics_tls(), connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE
        if context and speaks_tls:
            connection = context.wrap_socket(connection, server_side=True)
        channel = stack.enter_context(closing(Channel(connection)))
        try:
            if speaks_tls and not context:
                connection.recv(1 << 16)  # unread bytes would turn the close into a reset
                raise LoanError("refused", "it has no TLS, and the worker has")
            desk.receive(channel, _admit(channel, security, needs_tls=bool(context)), host)
        except LoanError as error:
            with suppress(OSError):
                channel.send_message(state=error.state, refusal=error.detail)
            raise


def _admit(channel: Channel, security: Security, *, needs_tls: bool) -> dict[str, Any]:
    """Returns the greeting of a worker that has the cluster's credentials. Raises LoanError."""
    greeting, connection = channel.receive_message(), channel.socket
    if needs_tls and not isinstance(connection, ssl.SSLSocket):
        raise LoanError("refused", "it has TLS, and this worker has none: give both the same --tls flags")
    if security.mutual and not (isinstance(connection, ssl.SSLSocket) and connection.getpeercert()):
        raise LoanError("refused", "it needs a node's certificate: give the worker --tls-dir")
    try:
        security.admit_node([(TOKEN_HEADER, str(greeting.get("token") or ""))])
    except AuthenticationError as error:
        raise LoanError("refused", error.message) from None
    return greeting
