"""The events of one request on their way to its client. A reader that is behind gets fewer and larger deltas."""

import asyncio
import copy
from collections import deque
from dataclasses import dataclass

from kvrelay.errors import KvrelayError
from kvrelay.v1 import inference_pb2 as pb

# Both count tokens and their logprobs alike.
_MAX_DELTA_ITEMS = 4096
_MAX_UNREAD_ITEMS = 1 << 18


@dataclass(slots=True, eq=False)
class _Entry:
    event: pb.GenerateResponse
    choice: int
    items: int = 0


class Outbox:
    """Choices write into it, and the request's front reads from it."""

    def __init__(self, open_choices: int, *, items_per_token: int = 1, items_per_prompt_token: int = 1) -> None:
        self._open_choices = open_choices
        self._token_items, self._prompt_token_items = items_per_token, items_per_prompt_token
        self._entries: deque[_Entry] = deque()
        # By choice: its last unread delta, and its unread progress.
        self._growing: dict[int, _Entry] = {}
        self._progress: dict[int, _Entry] = {}
        self._unread_items = 0
        self._error: KvrelayError | None = None
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None
        self._drained: asyncio.Event | None = None

    @property
    def is_full(self) -> bool:
        return self._unread_items > _MAX_UNREAD_ITEMS

    async def drained(self) -> None:
        """Waits until the reader has had every event."""
        if self._entries:
            self._drained = self._drained or asyncio.Event()
            await self._drained.wait()

    def delta_for_token(self, choice: int) -> pb.Delta:
        """The unread delta to which one more token is to be added."""
        return self._delta(choice, self._token_items)

    def delta_for_prompt_token(self, choice: int) -> pb.Delta:
        """The unread delta to which the logprobs of one more of the prompt's tokens are to be added."""
        return self._delta(choice, self._prompt_token_items)

    def last_delta(self, choice: int) -> pb.Delta:
        """An unread delta that follows all the choice's others."""
        return self._delta(choice, 0)

    def add_held(self, event: pb.GenerateResponse) -> None:
        """Adds a delta that was filled elsewhere."""
        choice, items = event.delta.choice, len(event.delta.tokens) * self._token_items
        self._growing.pop(choice, None)
        self._append(event, choice).items = items
        self._unread_items += items

    def _delta(self, choice: int, items: int) -> pb.Delta:
        entry = self._growing.get(choice)
        if entry is None or entry.items + items > _MAX_DELTA_ITEMS:
            entry = self._growing[choice] = self._append(pb.GenerateResponse(), choice)
            entry.event.delta.choice = choice
        entry.items += items
        self._unread_items += items
        return entry.event.delta

    def _append(self, event: pb.GenerateResponse, choice: int) -> _Entry:
        self._entries.append(entry := _Entry(event, choice))
        self._wake_reader()
        return entry

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def progress(self, progress: pb.Progress) -> None:
        """Adds a progress event, or replaces the choice's unread one."""
        if entry := self._progress.get(progress.choice):
            entry.event.progress.CopyFrom(progress)
        else:
            self._progress[progress.choice] = self._append(pb.GenerateResponse(progress=progress), progress.choice)

    def restart(self, started: pb.Started) -> None:
        """Adds the event with which a request that was bound again begins anew."""
        self._progress.clear()
        self._append(pb.GenerateResponse(started=started), 0)

    def close_choice(self) -> None:
        self._open_choices -= 1

    def fail(self, error: KvrelayError) -> None:
        self._error = self._error or error
        self._wake_reader()

    async def get(self) -> pb.GenerateResponse | None:
        """The next event, or None at the end. An error comes after the events before it. Cancelling loses nothing."""
        while not self._entries:
            if self._drained:
                self._drained.set()
                self._drained = None
            if self._error:
                # The traceback of an error that stayed here would keep the reader's frames, and so its request.
                raise copy.copy(self._error)
            if not self._open_choices:
                return None
            self._reader = self._loop.create_future()
            await self._reader
        entry = self._entries.popleft()
        self._unread_items -= entry.items
        if self._growing.get(entry.choice) is entry:
            del self._growing[entry.choice]
        elif self._progress.get(entry.choice) is entry:
            del self._progress[entry.choice]
        return entry.event
