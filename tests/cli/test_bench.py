"""The benchmark and the simulator give figures of the right kind. Their values are no test's business."""

import json
import random
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from kvrelay_cli.bench.samples import Sample, good_share, summarize
from kvrelay_cli.bench.workloads import words
from kvrelay_cli.commands.check import is_sound
from kvrelay_cli.main import cli
from kvrelay_cli.pairs import compare_pairs


def test_the_figures_of_known_samples():
    smooth, stalled = Sample(0, [1.0, 1.1, 1.2], tokens=3), Sample(1, [4.0, 4.1, 5.0], tokens=3)
    figures = summarize([smooth, stalled])
    assert figures["tokens_per_s"] == pytest.approx(6 / 5)
    assert (figures["first_token_p50_s"], figures["end_to_end_p50_s"]) == pytest.approx((2.0, 2.6))
    assert (figures["gap_p50_ms"], figures["worst_gap_ms"]) == pytest.approx((100, 900))
    assert [good_share([smooth, stalled], limit_s) for limit_s in (0.5, 2, 9)] == [0, 0.5, 0.5]


def test_throughput_leaves_out_the_time_with_no_request():
    early, late = Sample(0, [1.0, 2.0], tokens=2, produced_gap_s=3), Sample(50, [51.0, 53.0], tokens=8)
    figures = summarize([late, early])
    assert (figures["tokens_per_s"], figures["worst_produced_gap_ms"]) == (2, 3000)


def test_a_trace_is_replayed_with_each_session_on_one_server(rig, tiny, tmp_path):
    rig.worker(tiny(), "both")
    coordinators = [rig.coordinator(http="127.0.0.1:0") for _ in range(2)]
    for coordinator in coordinators:
        coordinator.wait_ready()
    rows = [
        {"session_id": name, "delay": 0, "input_length": 1024, "output_length": 32, "hash_ids": [number, 9]}
        for number, name in enumerate("ab" + 4 * "a" + "c")
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    urls = ",".join(f"http://{coordinator.options['http']}" for coordinator in coordinators)
    line = [f"--url=two={urls}", "--sticky", f"--trace={tmp_path / 'trace'}", "--scale=1/16", "--sessions=2"]
    result = CliRunner().invoke(cli, ["bench", *line, "--repeats=1", "--json"], catch_exceptions=False)
    assert json.loads(result.stdout)["trace"]["medians"]["two"]["tokens_per_s"] > 0
    # Each server has two requests to warm up, and then one session.
    assert [coordinator.client.status().requests for coordinator in coordinators] == [2 + 5, 2 + 1]


def test_every_load_runs_against_a_url(rig, tiny, tmp_path):
    rig.worker(tiny(), "both")
    coordinator = rig.coordinator(http="127.0.0.1:0")
    coordinator.wait_ready()
    loads = [f"--workload={name}" for name in ("mixed", "single", "chat", "poisson")]
    shape = ["--prompt-tokens=20", "--output-tokens=8-12", "--requests=4", "--repeats=1", "--rates=50,100"]
    url, plot = f"--url=a<b=http://{coordinator.options['http']}/v1", tmp_path / "plot.svg"
    result = CliRunner().invoke(cli, ["bench", url, *loads, *shape, "--json", f"--plot={plot}"], catch_exceptions=False)
    figures = json.loads(result.stdout)
    assert all(figures[name]["medians"]["a<b"]["tokens_per_s"] > 0 for name in ("mixed", "single", "chat"))
    assert [point["rate_per_s"] for point in figures["poisson"]["sweeps"]["a<b"][0]] == [50, 100]
    # Four requests to warm up each load, and three to time an unloaded prefill.
    assert coordinator.client.status().requests == 4 * 4 + 3 + (4 + 2 + 4 + 2 * 4)
    assert "a<b" in "".join(ElementTree.parse(plot).getroot().itertext())

    coordinator.kill()
    result = CliRunner().invoke(cli, ["bench", url])
    assert (result.exit_code, "a<b at http://" in result.stderr) == (1, True)


@pytest.mark.optin
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("workload", "model", "figure"),
    [
        ("sampling", "wide-vocab", "top_p_worker_ms"),
        ("state", "wide-state", "network_ratio"),
        ("archive", "wide-state", "worst_gap_ms"),
        ("urgent", "wide-state", "queued"),
        ("loading", "wide-state", "swap_s"),
        ("slowed", "wide-state", "throughput_ratio"),
    ],
)
def test_each_probe_of_a_synthetic_model_gives_its_figures(workload, model, figure):
    small = ["--state-mib=64", "--prompt-tokens=128", "--output-tokens=16", "--repeats=1", "--json"]
    line = ["bench", f"--workload={workload}", f"--model=synthetic:{model}", *small]
    result = CliRunner().invoke(cli, line, catch_exceptions=False)
    assert json.loads(result.stdout)[workload]["medians"]["kvrelay"][figure] > 0


@pytest.mark.optin
def test_check_passes_this_machines_devices():
    result = CliRunner().invoke(cli, ["check", "--family=qwen35", "--no-bench"], catch_exceptions=False)
    rows = [line.split() for line in result.stdout.splitlines() if line.startswith("qwen35")]
    assert (result.exit_code, len(rows) >= 2, {row[-1] for row in rows}) == (0, True, {"ok"})


def test_check_passes_a_sound_handoff_and_fails_a_wrong_page(pair):
    prompt = pair.client.tokenize(words(random.Random(0), 700))[:700]
    compared = compare_pairs(pair.client, pair.client.status().workers[::-1], prompt, 16)
    sound = next(compared)
    pair.coordinator.wait_idle()  # or the fault could strike the page of the last answer, as it goes into the cache
    pair.prefill.faults.arm("zeroed_page")
    wrong = next(compared)
    assert (is_sound(sound, 0.005), wrong.sender, is_sound(wrong, 0.005)) == (True, "prefill-0", False), wrong


def test_plan_gives_roles_to_unequal_machines_unless_the_link_is_too_slow():
    def plan(*flags):
        machines = ["--machine=100,40,0.1", "--machine=3000,10", "--state-kb=100"]
        return json.loads(CliRunner().invoke(cli, ["plan", *machines, *flags, "--json"]).stdout)

    fast, slow = plan(), plan("--link-mbit=1")
    assert (fast["simulated"], fast["splitting_pays"], fast["best"]["roles"]) == (True, True, ["decode", "prefill"])
    assert not slow["splitting_pays"]
