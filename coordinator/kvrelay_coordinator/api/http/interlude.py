"""What a stream says while a host loads its model, before there is an answer to spell."""

import time
from abc import ABC, abstractmethod

from kvrelay.errors import KvrelayError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.exchange import COMMENT_PING, Exchange
from kvrelay_coordinator.api.http.fields import Json
from kvrelay_coordinator.api.http.parameters import Call
from kvrelay_coordinator.api.http.timings import Stopwatch

# Once a stream has begun, an error has no status of its own. So a short load passes in silence.
_SILENCE_S = 2.0


class Interlude(ABC):
    """Tells a client of a load in comments, and in `prompt_progress` if it asked for that. Each API has its own."""

    def __init__(self, call: Call) -> None:
        self._call, self._watch, self._started_s = call, Stopwatch(0), time.monotonic()
        self._told_percent: int | None = None

    async def tell(self, exchange: Exchange, progress: pb.Progress) -> None:
        percent, call = int(100 * progress.load_progress), self._call
        is_due = call.return_progress or time.monotonic() - self._started_s >= _SILENCE_S
        if call.stream and is_due and percent != self._told_percent:
            self._told_percent = percent
            report = self.progressed(self._watch.progress(progress)) if call.return_progress else ""
            await exchange.begin(self, f"{self.opening()}: loading the model, {percent}%\n\n{report}")

    def opening(self) -> str:
        """The events that have to come before any other, if they have not been sent."""
        return ""

    def progressed(self, report: Json) -> str:
        return ""

    def ping(self) -> str:
        return COMMENT_PING

    @abstractmethod
    def failure(self, error: KvrelayError) -> str: ...
