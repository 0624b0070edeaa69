"""Hosts on one machine, each with its own network, processes, name and root folder, and a switch between them.

The namespaces have no names, and nothing is added to the machine's own. Each host lasts while a pipe from this process
is open, so the kernel removes it and all that runs in it, however this process ends.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from kvrelay_chaos.rig import wait_until
from tools import ROOT, program

PATH = "/opt/kvrelay/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NAMESPACES = ("--net", "--mount", "--uts", "--pid")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64")
_DEVICES = ("/dev/null", "/dev/urandom")
_FILES = {
    "/etc/passwd": "root:x:0:0::/root:/bin/sh\n",
    "/etc/group": "root:x:0:\n",
    "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "/etc/host.conf": "multi on\n",
}


class Server:
    def __init__(self, command, environment, log_path):
        self._log_path = log_path
        with log_path.open("ab") as log:
            self._process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def log(self):
        return self._log_path.read_text()

    @property
    def process(self):
        assert self._process.poll() is None, self.log()
        (child,) = psutil.Process(self._process.pid).children()  # nsenter passes on no signals
        return child

    def stop(self, timeout_s):
        self.process.terminate()
        assert self._process.wait(timeout_s) == 0, self.log()
        assert "Traceback" not in self.log(), self.log()


class Host:
    """It sees this machine's programs, with kvrelay in /opt/kvrelay. Only root may write, unless `folder` says so."""

    def __init__(self, name, root, shared):
        self.name, self.root = name, root
        for path, text in _FILES.items():
            self.write(path, text)
        self.folder("/opt")
        self.path("/opt/kvrelay").symlink_to(sys.prefix)
        script = [["hostname", name], ["mount", "-t", "proc", "proc", self.folder("/proc")]]
        script.append(["mount", "-o", "bind,ro", "/sys", self.folder("/sys")])
        script += [["mount", "--bind", device, self.write(device, "")] for device in _DEVICES]
        packages = [path for path in sys.path if path.endswith("site-packages")]
        for source in filter(os.path.exists, sorted({*_SYSTEM, sys.base_prefix, sys.prefix, *packages, str(ROOT)})):
            script.append(["mount", "-o", "bind,ro", source, self.folder(source)])
        script += [["mount", "--bind", source, self.folder(target)] for target, source in shared.items()]
        lines = [shlex.join(map(str, command)) for command in script]
        self._holder = subprocess.Popen(
            ["unshare", *_NAMESPACES, "--fork", "--kill-child", "sh", "-ec", "\n".join([*lines, "echo; exec cat"])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), f"{name} could not be set up"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self._enter = [shutil.which("nsenter"), f"--target={self.pid}", *_NAMESPACES]

    def close(self):
        self._holder.communicate()

    def path(self, path):
        return self.root / str(path).lstrip("/")

    def folder(self, path, owner=0):
        self.path(path).mkdir(parents=True, exist_ok=True)
        os.chown(self.path(path), owner, -1)
        return self.path(path)

    def write(self, path, text, mode=0o644, group=0):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)
        self.path(path).chmod(mode)
        os.chown(self.path(path), 0, group)
        return self.path(path)

    def ip(self, *commands):
        subprocess.run([*self._enter, program("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def command(self, command, user="0:0"):
        return [*self._enter, program("chroot"), f"--userspec={user}", self.root, *map(str, command)]

    def run(self, command, user="0:0", environment=None):
        environment = {"PATH": PATH, **(environment or {})}
        return subprocess.run(self.command(command, user), env=environment, capture_output=True, text=True, input="")

    def output(self, command, user="0:0", environment=None):
        done = self.run(command, user, environment)
        assert done.returncode == 0, f"{self.name}: {command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def start(self, command, user, environment):
        return Server(self.command(command, user), {"PATH": PATH, **environment}, self.root.with_suffix(".log"))

    def wait_for(self, command, user="0:0", environment=None):
        """Until a health check passes."""

        def passes():
            return self.run(command, user, environment).returncode == 0 or time.sleep(0.1)

        try:
            wait_until(passes, f"{command} on {self.name}", 60)
        except TimeoutError as error:
            error.add_note("".join(log.read_text() for log in self.root.parent.glob("*.log")))
            raise


class Network(contextlib.ExitStack):
    """`shared` maps a path in every host to a folder of this machine."""

    def __init__(self, folder, shared=None):
        super().__init__()
        self._folder, self._shared, self._names = folder, shared or {}, {}

    def __enter__(self):
        if sys.platform != "linux" or os.geteuid() != 0:
            pytest.skip("hosts in namespaces need root on Linux")
        trial = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", program("ip"), "link", "add", "type", "bridge"]
        if (done := subprocess.run(trial, capture_output=True, text=True)).returncode:
            pytest.skip(f"this machine allows no namespaces with bridges: {done.stderr.strip()}")
        program("curl")
        self.callback(os.umask, os.umask(0o022))
        self._switch = self._host("switch")
        self._switch.ip("link add name main up type bridge", "link add name island up type bridge")
        return self

    def _host(self, name):
        return self.enter_context(contextlib.closing(Host(name, self._folder / name, self._shared)))

    def add(self, name, *aliases):
        """Several hosts may have one alias."""
        host = self._host(name)
        host.address, host.port = f"192.0.2.{len(self._names) + 1}", f"port{len(self._names)}"
        self._switch.ip(f"link add name {host.port} master main up type veth peer name eth0")
        # From outside the switch's own processes, where the host's id has a meaning.
        move = [program("ip"), "link", "set", "eth0", "netns", str(host.pid)]
        subprocess.run(["nsenter", f"--target={self._switch.pid}", "--net", *move], check=True)
        host.ip("link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up")
        self._names[host] = " ".join([host.address, name, *aliases])
        for other in self._names:
            other.write("/etc/draft", "\n".join(["127.0.0.1 localhost", *self._names.values(), ""]))
            other.path("/etc/draft").replace(other.path("/etc/hosts"))
        return host

    @contextlib.contextmanager
    def partition(self, *hosts):
        """They reach only each other. Links stay up, so packets vanish and nobody is told."""
        self._switch.ip(*(f"link set {host.port} master island" for host in hosts))
        try:
            yield
        finally:
            self._switch.ip(*(f"link set {host.port} master main" for host in hosts))


def manual(heading):
    """The first block of commands under a heading of docs/deploy.md."""
    section = (ROOT / "docs/deploy.md").read_text().split(f"# {heading}\n")[1]
    return section.split("```sh\n")[1].split("```")[0]
