"""The TypeScript SDK as its users get it: built, packed, and installed into a project outside the checkout."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tools import ROOT, program

PACKAGE = ROOT / "sdk" / "typescript"
PRELUDE = """
import * as kvrelay from "kvrelay-sdk";
import { readFileSync } from "node:fs";
const { Client } = kvrelay;
const input = JSON.parse(readFileSync(0, "utf8"));
const failure = (call) => Promise.resolve().then(call).then(
  () => null, (error) => ({ name: error.name, code: error.code, field: error.field, message: error.message }));
"""


class NodeProject:
    def __init__(self, folder):
        self.folder = folder
        self._environment = os.environ | {"PATH": f"{Path(program('node')).parent}{os.pathsep}{os.environ['PATH']}"}
        installed = PACKAGE / "node_modules" / ".package-lock.json"
        if not installed.exists() or installed.stat().st_mtime < (PACKAGE / "package-lock.json").stat().st_mtime:
            self.npm("ci", "--ignore-scripts", cwd=PACKAGE)
        self.npm("pack", "--pack-destination", folder, cwd=PACKAGE)
        (folder / "package.json").write_text('{"type": "module"}')
        self.npm("install", "--ignore-scripts", "--prefer-offline", *folder.glob("*.tgz"))

    def execute(self, *command, cwd=None, stdin=""):
        options = {"cwd": cwd or self.folder, "env": self._environment, "input": stdin, "timeout": 200}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def npm(self, *arguments, cwd=None):
        self.execute(program("npm"), "--no-audit", "--no-fund", *arguments, cwd=cwd)

    def run(self, body, **values):
        """What an async function's body returns, with `values` as `input`. It must end by itself, with no warning."""
        script = f"{PRELUDE}console.log(JSON.stringify(await (async () => {{{body}}})() ?? null));"
        done = self.execute(program("node"), "--input-type=module", "--eval", script, stdin=json.dumps(values))
        assert done.stderr == ""
        return json.loads(done.stdout)


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    return NodeProject(tmp_path_factory.mktemp("node"))
