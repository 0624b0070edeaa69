"""The settings of both sides of a loan: a worker's --rpc, and `kvrelay lend`."""

from dataclasses import field

import click

from kvrelay_common.security import Security
from kvrelay_common.settings import ADDRESS, ADDRESSES, NAMES, SIZE, setting, topic


@topic("Layers on other machines")
class BorrowerConfig:
    rpc: tuple[str, ...] = setting(
        (), "Machines that run `kvrelay lend`, or with --insecure llama.cpp's RPC server.", kind=ADDRESSES
    )
    rpc_timeout: float = setting(3.0, "Seconds of silence after which a lender counts as lost.", within=(1, 3600))
    rpc_wait: float = setting(
        15.0, "Seconds to wait for a missing lender, before the model is tried on the others.", within=(0, 1e9)
    )


@topic("This lender")
class LenderConfig:
    listen: str = setting("127.0.0.1:50052", "Where to serve.", kind=ADDRESS)
    device: tuple[str, ...] = setting(
        (), "What to offer, such as CUDA0,CUDA1 or CPU. By default every GPU, or else the CPU.", "-dev", kind=NAMES
    )
    threads: int = setting(1, "Threads for the CPU. By default, every core.", "-t", within=(1, 512), default=None)
    cache_dir: str | None = setting(
        None, "A folder for cached weights. By default, lent/ in $KVRELAY_HOME.", kind=click.Path(file_okay=False)
    )
    cache_disk: int = setting(512 << 30, "The most that is kept there; 0 is no cache.", kind=SIZE)
    security: Security = field(default_factory=Security)
