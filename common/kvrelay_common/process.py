"""What a server process does around its work: its event loop, signals, and answering to a supervisor."""

import asyncio
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

import uvloop

from kvrelay_common import hangups, memory

log = logging.getLogger(__name__)

_WIND_DOWN_S = 0.2
_RESTART_S = 1.0


def on_supervisor_exit(callback: Callable[[], object]) -> None:
    """Calls back from another thread when standard input closes, which happens however the supervisor dies."""

    def follow() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            pass
        with suppress(RuntimeError):  # the event loop has closed already
            callback()

    threading.Thread(target=follow, daemon=True).start()


Announce = Callable[[dict[str, str]], None]
Serve = Callable[[asyncio.Event, Announce], Coroutine[Any, Any, None]]


def run_server(serve: Serve, *, supervised: bool) -> None:
    """Runs `serve(stop, announce)`. SIGINT and SIGTERM set `stop`, and SIGHUP is left to `hangups`.

    A supervised server prints its addresses as a line of JSON, and stops with its supervisor.
    """

    def announce(addresses: dict[str, str]) -> None:
        if supervised:
            print(json.dumps(addresses), flush=True)

    async def main() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop.set)

        if supervised:
            on_supervisor_exit(lambda: loop.call_soon_threadsafe(stop.set))
        tidying = asyncio.create_task(memory.keep_tidy())
        await serve(stop, announce)
        await cancel(tidying)
        # gRPC's stop does not wait for the handlers that it has cancelled, and logs those that the loop then cuts off.
        if handlers := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(handlers, timeout=_WIND_DOWN_S)

    hangups.catch()
    memory.collect_rarely()
    uvloop.run(main())


async def keep_running(what: str, work: Callable[[], Awaitable[NoReturn]]) -> NoReturn:
    """Runs a task that should never end. If it raises, which is a bug, that is logged and the task starts again."""
    while True:
        try:
            await work()
        except Exception:
            log.exception("%s failed, and starts again", what)
        await asyncio.sleep(_RESTART_S)


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    """Cancels the tasks and waits until they have cleaned up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def first_of(*futures: asyncio.Future[Any]) -> set[asyncio.Future[Any]]:
    """Waits until one is done, and returns those that are."""
    return (await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED))[0]
