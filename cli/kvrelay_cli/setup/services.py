"""A server as a service of systemd or launchd: its files, and the commands that start it."""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import click
import jinja2

from kvrelay_cli.setup.places import SETTINGS_FOLDER, STATE_FOLDER, TOKEN_FILE, write
from kvrelay_common.network import is_wildcard, join_address, split_address

SERVERS = ("coordinator", "worker", "host", "lend")
MANAGERS = ("systemd", "launchd")
DEFAULT_MANAGER = "launchd" if sys.platform == "darwin" else "systemd"
DEFAULT_USER = "kvrelay"
WORKER_PORT = 50061


def _command_line(words: list[str]) -> str:
    """Words as a systemd unit has them."""
    escaped = (word.replace("%", "%%").replace("$", "$$") for word in words)
    return " ".join(word if shlex.quote(word) == word else json.dumps(word, ensure_ascii=False) for word in escaped)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("kvrelay_cli.setup", "files"),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters["command_line"] = _command_line


def this_program() -> Path:
    """The `kvrelay` program of the Python that is running."""
    started = Path(sys.argv[0])
    return started.absolute() if started.name == "kvrelay" else Path(sys.executable).with_name("kvrelay")


def instance_name(text: str) -> str:
    """Raises ValueError."""
    if not re.fullmatch(r"[\w-]{1,40}", text, re.ASCII):
        raise ValueError("it may have up to 40 letters, digits, dashes and underscores")
    return text


def run(*command: str) -> None:
    """Runs one of the system's tools. A failure is one line."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise click.ClickException(f"this machine has no {command[0]}") from None
    if done.returncode:
        raise click.ClickException(f"`{shlex.join(command)}` failed: {' '.join(done.stderr.split())}")


@dataclass(frozen=True, kw_only=True)
class Service:
    """One server of this machine. An `instance` tells apart several of a kind."""

    server: str
    program: Path
    manager: str = DEFAULT_MANAGER
    user: str = DEFAULT_USER
    instance: str | None = None
    listen: str = f"0.0.0.0:{WORKER_PORT}"
    cache_dir: str | None = None

    @property
    def name(self) -> str:
        return f"{self.server}-{self.instance}" if self.instance else self.server

    @property
    def runs_engine(self) -> bool:
        return self.server != "coordinator"

    @property
    def takes_requests(self) -> bool:
        """Whether it belongs in a coordinator's list of workers."""
        return self.server in ("worker", "host")

    @property
    def settings_file(self) -> Path:
        return SETTINGS_FOLDER / f"{self.name}.toml"

    @property
    def unit_file(self) -> Path:
        if self.manager == "launchd":
            return Path(f"/Library/LaunchDaemons/kvrelay.{self.name}.plist")
        return Path(f"/etc/systemd/system/kvrelay-{self.name}.service")

    @property
    def start_command(self) -> list[str]:
        return [str(self.program), self.server, "--config", str(self.settings_file)]

    @property
    def reload_command(self) -> list[str]:
        return [str(self.program), "reload", *self.start_command[1:]]

    @property
    def drain_command(self) -> list[str] | None:
        if not self.takes_requests:
            return None
        address = join_address("127.0.0.1", split_address(self.listen)[1]) if is_wildcard(self.listen) else self.listen
        # Every node's certificate covers localhost, whatever else it listens on.
        tls = ["--tls-dir", str(SETTINGS_FOLDER), "--tls-name", "localhost"]
        token = ["--cluster-token-file", str(SETTINGS_FOLDER / TOKEN_FILE)]
        return [str(self.program), "drain", address, "--grace", "30", "--timeout", "10", *tls, *token]

    @property
    def restart_hint(self) -> str:
        if self.manager == "launchd":
            return f"sudo launchctl kill TERM system/{self.unit_file.stem}"
        return f"sudo systemctl restart {self.unit_file.stem}"

    @property
    def log_hint(self) -> str:
        if self.manager == "launchd":
            return f"sudo tail -f {STATE_FOLDER / self.name}.log"
        return f"journalctl -fu {self.unit_file.stem}"

    def _render(self, template: str) -> str:
        folders = {"settings_folder": SETTINGS_FOLDER, "state_folder": STATE_FOLDER}
        return _TEMPLATES.get_template(template).render(service=self, **folders)

    def unit(self) -> str:
        return self._render("launchd.plist.j2" if self.manager == "launchd" else "systemd.service.j2")

    def first_settings(self) -> str:
        return self._render("settings.toml.j2")

    def install(self) -> None:
        write(self.unit_file, self.unit().encode(), 0o644)

    def start(self) -> None:
        """Starts it now and at each boot. One that is running is left alone."""
        if self.manager == "systemd":
            run("systemctl", "daemon-reload")
            run("systemctl", "enable", "--now", self.unit_file.stem)
            return
        try:
            run("launchctl", "print", f"system/{self.unit_file.stem}")
        except click.ClickException:
            run("launchctl", "bootstrap", "system", str(self.unit_file))
