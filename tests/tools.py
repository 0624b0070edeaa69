"""Finds the programs that scripts/install_tools.sh installs."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def program(name):
    """The program's path. If it is missing the test is skipped, or fails where KVRELAY_REQUIRE_TOOLS is set (CI)."""
    folders = [str(ROOT / ".tools" / "bin"), *os.get_exec_path(), "/usr/sbin", "/sbin"]
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    give_up = pytest.fail if os.environ.get("KVRELAY_REQUIRE_TOOLS") else pytest.skip
    return give_up(f"{name} is not installed: run `scripts/install_tools.sh {name}`, or put it on PATH")
