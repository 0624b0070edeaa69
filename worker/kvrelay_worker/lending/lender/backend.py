"""llama.cpp's RPC server, in a process of its own on a loopback port. Each loan gets a fresh one.

That server takes one client at a time. The lender connects as soon as it listens and never lets go, so that another
user of this host finds it taken. Ending the process frees all that a loan held, whatever llama.cpp was doing.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from kvrelay_common.logs import start_logging
from kvrelay_common.process import on_supervisor_exit
from kvrelay_worker.config.lender import LenderConfig
from kvrelay_worker.errors import ModelError
from kvrelay_worker.lending import commands
from kvrelay_worker.lending.channel import Channel
from kvrelay_worker.lending.terms import LentDevice
from kvrelay_worker.startup import host_memory

_MAIN = "from kvrelay_worker.lending.lender.backend import main; main()"
_POLL_S = 0.002
_HELLO_S = 10.0


class Backend:
    """Made in two steps, so that another thread can `kill` one that is still starting."""

    server: Channel
    devices: list[LentDevice]
    # llama.cpp's, which the lender's own process does not load.
    version: str

    def __init__(self, config: LenderConfig, log_level: str, log_format: str) -> None:
        order = {"device": config.device, "threads": config.threads, "level": log_level, "format": log_format}
        command = [sys.executable, "-P", "-c", _MAIN, json.dumps(order)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)

    def connect(self) -> None:
        """Waits until the server is ours. Raises ModelError."""
        assert self._process.stdout is not None
        report = json.loads(self._process.stdout.readline() or "{}")
        if "port" not in report:
            raise ModelError(report.get("error") or f"llama.cpp's RPC server did not start: {self.trouble()}")
        self.devices, self.version = [LentDevice(*device) for device in report["devices"]], report["version"]
        while self._process.poll() is None:
            try:
                connection = socket.create_connection(("127.0.0.1", report["port"]), _HELLO_S)
            except ConnectionRefusedError:
                time.sleep(_POLL_S)
                continue
            self.server = Channel(connection)
            self._take_server()
            return
        raise ModelError(f"llama.cpp's RPC server did not start: {self.trouble()}")

    def _take_server(self) -> None:
        ours = self.server.socket.getsockname()
        with suppress(OSError, psutil.Error):
            version = commands.say_hello(self.server)
            if any(each.raddr == ours for each in psutil.Process(self._process.pid).net_connections("tcp4")):
                if version != commands.RPC_VERSION:
                    raise ModelError("this build of llama.cpp has another RPC protocol than the pinned version has")
                self.server.socket.settimeout(None)
                return
        raise ModelError("another process of this host got between the lender and llama.cpp's RPC server")

    def trouble(self) -> str | None:
        """What keeps the process from working, if anything does."""
        if (code := self._process.poll()) is not None:
            cause = signal.strsignal(-code) if code < 0 else f"status {code}"
            return f"its llama.cpp process has ended ({cause})"
        with suppress(psutil.Error):
            if psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED:
                return "its llama.cpp process is frozen"
        return None

    def free_ram_bytes(self) -> int:
        try:
            return max(host_memory.allocatable_bytes(self._process.pid), 0)
        except psutil.Error:  # it has just ended
            return 0

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with self._process:
            self.kill()
        if hasattr(self, "server"):
            self.server.close()


def main() -> None:
    """The process: it prints one line of JSON, with its port and devices or an error, and then serves."""
    from kvrelay_worker.engine import library, remote

    order = json.loads(sys.argv[1])
    # A service manager signals every process, and the lender needs this one until its worker's streams have moved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    on_supervisor_exit(lambda: os._exit(0))
    start_logging(order["level"], "lender", order["format"])
    try:
        devices = remote.devices_to_lend(order["device"])
    except ModelError as error:
        print(json.dumps({"error": str(error)}), flush=True)
        os._exit(1)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    lent = [LentDevice(device.name, not device.is_gpu, remote.shares_ram(device)) for device in devices]
    print(json.dumps({"port": port, "devices": lent, "version": library.VERSION}), flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe any more
    remote.serve(f"127.0.0.1:{port}", devices, order["threads"])
    os._exit(1)
