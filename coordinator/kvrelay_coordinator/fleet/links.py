"""Has workers try the addresses that they would send state to, so that a wrong one shows before a request meets it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import grpc

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import operator_pb2 as opb
from kvrelay.v1.operator_pb2_grpc import LinkServiceStub
from kvrelay_common.network import PROBE_S, without_host
from kvrelay_common.process import cancel
from kvrelay_coordinator.fleet.connection import Connection

# In a larger group each worker is tried by this many others, which is enough to show a wrong address.
_SENDERS = 8
_AT_ONCE = 16
_TICK_S = 0.25
_AGAIN_S = {"reachable": 30.0, "unreachable": 3.0, "unknown": 3.0}


@dataclass
class _Trial:
    """What is known of one link, and when to try it again."""

    state: str = "unknown"
    detail: str = ""
    due_s: float = 0.0
    # Transfers that had failed on the link when it was last tried.
    failures: int = 0
    running: bool = False


def _key(sender: Connection, receiver: Connection) -> tuple[str, str, str]:
    return sender.instance, receiver.instance, receiver.view.peer_address


class LinkChecks:
    """Probes the links between ready workers, a few at a time, for the cluster's status."""

    def __init__(self, connections: Mapping[str, Connection]) -> None:
        self._connections = connections
        self._trials: dict[tuple[str, str, str], _Trial] = {}

    def _pairs(self) -> Iterator[tuple[Connection, Connection]]:
        """Sender and receiver, whatever their roles: a few for each receiver, and all that state has lately crossed."""
        ready = [
            connection for connection in self._connections.values() if connection.view.ready and connection.instance
        ]
        groups = defaultdict(list)
        for connection in ready:
            # The first kin that it accepts is the widest.
            groups[next(iter(connection.view.report.accepts_kin), connection.view.fingerprint)].append(connection)
        pairs = [
            (group[index - step], receiver)
            for group in groups.values()
            for index, receiver in enumerate(group)
            for step in range(1, min(len(group), _SENDERS + 1))
        ]
        at = {connection.view.peer_address: connection for connection in ready}
        pairs += [(one, at[address]) for one in ready for address in one.view.report.link_bytes_per_s if address in at]
        return (pair for pair in dict.fromkeys(pairs) if pair[1].view.takes_state_of(pair[0].view))

    def describe(self) -> Iterator[pb.Link]:
        for sender, receiver in self._pairs():
            trial, address = self._trials.get(_key(sender, receiver), _Trial()), receiver.view.peer_address
            yield pb.Link(
                sender=sender.view.id,
                receiver=receiver.view.id,
                address=without_host(address),
                state=trial.state,
                bytes_per_s=sender.view.report.link_bytes_per_s.get(address, 0.0),
                detail=trial.detail,
            )

    async def run(self) -> NoReturn:
        probes: set[asyncio.Task[None]] = set()
        try:
            while True:
                pairs = {_key(*pair): pair for pair in self._pairs()}
                self._trials = {key: self._trials.get(key) or _Trial() for key in pairs}
                for key, trial in sorted(self._trials.items(), key=lambda item: item[1].due_s):
                    sender, receiver = pairs[key]
                    backoff = sender.view.link_backoffs.get(receiver.view.address)
                    failures = backoff.failures if backoff else 0
                    due = time.monotonic() >= trial.due_s or failures != trial.failures
                    if due and not trial.running and len(probes) < _AT_ONCE:
                        trial.running, trial.failures = True, failures
                        probes.add(asyncio.create_task(_try(sender, receiver, trial)))
                await asyncio.sleep(_TICK_S)
                for probe in [probe for probe in probes if probe.done()]:
                    probes.remove(probe)
                    if not probe.cancelled():  # as it is when its sender's channel is closed
                        probe.result()
        finally:
            await cancel(*probes)
            self._trials.clear()


async def _try(sender: Connection, receiver: Connection, trial: _Trial) -> None:
    request = opb.ProbeRequest(address=receiver.view.peer_address)
    # The sender's own failure, or its closed channel, says nothing about the link.
    with suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):
        outcome = await LinkServiceStub(sender.channel).Probe(request, timeout=2 * PROBE_S)
        trial.detail = outcome.failure
        if outcome.HasField("reached") and outcome.reached.instance != receiver.instance:
            trial.detail = f"the address leads to another worker, {outcome.reached.worker}"
        trial.state = "unreachable" if trial.detail else "reachable"
    trial.running, trial.due_s = False, time.monotonic() + _AGAIN_S[trial.state]
