"""Whole runs with real processes: a sound cluster passes, a sabotaged one does not, and an interrupt leaves nothing."""

import itertools
import json
import signal
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest

from kvrelay_chaos import faults, host_faults, lender_faults, nemesis, reload_faults
from kvrelay_chaos.faults import KINDS
from kvrelay_chaos.rig import wait_until
from kvrelay_chaos.run import run
from kvrelay_chaos.settings import Settings
from kvrelay_chaos.subjects import Version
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


def test_a_dying_host_a_dying_lender_and_a_new_certificate_harm_no_answer(tmp_path):
    only = ("host_kill", "lender_kill", "certificate_renewed")  # one for each of three lanes, which all begin in 6 s
    report = run(Settings(seed=1, only=only, hosts=1, lenders=1, **{**SMALL, "duration": 6}), tmp_path)
    assert (report.problems, {kind for kind, pauses in report.pauses.items() if pauses.landed}) == ([], set(only))
    assert (report.requests_by_model.keys(), len(report.requests_by_weights)) == ({"llama", "hosted-0", "hosted-1"}, 3)
    assert " is lost: " in (tmp_path / "decode-0.log").read_text()


def test_a_host_that_mixes_up_its_models_gives_wrong_answers(tmp_path, monkeypatch):
    put, swapped = Version.put, {"hosted-0": "hosted-1", "hosted-1": "hosted-0"}
    monkeypatch.setattr(Version, "put", lambda version, folder, name: put(version, folder, swapped[name]))
    report = run(Settings(only=("client_reset",), hosts=1, **{**SMALL, "clients": 1}), tmp_path)
    assert report.verdicts["probe.hosted-0"] == report.verdicts["probe.hosted-1"] == "wrong"
    assert any("asked for hosted-0, and was served from the weights of hosted-1" in each for each in report.problems)


def test_faults_and_the_parts_that_they_need_bring_each_other():
    assert {KINDS[name].needs for name in faults.chosen(Settings())} == {None}
    assert faults.chosen(Settings(hosts=1, lenders=1, reloads=True)) == list(KINDS)
    settings = faults.equipped(Settings(only=("host_kill", "lender_kill", "hangup"), lenders=1))
    assert (settings.hosts, settings.lenders, settings.reloads) == (2, 1, True)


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


@pytest.mark.optin
@pytest.mark.timeout(900)
@pytest.mark.parametrize("part", [host_faults, lender_faults, reload_faults], ids=["hosts", "lenders", "reloads"])
def test_every_fault_of_a_part(tmp_path, part):
    report = run(Settings(only=tuple(part.KINDS), faults=len(part.KINDS), **SMALL), tmp_path)
    assert (report.problems, report.pauses.keys()) == ([], part.KINDS.keys())


@pytest.mark.optin
def test_probes_are_handed_off_when_the_worker_with_other_weights_has_come_to_be_listed_first(tmp_path):
    report = run(Settings(only=("workers_changed",), faults=12, **{**SMALL, "same_weights": False}), tmp_path)
    assert report.problems == []
