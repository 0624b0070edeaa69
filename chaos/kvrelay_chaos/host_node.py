"""A real `kvrelay host` on loopback, which can be killed, frozen and started again like a rig's other servers."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from kvrelay._child import flags
from kvrelay_chaos.rig import Node


class HostNode(Node):
    """`options` are its flags. Its workers write to its log."""

    _address_flag = "listen"

    def __init__(self, name: str, folder: Path, options: dict[str, Any]) -> None:
        super().__init__(name, folder, {"id": name, "listen": "127.0.0.1:0", **options})

    def _command(self) -> list[str]:
        return ["kvrelay_cli", "host", "--supervised", *flags(self.options)]

    def serving_processes(self) -> list[psutil.Process]:
        """Its workers that a coordinator is connected to, which are those that have loaded their models."""
        serving = []
        for process in self.children():
            with suppress(psutil.Error):
                if any(each.status == psutil.CONN_ESTABLISHED for each in process.net_connections()):
                    serving.append(process)
        return serving
