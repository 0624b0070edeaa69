"""The host's end of a process that runs `commands/hosted.py`."""

import asyncio
import json
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

from kvrelay._child import environment
from kvrelay_cli.host.room import Trouble

# A worker speaks twice a second. One that is silent for this long is frozen, and would hold its room for ever.
_MOST_SILENT_S = 120
# A worker that is told to stop takes at most 5 s for its streams, and 5 s for its disk cache.
_STOP_S = 12.0
_MOST_LINE_BYTES = 16 << 20


class News(NamedTuple):
    """How a worker stands."""

    progress: float
    # Empty until it has loaded.
    weights: str
    busy: bool
    draining: bool


class Ending(NamedTuple):
    exit_code: int
    reason: str
    trouble: Trouble


class Process:
    """A process that is started ahead, and later given one order."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._process, self._orders, self._news = process, process.stdin, process.stdout
        self._failure: dict[str, str] = {}

    @classmethod
    async def start(cls) -> Self:
        """Raises OSError."""
        # A session of its own, so that Ctrl-C reaches only the host, which then stops its workers in order.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "kvrelay_cli.commands.hosted"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=environment(),
            start_new_session=True,
            limit=_MOST_LINE_BYTES,
        )
        return cls(process)

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def order(self, **values: Any) -> None:
        if not self._orders.is_closing():
            self._orders.write(json.dumps(values).encode() + b"\n")

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            self._process.send_signal(number)

    def stop(self) -> None:
        """Has it hand back its streams and end. It is killed if that takes too long."""
        if not self._orders.is_closing():
            self._orders.close()
            asyncio.get_running_loop().call_later(_STOP_S, self.signal, signal.SIGKILL)

    async def news(self) -> AsyncIterator[News]:
        """Ends with the process. Silence is counted in ticks, so a pause of the host itself kills nobody."""
        silent_s = 0
        while True:
            try:
                line = await asyncio.wait_for(self._news.readline(), 1.0)
            except TimeoutError:
                if (silent_s := silent_s + 1) == _MOST_SILENT_S:
                    self._failure = {"failure": f"the worker was silent for {silent_s} s", "trouble": "ACCIDENT"}
                    self.signal(signal.SIGKILL)
                continue
            if not line.endswith(b"\n"):
                return
            silent_s, values = 0, json.loads(line)
            if "failure" in values:
                self._failure = values
            else:
                yield News(**values)

    async def ending(self) -> Ending:
        """Waits for its end, however long that takes."""
        if line := await self._news.read():
            self._failure = json.loads(line)
        code = await self._process.wait()
        self._orders.close()
        if self._failure:
            return Ending(code, self._failure["failure"], Trouble[self._failure["trouble"]])
        if code == -signal.SIGKILL:
            return Ending(code, "the worker was killed, perhaps for want of memory", Trouble.ACCIDENT)
        how = f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return Ending(code, f"the worker {how}: see the host's log", Trouble.ACCIDENT)
