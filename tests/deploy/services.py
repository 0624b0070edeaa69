"""Stands in for systemd, launchd, sudo and scp on the hosts of hosts.py, and follows the commands of the manual."""

import configparser
import plistlib
import re
import shlex

from deploy.hosts import manual

# A service manager notes the file that it was asked to start.
_MANAGERS = {
    "systemctl": 'case "$1 $2" in "enable --now") echo "/etc/systemd/system/$3.service" >> /started;; '
    '"daemon-reload ") ;; *) exit 1;; esac',
    "launchctl": '[ "$1 $2" = "bootstrap system" ] && echo "$3" >> /started',
}
# Every host's home is in the shared folder /home.
_STAND_INS = """
sudo() { SUDO_USER=someone SUDO_UID=$(id -u someone) SUDO_GID=$(id -g someone) "$@"; }
scp() { cp -p "/home/${1/://}" "$2"; }
"""


def furnish(host):
    """Gives a host what a fresh machine has."""
    for folder in ("/etc/systemd/system", "/Library/LaunchDaemons", "/var/lib", "/tmp"):
        host.folder(folder)
    for name, script in _MANAGERS.items():
        host.write(f"/stand-ins/{name}", f"#!/bin/sh\n{script}\n", 0o755)
    host.output(["useradd", "someone"])
    host.output(["mkdir", f"/home/{host.name}"])


def shell(host, script):
    """The arguments with which `host.run` types a script in the user's home."""
    script = f"cd; PATH=/stand-ins:$PATH\n{_STAND_INS}{script}"
    return ["bash", "-euo", "pipefail", "-c", script], "0:0", {"HOME": f"/home/{host.name}"}


def commands_for(name, heading):
    """The lines that a section of docs/deploy.md has under `# on NAME`."""
    (lines,) = re.findall(rf"(?m)^# on {name}\n((?:[^#\n].*\n)+)", manual(heading))
    return lines


def follow(host, heading, more=""):
    """Types a section's commands for this host. `more` are flags for `kvrelay setup`."""
    script = commands_for(host.name, heading)
    return host.output(*shell(host, re.sub(r"kvrelay setup \w+", rf"\g<0> {more}", script)))


class Service:
    """Does what systemd or launchd would with the file that a host was last told to start."""

    def __init__(self, host):
        self.host = host
        file = host.path(host.path("/started").read_text().split()[-1])
        if file.suffix == ".plist":
            job = plistlib.loads(file.read_bytes())
            self._user, self._environment = job["UserName"], job["EnvironmentVariables"]
            self._start, self._stop, self._timeout_s = job["ProgramArguments"], None, job["ExitTimeOut"]
            host.output(["touch", job["StandardErrorPath"]], self._user)
        else:
            parser = configparser.ConfigParser(interpolation=None)
            parser.read_string(file.read_text())
            unit = parser["Service"]
            self._user, self._reload = unit["User"], unit["ExecReload"]
            self._environment = dict(pair.split("=") for pair in unit.get("Environment", "").split())
            self._start, self._stop = shlex.split(unit["ExecStart"]), shlex.split(unit.get("ExecStop", "").lstrip("-"))
            self._timeout_s = unit.getint("TimeoutStopSec")
        self.start()

    def start(self):
        self.server = self.host.start(self._start, self._user, self._environment)

    def wait_ready(self):
        port = 8080 if "coordinator" in self._start else 9461
        self.host.wait_for(["curl", "-fs", "--cacert", "/etc/kvrelay/ca.crt", f"https://localhost:{port}/ready"])

    def reload(self):
        """Runs the unit's ExecReload, and returns how that ended."""
        with open(f"/proc/{self.server.process.pid}/status") as status:
            (pid_on_host,) = re.findall(r"(?m)^NSpid:.*\t(\d+)$", status.read())
        return self.host.run(shlex.split(self._reload.replace("$MAINPID", pid_on_host)), self._user, self._environment)

    def stop(self):
        if self._stop:
            assert "is empty" in self.host.output(self._stop, self._user, self._environment)
        self.server.stop(self._timeout_s)

    def restart(self):
        self.stop()
        self.start()
        self.wait_ready()
