"""One lender as its worker sees it: asked until it lends, and then followed through the tunnel that holds the loan."""

import asyncio
import logging
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.network import split_address
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine import library, remote
from kvrelay_worker.lending.borrower.dialing import Dial
from kvrelay_worker.lending.borrower.loopback import loopback_port
from kvrelay_worker.lending.borrower.tunnel import Traffic
from kvrelay_worker.lending.terms import LentDevice, LoanError

log = logging.getLogger(__name__)

_RETRY_S = 0.3
_MAIN = "from kvrelay_worker.lending.borrower.tunnel import main; main()"


class _TunnelProcess:
    def __init__(self) -> None:
        self.pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0
            )

    async def receive(self, after: object = None) -> Any:
        """Its next message, once it has been sent `after`. Raises LoanError if the process has died."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.pipe.fileno(), readable.set)
        try:
            if after:
                self.pipe.send(after)
            await readable.wait()
            return self.pipe.recv()
        except (EOFError, OSError):
            raise LoanError("unreachable", "the process of its tunnel has died") from None
        finally:
            loop.remove_reader(self.pipe.fileno())

    def send_socket(self, descriptor: int) -> None:
        send_handle(self.pipe, descriptor, self._process.pid)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.pipe.close()


class Loan:
    """It lives on the event loop, apart from `attach`."""

    def __init__(self, address: str, config: WorkerConfig, worker_id: str, changed: Callable[[], None]) -> None:
        self.address, self._config, self._worker_id, self._changed = address, config, worker_id, changed
        # Empty unless the lender is ours now.
        self.devices: list[LentDevice] = []
        self.granted_s = 0.0
        # Why it is not. None before the first answer.
        self.error: LoanError | None = None
        # The model is loaded, or being loaded, with this lender. Then a loss is final.
        self.is_used = False
        self.traffic = Traffic()
        self._labels: list[str] = []
        self._is_plain = False

    async def run(self) -> None:
        """Returns when a lender that is in use has been lost."""
        while not self.is_used:
            self._tunnel = tunnel = _TunnelProcess()
            try:
                await self._follow(tunnel)
            except LoanError as error:
                self._failed(error)
            finally:
                tunnel.close()
            await asyncio.sleep(_RETRY_S)

    async def _follow(self, tunnel: _TunnelProcess) -> None:
        while isinstance(answer := await tunnel.receive(after=self._dial()), LoanError):
            self._failed(answer)
            await asyncio.sleep(_RETRY_S)
        self.devices, self._is_plain = answer
        self.error, self.granted_s, self.traffic = None, time.monotonic(), Traffic()
        log.info("lender %s offers %s", self.address, ",".join(device.name for device in self.devices))
        if self._is_plain:
            log.warning("%s is a plain llama.cpp server: its traffic is open, and it caches no weights", self.address)
        self._changed()
        while not isinstance(report := await tunnel.receive(), LoanError):
            self.traffic = report
            if report.is_leaving:
                self._changed()
        raise report

    def _failed(self, error: LoanError) -> None:
        if not self.error or error.state != self.error.state:
            log.warning("lender %s is %s: %s", self.address, error.state, error.detail)
        self.devices, self.error = [], error
        self._changed()

    def _dial(self) -> Dial:
        """With the credentials as they now are."""
        security, (host, port) = self._config.security, split_address(self.address)
        node = security.node
        ca, cert, key = (str(file) if file else None for file in (node.ca, node.cert, node.key))
        return Dial(
            host=host,
            port=port,
            timeout_s=self._config.rpc_timeout,
            worker_id=self._worker_id,
            engine_version=library.VERSION,
            token=node.token,
            tls_name=(node.name or host) if node.tls else None,
            ca=ca,
            cert=cert,
            key=key,
            allows_plain=security.insecure,
        )

    def attach(self, devices: list[LentDevice]) -> None:
        """Makes the lender's `devices` llama.cpp's. The engine thread calls it, once."""
        traits = [remote.Traits(each.is_cpu, each.shares_ram, lambda: self.traffic.round_trip_s) for each in devices]
        with loopback_port(len(devices), self._tunnel.send_socket) as address:
            names = remote.attach(address, traits)
        self._labels = [f"{name}={device.name}" for name, device in zip(names, devices, strict=True)]

    def describe(self, *, is_loaded: bool, is_stuck: bool) -> pb.LenderStatus:
        """The arguments say how the worker's engine stands."""
        traffic = self.traffic
        status = pb.LenderStatus(
            address=self.address,
            devices=self._labels,
            plain=self._is_plain,
            round_trip_s=traffic.round_trip_s,
            sent_weight_bytes=traffic.sent_weight_bytes,
            cached_weight_bytes=traffic.cached_weight_bytes,
            sent_bytes=traffic.sent_bytes,
            received_bytes=traffic.received_bytes,
            round_trips=traffic.round_trips,
        )
        if self.error:
            status.state, status.detail = self.error.state, self.error.detail
        elif not self.devices:
            status.state = "connecting"
        elif is_stuck and self.keeps_engine_waiting:
            status.state, status.detail = "stuck", f"it has kept a step waiting for {traffic.waiting_s:.0f} s"
        elif is_loaded and not self.is_used:
            status.state, status.detail = "spare", "the model was loaded without it, and will be loaded again"
        else:
            status.state = "ready"
        return status

    @property
    def keeps_engine_waiting(self) -> bool:
        return self.traffic.waiting_s > self._config.rpc_timeout
