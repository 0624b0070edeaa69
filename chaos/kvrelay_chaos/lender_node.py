"""A real `kvrelay lend` on loopback, which can be killed, frozen and started again like a rig's other servers."""

from pathlib import Path
from typing import Any

from kvrelay._child import flags
from kvrelay_chaos.rig import Node


class LenderNode(Node):
    """`options` are its flags. Its weights cache lies in `folder`, and outlives a restart."""

    _address_flag = "listen"

    def __init__(self, name: str, folder: Path, options: dict[str, Any]) -> None:
        defaults = {"listen": "127.0.0.1:0", "threads": 1, "device": "CPU", "cache_dir": folder / f"{name}-weights"}
        super().__init__(name, folder, defaults | options)

    def _command(self) -> list[str]:
        return ["kvrelay_cli", "lend", "--supervised", *flags(self.options)]
