"""Has the workers remember which models the cluster has served, since a coordinator forgets when it restarts."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import grpc

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.process import keep_running
from kvrelay_coordinator.core.cluster.catalog import Catalog
from kvrelay_coordinator.fleet.connection import Connection

log = logging.getLogger(__name__)

_CALL_S = 5.0
_RETRY_S = 1.0


class ServedModels:
    """Carries the names of served models from the workers' reports to the catalog, and from there to every worker."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._grown = asyncio.Event()
        self._architectures: set[tuple[str, str]] = set()

    def remember(self, models: Iterable[str]) -> None:
        if self._catalog.remember(models):
            self._grown.set()
            self._grown = asyncio.Event()

    def learn(self, report: wpb.WatchResponse) -> None:
        """Takes in a report that the worker's view has already been updated with."""
        self.remember([*report.served_models, report.status.model])
        self._catalog.note(report)
        model = report.status.model
        if model and (model, report.architecture) not in self._architectures:
            self._architectures.add((model, report.architecture))
            for clash in self._catalog.clashes(model):
                log.warning("%s", clash)

    @contextmanager
    def reminding(self, connection: Connection) -> Iterator[None]:
        """While the block runs, tells one worker all the names, and again whenever there are more."""
        task = asyncio.create_task(keep_running("telling a worker the models", partial(self._remind, connection)))
        try:
            yield
        finally:
            task.cancel()

    async def _remind(self, connection: Connection) -> NoReturn:
        n_told = 0
        while True:
            while len(models := self._catalog.served) == n_told:
                await self._grown.wait()
            try:
                await connection.stub.Remember(wpb.RememberRequest(models=models), timeout=_CALL_S)
            except grpc.aio.AioRpcError as error:
                if error.code() != grpc.StatusCode.UNIMPLEMENTED:  # an older worker serves without remembering
                    await asyncio.sleep(_RETRY_S)
                    continue
            n_told = len(models)
