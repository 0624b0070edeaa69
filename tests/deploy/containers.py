"""What the tests of Compose and Kubernetes share: the image's settings, and the manual's commands for secrets."""

import json
import os
import re
import subprocess
import sysconfig

from tools import ROOT

_RUNTIME = (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]


def _instruction(name):
    (value,) = re.findall(f"(?m)^{name} (.*)", _RUNTIME)
    return value


USER = _instruction("USER")
UID = int(USER.partition(":")[0])
ENTRYPOINT = json.loads(_instruction("ENTRYPOINT"))
ENVIRONMENT = dict(pair.split("=") for pair in _instruction("ENV").replace("$PATH", "/usr/bin:/bin").split())


def shell(script, folder, **environment):
    environment = {"PATH": f"{sysconfig.get_path('scripts')}:{os.defpath}", "HOME": str(folder), **environment}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done
