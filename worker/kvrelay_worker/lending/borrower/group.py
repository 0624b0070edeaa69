"""A worker's lenders together: when there are enough to load the model, and when it must be loaded afresh.

llama.cpp can neither add a device to a loaded model nor take one away, so every change of the group is a succession.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NoReturn

from kvrelay.errors import ConfigurationError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.limits import HEARTBEAT_S
from kvrelay_common.network import ListenError, is_loopback, is_wildcard, split_address
from kvrelay_common.process import cancel
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine import progress, remote
from kvrelay_worker.errors import ModelError, UnfitError
from kvrelay_worker.lending.borrower.loan import Loan
from kvrelay_worker.lending.terms import LoanError

log = logging.getLogger(__name__)

# A lender that has come back is taken in when the worker is idle, or else after this long.
_MOST_SPARE_S = 60.0


class LenderLostError(UnfitError):
    """A lender that holds some of the model has died, frozen or been cut off. The engine may never answer again."""


class LendersChangedError(Exception):
    """A lender is leaving or has come back. The engine still works, so its streams can move with their state."""


def _is_local(address: str) -> bool:
    try:
        return is_loopback(address)
    except ListenError:  # a name that does not resolve yet
        return False


def _names_lent(devices: Iterable[str]) -> bool:
    return any(name.upper().startswith("RPC") for name in devices)


def check_settings(config: WorkerConfig) -> None:
    """Raises ConfigurationError for lenders that could never be used, or not safely."""
    security = config.security
    for address in config.rpc:
        if is_wildcard(address) or not split_address(address)[1]:
            raise ConfigurationError(f"--rpc {address} is not an address that can be called")
        if not (security.node.token or security.mutual or security.insecure or _is_local(address)):
            raise ConfigurationError(
                f"weights and prompts would go to {address} with no credentials: give --cluster-token-file, or mutual "
                "TLS (--tls-dir, from `kvrelay certs`), or --insecure on a network that you trust"
            )
    if config.rpc and config.split_mode in ("row", "tensor"):
        raise ConfigurationError(f"--split-mode {config.split_mode} cannot go with --rpc: lenders hold whole layers")
    if config.rpc and config.device and not _names_lent(config.device):
        raise ConfigurationError("--device leaves the lenders unused: add theirs, which are RPC0, RPC1 and so on")


def _needs_all(config: WorkerConfig) -> bool:
    """Whether the model cannot do without a lender: nothing says if it would fit, or flags count on the devices."""
    named = [*config.device, *(rule.rpartition("=")[2] for rule in config.override_tensor)]
    return config.fit == "off" or bool(config.tensor_split) or _names_lent(named)


class Group:
    """The loans of one loading of the model. There are none without --rpc."""

    def __init__(self, config: WorkerConfig, worker_id: str, changed: Callable[[], None]) -> None:
        self._config, self._changed, self._tell = config, asyncio.Event(), changed
        self._loans = [Loan(address, config, worker_id, self._on_change) for address in config.rpc]
        self._tasks: list[asyncio.Task[None]] = []
        self._chosen = asyncio.Event()
        # The worker waits for a change, with no end in sight.
        self.is_stalled = False

    def _on_change(self) -> None:
        self._changed.set()
        self._tell()

    async def _next_change(self) -> None:
        """Waits for a change, but no longer than a heartbeat."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), HEARTBEAT_S)
        self._changed.clear()

    def start(self, lost: Mapping[str, str]) -> None:
        """Starts asking the lenders. `lost` says why this worker's predecessor lost some. Raises ModelError."""
        if self._loans:
            remote.require()
        for loan in self._loans:
            loan.error = LoanError("unreachable", lost[loan.address]) if loan.address in lost else None
            self._tasks.append(asyncio.create_task(loan.run()))

    async def close(self) -> None:
        await cancel(*self._tasks)

    @property
    def missing(self) -> list[str]:
        """The lenders that the model is not loaded with."""
        return [loan.address for loan in self._loans if not loan.is_used]

    @property
    def lost(self) -> dict[str, str]:
        return {loan.address: loan.error.detail for loan in self._loans if loan.error}

    async def choose(self, *, is_first: bool) -> Callable[[], None]:
        """Waits for every lender, or --rpc-wait for some. Returns what the engine thread must call before it loads.

        If this `is_first` start meets a lender that is taken or refuses, it raises ModelError. Later starts wait.
        """
        deadline_s = time.monotonic() + self._config.rpc_wait
        while absent := [loan for loan in self._loans if not loan.devices or loan.traffic.is_leaving]:
            for loan in absent:
                if is_first and loan.error and loan.error.state != "unreachable":
                    raise ModelError(f"cannot use the lender {loan.address}: {loan.error.detail}")
            self.is_stalled = time.monotonic() > deadline_s
            if self.is_stalled and not _needs_all(self._config) and all(each.error for each in absent):
                log.warning("trying the model without %s", ", ".join(loan.address for loan in absent))
                break
            await self._next_change()
        chosen = [(loan, loan.devices) for loan in self._loans if loan not in absent]
        for loan, _ in chosen:
            loan.is_used = True
        self._chosen.set()
        self.is_stalled = False

        def attach() -> None:
            for loan, devices in chosen:
                loan.attach(devices)

        return attach

    async def watch(self, is_idle: Callable[[], bool]) -> NoReturn:
        """Raises LenderLostError, or LendersChangedError for a change that the streams have time to move ahead of."""
        await self._chosen.wait()
        while True:
            for task in self._tasks:
                if task.done():
                    task.result()
            for loan in self._loans:
                if loan.is_used and loan.error:
                    raise LenderLostError(f"the lender {loan.address} is lost: {loan.error.detail}")
                if loan.is_used and loan.traffic.is_leaving:
                    raise LendersChangedError(f"the lender {loan.address} is shutting down")
                is_spare = loan.devices and not (loan.is_used or loan.traffic.is_leaving)
                if is_spare and (is_idle() or time.monotonic() - loan.granted_s > _MOST_SPARE_S):
                    raise LendersChangedError(f"the lender {loan.address} is back")
            await self._next_change()

    def check_hang(self) -> None:
        """For an engine that has hung for good: raises LenderLostError if it waits for a lender."""
        for loan in self._loans:
            if loan.keeps_engine_waiting:
                raise LenderLostError(f"the lender {loan.address} has not finished a step")

    def describe(self, report: wpb.WatchResponse) -> None:
        """Adds the lenders to the rest of a worker's report."""
        status = report.status
        for loan in self._loans:
            status.lenders.append(loan.describe(is_loaded=self._chosen.is_set(), is_stuck=status.state == "stuck"))
        if self._loans and status.state == "loading" and not self.is_stalled:
            report.pooled_load = progress.fraction()
