"""How a worker keeps state, and sends it."""

from typing import Literal

import click

from kvrelay_common.settings import SIZE, setting, topic


@topic("The cache and handoffs")
class StateConfig:
    cache_ram: int | None = setting(
        None,
        "RAM for cached state; a bare number is MiB. By default 2G, or more for a large pool where RAM allows.",
        kind=SIZE,
    )
    cache_dir: str | None = setting(
        None, "A folder for cached state that survives a restart.", kind=click.Path(file_okay=False)
    )
    cache_disk: int = setting(16 << 30, "The most that each worker keeps there.", kind=SIZE)
    checkpoint_every: int = setting(
        4096, "Tokens between checkpoints, for sliding-window and recurrent models.", within=(1, None)
    )
    checkpoints: int = setting(8, "The most checkpoints inside a prompt.", within=(0, None))
    zstd: Literal["auto", "on", "off"] = setting("auto", "Compress sent state.")
    shared_memory: bool = setting(True, "Hand state to workers of this host through shared memory.")
    state_group: str | None = setting(
        None, "Workers with other quantizations of the model may hand off to those of the same group."
    )
