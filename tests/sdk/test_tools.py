"""What happens where a program is missing and cannot be installed."""

import shutil
import subprocess

import pytest

from tools import ROOT, program


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_a_missing_program_skips_a_test_but_fails_it_in_ci(monkeypatch, required, outcome):
    monkeypatch.setenv("KVRELAY_REQUIRE_TOOLS", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match=r"install_tools\.sh absent") as raised:
        program("absent")
    assert raised.type is outcome


@pytest.mark.parametrize(("required", "status"), [("", 0), ("1", 1)])
def test_without_micromamba_the_installer_gives_advice(tmp_path, required, status):
    scripts = shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    environment = {"PATH": str(tmp_path), "KVRELAY_REQUIRE_TOOLS": required}
    done = subprocess.run([scripts / "install_tools.sh", "grpcurl"], env=environment, capture_output=True, text=True)
    assert done.returncode == status
    assert "Not installed: grpcurl" in done.stderr and "Install micromamba" in done.stderr
