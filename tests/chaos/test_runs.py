"""Whole runs with real processes: a sound cluster passes, a sabotaged one does not, and an interrupt leaves nothing."""

import itertools
import json
import signal
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest

from kvrelay_chaos import nemesis
from kvrelay_chaos.faults import KINDS
from kvrelay_chaos.rig import wait_until
from kvrelay_chaos.run import run
from kvrelay_chaos.settings import Settings
from kvrelay_chaos.tiny_models import FAMILIES

COMMAND = [sys.executable, "-m", "kvrelay_cli", "chaos"]
SMALL = {"prefill": 1, "decode": 1, "same_weights": True, "clients": 3, "duration": 0}


def test_a_minute_of_chaos(tmp_path):
    flags = ["--seed=1", "--duration=45", "--faults=30", "--json", f"--out={tmp_path}"]
    done = subprocess.run([*COMMAND, *flags], capture_output=True, text=True, check=False)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert report["problems"] == []
    assert (done.returncode, report["wrong"], report["failed"], report["leaked"]) == (0, 0, 0, 0)
    assert report["faults"] >= 30
    assert report["checked_tokens"] > report["requests"] > report["cancelled"]
    assert report["handoffs"] and report["cache_hits"]
    assert report["drafted"] > report["accepted"] > 0
    assert report["requests_by_kind"]["image"] and report["requests_by_kind"]["window"]
    assert {KINDS[kind].lane for kind in report["pauses"]} == {"process", "network", "state"}
    assert len(report["memory"]) == 7
    assert report["command"] == "kvrelay chaos --seed=1 --duration=45.0 --faults=30"
    assert len(ElementTree.parse(tmp_path / "timeline.svg").findall("{*}rect")) > report["requests"]


def test_a_cluster_without_checksums_gives_wrong_answers(tmp_path):
    report = run(Settings(sabotage="checksums", only=("garbled_frame",), faults=6, **SMALL), tmp_path)
    assert "bad_checksum" not in report.fallbacks
    assert report.wrong and not report.ok


def test_a_cluster_without_its_reset_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay_chaos.stages._BACKOFF_S", 0)  # one probe is enough for a cluster that cannot recover
    report = run(Settings(sabotage="reset", only=("client_reset",), requests=10, **SMALL), tmp_path)
    assert any(problem.startswith(("wrong", "failed")) and "never ended" not in problem for problem in report.problems)


def test_an_interrupt_leaves_no_process_not_even_a_frozen_one(tmp_path):
    flags = ["--only=freeze", "--worker-timeout=10", "--prefill=1", "--decode=1", "--same-weights", f"--out={tmp_path}"]
    with subprocess.Popen([*COMMAND, *flags], stderr=subprocess.PIPE, text=True) as harness:
        try:
            parent = psutil.Process(harness.pid)
            wait_until(lambda: any(c.status() == psutil.STATUS_STOPPED for c in parent.children()), "a freeze", 120)
            servers = parent.children()
        finally:
            harness.send_signal(signal.SIGINT)
        assert "Traceback" not in harness.communicate(timeout=60)[1]
    assert (harness.returncode, len(servers)) == (130, 4)
    assert not [server for server in servers if server.is_running()]


def test_the_seed_decides_the_faults_and_every_kind_gets_its_turn():
    def dealt(seed):
        return [(kind, rng.random()) for kind, rng in itertools.islice(nemesis.schedule(seed, "", KINDS), len(KINDS))]

    assert dealt(1) == dealt(1) != dealt(2)
    assert {kind for kind, _ in dealt(1)} == set(KINDS)


@pytest.mark.optin
@pytest.mark.parametrize(
    "settings",
    [
        *({"family": family} for family in FAMILIES),
        {"family": "qwen35", "speculate": "mtp"},
        {"family": "gemma3", "speculate": "draft"},
        {"exact": True},
        {"family": "qwen35", "exact": True},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_streams_move_on_every_family(tmp_path, settings):
    only = ("move", "move_damaged")
    report = run(Settings(only=only, faults=4, **{**SMALL, "decode": 2}, **settings), tmp_path)
    assert (report.problems, report.moves > 0) == ([], True)


@pytest.mark.optin
def test_accidents_harm_no_answer(tmp_path):
    only = ("weights_overwritten", "weights_truncated", "engine_breaks", "hostile_prompt")
    report = run(Settings(only=only, **{**SMALL, "decode": 2, "duration": 25}), tmp_path)
    assert (report.problems, set(report.pauses)) == ([], set(only))


@pytest.mark.optin
def test_a_paused_coordinator_blames_no_worker(tmp_path):
    report = run(Settings(only=("coordinator_pause",), faults=2, **SMALL), tmp_path)
    assert (report.problems, {"decode_lost", "prefill_lost"} & report.fallbacks.keys()) == ([], set())
