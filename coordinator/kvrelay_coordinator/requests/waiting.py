"""A request's wait for a worker of its model, which goes on for as long as a host is loading that model."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kvrelay.errors import ModelLoadError, UnavailableError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.fleet.fleet import Fleet

OnLoading = Callable[[pb.Progress], Awaitable[None]]

# How often a request that waits looks at its model, and reports on it.
LOOK_S = 0.25
# Who hears of a load that the running task waits for.
on_loading: ContextVar[OnLoading | None] = ContextVar("on_loading", default=None)


@contextmanager
def reporting_loads(listener: OnLoading | None) -> Iterator[None]:
    """In the block, a request that is not yet in the queue tells `listener` how its model's load is going."""
    token = on_loading.set(listener)
    try:
        yield
    finally:
        on_loading.reset(token)


class WeightsReplacedError(Exception):
    """The request's weights have left service, and the model has others. The request is to be bound again."""


class LoadWait:
    """Follows the loading of a model for one request. Its loads add up, so one that keeps failing ends the wait too."""

    def __init__(self, config: CoordinatorConfig, fleet: Fleet) -> None:
        self._limit_s, self._loader = config.load_wait, fleet.supply.loader
        self._waited_s, self._looked_s = 0.0, time.monotonic()

    def progress(self, model: str) -> float | None:
        """How much of the model is loaded, or None unless a host is at it. Raises once there is no use in waiting."""
        if failure := self._loader.failures.get(model):
            raise ModelLoadError(failure, field="model")
        earlier_s, self._looked_s = self._looked_s, time.monotonic()
        if (share := self._loader.loading.get(model)) is None:
            return None
        self._waited_s += self._looked_s - earlier_s
        if self._waited_s > self._limit_s:
            how_far = f"it is at {share:.0%}" if share else "its host is still making room, or has only just begun"
            raise UnavailableError(f"{model} was not loaded within {self._limit_s:g} s (--load-wait): {how_far}")
        return share
