"""The process that a host starts ahead of a load. It makes its slow imports, and then waits to be given a model.

Orders come on standard input and news goes to standard output, a line of JSON each. It stops when its input closes.
"""

import asyncio
import ctypes
import functools
import json
import os
import signal
import sys
from contextlib import suppress
from typing import IO, Any

import click

from kvrelay.errors import ConfigurationError, KvrelayError
from kvrelay_cli.commands import worker
from kvrelay_cli.host.room import Trouble
from kvrelay_common.limits import HEARTBEAT_S
from kvrelay_common.network import ListenError
from kvrelay_common.process import cancel, first_of
from kvrelay_worker import models, server  # noqa: F401  # the slow import
from kvrelay_worker.engine import progress
from kvrelay_worker.engine.offload import Offload
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import ModelError, TooLargeError
from kvrelay_worker.rpc.standing import Standing
from kvrelay_worker.startup import succession

_PR_SET_PDEATHSIG = 1
_PROGRESS_S = 0.1
_TROUBLES = {TooLargeError: Trouble.TOO_LARGE, ListenError: Trouble.ACCIDENT, ConfigurationError: Trouble.ACCIDENT}


def _tell(news: IO[str], **values: Any) -> None:
    with suppress(BrokenPipeError):
        print(json.dumps(values), file=news, flush=True)


async def _report(standing: Standing, news: IO[str]) -> None:
    """Tells the host of each change, and at least twice a second that this worker lives."""
    loop, last, told_s = asyncio.get_running_loop(), None, 0.0
    with standing.changes() as changed:
        while True:
            changed.clear()
            state = {
                "progress": progress.fraction(),
                "weights": standing.model.engine.fingerprint["weights"] if standing.model else "",
                "busy": bool(standing.open_calls),
                "draining": standing.draining and standing.stopping,
            }
            if state != last or loop.time() - told_s >= HEARTBEAT_S:
                _tell(news, **state)
                last, told_s = state, loop.time()
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), HEARTBEAT_S if standing.model else _PROGRESS_S)


async def _obey(standing: Standing) -> None:
    orders = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    async for line in orders:
        # An operator's Undrain is refused while a worker is stopping.
        standing.stopping = json.loads(line)["drain"]
        await standing.set_draining(standing.stopping)


async def _accompany(name: str, news: IO[str], standing: Standing) -> None:
    standing.source = name
    tasks = [asyncio.create_task(_report(standing, news)), asyncio.create_task(_obey(standing))]
    try:
        for finished in await first_of(*tasks):
            finished.result()
    finally:
        await cancel(*tasks)


def _try_out(path: str) -> None:
    """Finds what a load would find wrong with the files, in no memory, and hashes them for that load."""
    files = models.resolve(path)
    Weights(files.paths, Offload(0, ("none",)), dry=True).close()
    models.weights_digest(files)


def main() -> None:
    if succession.inherited():
        sys.exit("a file of the model was changed while it was in use")  # the host starts the successor
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # even if it hangs, or is stopped
    # What a library prints must not be taken for news.
    news = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if not (line := sys.stdin.readline()):
        return
    order = json.loads(line)
    try:
        if "try_out" in order:
            _try_out(order["try_out"])
        else:
            companion = functools.partial(_accompany, order["name"], news)
            worker.command.main(order["arguments"], "kvrelay worker", standalone_mode=False, obj=companion)
    except (click.ClickException, KvrelayError, ListenError, ModelError) as error:
        reason = error.format_message() if isinstance(error, click.ClickException) else str(error)
        _tell(news, failure=reason, trouble=_TROUBLES.get(type(error), Trouble.REFUSED).name)
        sys.exit(1)


if __name__ == "__main__":
    main()
