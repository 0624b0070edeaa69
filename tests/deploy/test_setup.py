"""`kvrelay setup` and `invite` in this process, with a folder in place of the machine's own."""

import os
import plistlib
import shutil
import tomllib
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hatchling.builders.wheel import WheelBuilder

from commandline import invoke
from kvrelay_cli.commands import invite, setup
from kvrelay_cli.setup import accounts, invitations, places, services
from kvrelay_cli.setup.services import Service
from kvrelay_common.certificates import hosts_of
from tools import ROOT


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes the commands act on the machine of that name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(os, "umask", lambda _: 0)
    monkeypatch.setenv("KVRELAY_START", "false")
    monkeypatch.setenv("KVRELAY_MANAGER", "launchd")  # systemd would hide the temporary folder
    monkeypatch.setenv("KVRELAY_USER", "someone")
    monkeypatch.delenv("SUDO_UID", raising=False)
    monkeypatch.setattr(accounts, "ensure", lambda _: places.Owner(os.getuid(), os.getgid()))
    monkeypatch.setattr(accounts, "check_readable", lambda *_: None)
    Path("model.gguf").touch()

    def enter(name):
        folder = tmp_path / name
        paths = {"SETTINGS_FOLDER": folder, "AUTHORITY_FOLDER": folder / "authority", "STATE_FOLDER": folder / "state"}
        for module in (setup, invite, invitations, services):
            for constant in paths.keys() & vars(module):
                monkeypatch.setattr(module, constant, paths[constant])
        monkeypatch.setenv("KVRELAY_AUTHORITY", str(folder / "authority"))
        monkeypatch.setattr(Service, "unit_file", property(lambda service: folder / f"{service.name}.unit"))
        return SimpleNamespace(
            folder=folder, settings=lambda name: tomllib.loads((folder / f"{name}.toml").read_text())
        )

    return enter


def succeed(*args, **options):
    status, output = invoke(*args, **options)
    assert status == 0, output
    return output


@pytest.fixture
def head(machine):
    head = machine("head")
    succeed("setup", "coordinator", "--names", "head,10.0.0.3")
    succeed("invite", "gpu1,10.0.0.1")
    return head


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*") if path.is_file()}


def test_a_servers_flags_become_its_settings(head, machine):
    gpu1 = machine("gpu1")
    flags = ["-m", "model.gguf", "-ngl", "20", "--no-mmap", "--ctx-size=4096", "--alias", "007", "--cache-dir", "kept"]
    succeed("setup", "worker", "--join", "gpu1.invitation", *flags, "--rpc", "a:1,b:2", "--lora-scaled=model.gguf:0.5")
    model = os.path.abspath("model.gguf")
    expected = {"model": model, "gpu-layers": 20, "mmap": False, "ctx": 4096, "alias": "007"}
    expected |= {"cache-dir": os.path.abspath("kept"), "lora-scaled": [f"{model}:0.5"]}
    assert expected.items() <= gpu1.settings("worker").items()
    assert hosts_of((gpu1.folder / "tls.crt").read_bytes())[:2] == ["gpu1", "10.0.0.1"]
    assert not os.path.exists("gpu1.invitation")


def test_setting_up_again_keeps_secrets_edits_and_comments(head):
    file = head.folder / "coordinator.toml"
    file.write_text(file.read_text() + "max_queue = 5\nroute = 'local'  # ours\n")
    before = contents(head.folder)
    succeed("setup", "coordinator", "--max-queue", 9)
    succeed("invite", "gpu1", "fd00::2")
    succeed("setup", "coordinator", "--names", "head,llm.example.com")
    assert {name for name, data in contents(head.folder).items() if data != before[name]} == {
        *("coordinator.toml", "tls.crt", "tls.key")
    }
    settings = head.settings("coordinator")
    assert (settings["workers"], settings["max-queue"]) == (["gpu1:50061", "[fd00::2]:50061"], 9)
    assert "max_queue" not in settings and "route = 'local'  # ours" in file.read_text()


def test_a_worker_beside_the_coordinator_lists_itself(head):
    succeed("setup", "worker", "--model", "hf:org/repo", "--instance", "b", "--listen", "0.0.0.0:50071")
    assert head.settings("coordinator")["workers"] == ["gpu1:50061", "head:50071"]
    assert head.settings("worker-b")["model"] == "hf:org/repo"


def test_an_invitation_comes_through_a_pipe_and_renews_a_certificate(head, machine):
    gpu1 = machine("gpu1")
    text = Path("gpu1.invitation").read_text()
    succeed("setup", "worker", "--join", "-", "--model", "model.gguf", stdin="\ufeff" + text.replace("\n", "\r\n"))
    before = contents(gpu1.folder)
    machine("head")
    succeed("invite", "gpu1")
    machine("gpu1")
    succeed("setup", "worker", "--join", "gpu1.invitation")
    assert {name for name, data in contents(gpu1.folder).items() if data != before[name]} == {"tls.crt", "tls.key"}


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["worker", "-m", "model.gguf"], "give --join FILE"),
        (["worker", "--join", "gpu1.invitation"], "--model"),
        (["worker", "--join", "gpu1.invitation", "-m", "typo.gguf"], "there is no typo.gguf"),
        (["worker", "--join", "gpu1.invitation", "-m", "model.gguf", "--slots", 0], "slots"),
        (["worker", "--join", "gpu1.invitation", "-m", "model.gguf", "--slot", 2], "--slots"),
        (["worker", "--join", "gpu1.invitation", "model.gguf"], "is not a flag"),
        (["worker", "--join", "gpu1.invitation", "--config", "model.gguf"], "has no place"),
        (["worker", "--join", "half", "-m", "model.gguf"], "half is not a whole invitation"),
        (["worker", "--join", "nowhere", "-m", "model.gguf"], "nowhere: No such file"),
        (["host", "--join", "gpu1.invitation"], "--models-dir"),
        (["coordinator", "--join", "gpu1.invitation"], "invite --as coordinator"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(head, machine, args, words):
    gpu1 = machine("gpu1")
    Path("half").write_text(Path("gpu1.invitation").read_text()[:-200])
    status, output = invoke("setup", *args)
    assert (status != 0, words in output) == (True, True), output
    assert (head.folder / "cluster.token").read_text().strip() not in output
    assert not gpu1.folder.exists() and os.path.exists("gpu1.invitation")


def test_a_machine_does_not_change_its_cluster_by_accident(head, machine):
    other = machine("other")
    succeed("setup", "coordinator", "--names", "other")
    before = contents(other.folder)
    assert "in another cluster" in invoke("setup", "worker", "--join", "gpu1.invitation", "-m", "model.gguf")[1]
    assert contents(other.folder) == before
    shutil.rmtree(other.folder / "authority")
    assert "there is no authority" in invoke("invite", "gpu2")[1]
    assert "is not one of those in" in invoke("invite", "gpu2", "--authority", head.folder / "authority")[1]


def test_odd_paths_stay_one_word_in_a_unit():
    options = {"server": "worker", "program": Path("/opt/my <100%> tools/kvrelay"), "listen": "[fd00::1]:7"}
    unit = Service(manager="systemd", cache_dir="/fast disk", **options).unit()
    assert 'ExecStart="/opt/my <100%%> tools/kvrelay" worker' in unit and 'ReadWritePaths="/fast disk"' in unit
    assert 'drain "[fd00::1]:7"' in unit
    job = plistlib.loads(Service(manager="launchd", **options).unit().encode())
    assert job["ProgramArguments"][0] == str(options["program"])


def test_the_wheel_has_the_units_and_the_dashboard(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as packed:
        for file in (ROOT / "cli/kvrelay_cli/setup/files").iterdir():
            assert packed.read(f"kvrelay_cli/setup/files/{file.name}") == file.read_bytes()
    succeed("export", out := tmp_path / "out")
    assert (out / "dashboard.json").read_bytes() == (ROOT / "deploy/grafana/kvrelay.json").read_bytes()
    (out / "worker.toml").write_text("ctx = 512")
    assert "--overwrite" in invoke("export", out)[1] and (out / "worker.toml").read_text() == "ctx = 512"
