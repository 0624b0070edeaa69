"""A server process started with --supervised. It cannot outlive us: it stops when its standard input closes."""

import json
import os
import select
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO, Any


def opposite(switch: str) -> str:
    return switch.replace("--no-", "--", 1) if switch.startswith("--no-") else switch.replace("--", "--no-", 1)


def flags(options: Mapping[str, object]) -> list[str]:
    """{"ctx": 512, "exact": True, "mmap": False} becomes --ctx=512 --exact --no-mmap. Unset options are left out."""
    arguments = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(flag if value else opposite(flag))
        elif isinstance(value, list | tuple):
            arguments += [f"{flag}={','.join(map(str, value))}"] if value else []
        elif isinstance(value, Mapping):
            arguments.append(f"{flag}={json.dumps(dict(value))}")
        elif value is not None:
            arguments.append(f"{flag}={value}")
    return arguments


def environment() -> dict[str, str]:
    """Ours without the variables of flags, for a child that is told all its flags."""
    return {
        name: value for name, value in os.environ.items() if not name.startswith("KVRELAY_") or name == "KVRELAY_HOME"
    }


class Child:
    def __init__(self, command: Sequence[str], stderr: IO[Any] | None = None, env: Mapping[str, str] | None = None):
        # A session of its own, so that Ctrl-C reaches only the parent, which then stops its children in order.
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, env=env, start_new_session=True
        )

    def addresses(self, timeout_s: float | None = None) -> dict[str, str] | None:
        """What the server announced; None if it exited first. Raises TimeoutError."""
        assert self.process.stdout is not None
        line = b""
        while not line.endswith(b"\n"):
            if not select.select([self.process.stdout], [], [], timeout_s)[0]:
                raise TimeoutError
            if not (chunk := os.read(self.process.stdout.fileno(), 4096)):
                return None
            line += chunk
        return dict(json.loads(line))

    def ask_to_stop(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()

    def stop(self, timeout_s: float = 10.0) -> int:
        """Returns its exit status. Kills it if it takes longer than `timeout_s`."""
        assert self.process.stdout is not None
        self.ask_to_stop()
        try:
            self.process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self.process.stdout.close()
        return self.process.wait()
