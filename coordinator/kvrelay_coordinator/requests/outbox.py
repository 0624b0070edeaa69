"""The events of one request on their way to its client. A reader that is behind gets fewer and larger deltas."""

import asyncio
import copy
from collections import deque

from kvrelay.errors import KvrelayError
from kvrelay.v1 import inference_pb2 as pb

# Both count tokens and their logprobs alike.
_MAX_DELTA_ITEMS = 4096
_MAX_UNREAD_ITEMS = 1 << 18


class Outbox:
    """Choices write into it, and the request's front reads from it."""

    def __init__(self, open_choices: int, items_per_token: int) -> None:
        self._open_choices = open_choices
        self._delta_tokens = max(_MAX_DELTA_ITEMS // items_per_token, 1)
        self._unread_limit, self._unread_tokens = _MAX_UNREAD_ITEMS // items_per_token, 0
        self._events: deque[pb.GenerateResponse] = deque()
        self._growing: dict[int, pb.GenerateResponse] = {}
        self._progress: dict[int, pb.GenerateResponse] = {}
        self._error: KvrelayError | None = None
        self._readable = asyncio.Event()
        self.drained = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self._unread_tokens > self._unread_limit

    def _append(self, event: pb.GenerateResponse) -> pb.GenerateResponse:
        self._events.append(event)
        self._readable.set()
        self.drained.clear()
        return event

    def delta_for_token(self, choice: int) -> pb.Delta:
        """The unread delta to which one more token is to be added."""
        event = self._growing.get(choice)
        if event is None or len(event.delta.tokens) >= self._delta_tokens:
            event = self._growing[choice] = self._append(pb.GenerateResponse(delta=pb.Delta(choice=choice)))
        self._unread_tokens += 1
        return event.delta

    def progress(self, progress: pb.Progress) -> None:
        """Adds a progress event, or replaces the choice's unread one."""
        if event := self._progress.get(progress.choice):
            event.progress.CopyFrom(progress)
        else:
            self._progress[progress.choice] = self._append(pb.GenerateResponse(progress=progress))

    def close_choice(self) -> None:
        self._open_choices -= 1

    def fail(self, error: KvrelayError) -> None:
        self._error = self._error or error
        self._readable.set()

    async def get(self) -> pb.GenerateResponse | None:
        """The next event, or None at the end. An error comes after the events before it. Cancelling loses nothing."""
        while not self._events:
            self.drained.set()
            if self._error:
                # The traceback of an error that stayed here would keep the reader's frames, and so its request.
                raise copy.copy(self._error)
            if not self._open_choices:
                return None
            self._readable.clear()
            await self._readable.wait()
        event = self._events.popleft()
        if event.HasField("progress"):
            del self._progress[event.progress.choice]
        else:
            self._unread_tokens -= len(event.delta.tokens)
            if self._growing.get(event.delta.choice) is event:
                del self._growing[event.delta.choice]
        return event
