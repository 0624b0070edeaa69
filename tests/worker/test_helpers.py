"""A call in a helper process ends in its value or an error, whatever it does."""

import asyncio
import functools
import operator

import pytest

from kvrelay_worker.helpers import HelperEndedError, Helpers, pool


def test_calls_are_limited_and_the_next_one_is_served(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_BASE_CPU_S", 0.2)
    (tmp_path / "model").touch()
    helpers = Helpers(fork=False)

    async def calls():
        # The state is the number of files, 1. The functions are built-in ones, since a helper has to import them.
        with pytest.raises(HelperEndedError, match="CPU time"):
            await helpers.run(functools.partial(sum, range(10**12)))
        with pytest.raises(HelperEndedError, match="2 GiB of memory"):
            await helpers.run(operator.lshift, 8 << 32)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            await helpers.run(operator.truediv, 0)
        assert await asyncio.gather(*(helpers.run(operator.add, n) for n in range(20))) == list(range(1, 21))

    try:
        helpers.start_loading([tmp_path / "model"], len)
        helpers.finish_loading()
        asyncio.run(calls())
    finally:
        helpers.close()
