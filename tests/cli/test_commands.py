"""The commands, run as a user runs them."""

import json
import os
import signal
import socket
import subprocess
import sysconfig
from pathlib import Path

import click
import psutil
import pytest

import kvrelay
from kvrelay import InvalidRequestError
from kvrelay_chaos import tiny_models
from kvrelay_chaos.rig import wait_until
from kvrelay_cli.main import cli

KVRELAY = str(Path(sysconfig.get_path("scripts")) / "kvrelay")
FREE_PORTS = ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]


def run(*args, stdin=b"", **env):
    done = subprocess.run(
        [KVRELAY, *map(str, args)], input=stdin, capture_output=True, env=os.environ | env, timeout=120
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_text_that_the_locale_lacks_is_escaped(pair):
    options = {"max_tokens": 40, "temperature": 0}
    text = pair.client.generate("Hello there", **options).text
    assert not text.isascii()
    args = ["generate", "Hello there", "--raw", "--max-tokens", 40, "--temperature", 0]
    done = run(*args, "--grpc", pair.coordinator.address, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert done[:2] == (0, text.encode("ascii", "backslashreplace").decode() + "\n")


def test_generate_and_status(pair):
    address = pair.coordinator.address
    args = ["generate", "Hello there", "--raw", "--max-tokens", 6, "--temperature", 0, "--seed", 1]
    status, out, _ = run(*args, "--grpc", address, "--json")
    result = json.loads(out)
    expected = pair.client.generate("Hello there", max_tokens=6, temperature=0)
    assert (status, result["text"], result["tokens"]) == (0, expected.text, expected.tokens)
    assert result["finish_reason"] == expected.finish_reason
    trace = result["trace"]
    assert (trace["route"], trace["decode_evaluated"], trace["drafted"], trace["fallback_reason"]) == (
        "remote",
        0,
        0,
        "",
    )
    assert trace["state_bytes"] > 0
    assert run(*args, KVRELAY_GRPC=address)[1] == expected.text + "\n"

    pair.coordinator.wait_idle()
    workers = json.loads(run("status", "--grpc", address, "--json")[1])["workers"]
    facts = [(w["id"], w["address"], w["role"], w["healthy"], w["slots_busy"], w["resets"]) for w in workers]
    assert facts == [(n.name, n.address, n.options["role"], True, 0, 0) for n in (pair.prefill, pair.decode)]
    assert "decode-0" in run("status", "--grpc", address)[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_from_standard_input(pair, encoding):
    args = ["generate", "-", "--raw", "--json", "--max-tokens", 1, "--grpc", pair.coordinator.address]
    assert json.loads(run(*args, stdin="café".encode(encoding))[1])["trace"]["prompt_tokens"] == 6


def test_verify_passes_good_state_and_fails_bad(pair, tiny):
    status, out, _ = run("verify", "--grpc", pair.coordinator.address, "--json")
    report = json.loads(out)
    assert (status, report["ok"], report["trace"]["route"], len(report["tokens"])) == (0, True, "remote", 32)
    assert report["max_difference"] < 0.005
    assert [(one["sender"], one["same_top_token"], one["drift"] < 0.005) for one in report["pairs"]] == [
        ("decode-0", 1, True),
        ("prefill-0", 1, True),
    ]
    pair.prefill.faults.arm("zeroed_page")
    status, out, _ = run("verify", "--grpc", pair.coordinator.address, "--tolerance", 0.005)
    assert (status, "ABOVE" in out) == (1, True)
    status, _, err = run("verify", "--grpc", pair.coordinator.address, "--model", tiny(seed=1))
    assert (status, "weights differ" in err) == (1, True)


def test_verify_compares_unequal_workers(rig, tiny):
    """Its recurrent state is large enough to time a link with."""
    model, adapter = tiny("qwen35", state=256), tiny_models.write_adapter(rig.folder / "lora.gguf", "qwen35")
    settings = {"state_group": "g", "lora": [str(adapter)], "rope_freq_base": 5000, "flash_attn": "off"}
    rig.worker(tiny("qwen35", state=256, seed=1), "prefill", **settings)
    rig.worker(model, "decode", **settings)
    rig.worker(model, "decode", **{**settings, "cache_type_k": "f32"})
    coordinator = rig.coordinator(route="remote")
    coordinator.wait_ready()
    status, out, err = run("verify", "--grpc", coordinator.address, "--lora", adapter, "--max-tokens=8", "--json")
    assert status == 0, err
    report = json.loads(out)
    pairs = {(one["sender"], one["receiver"]): one for one in report["pairs"]}
    assert (len(pairs), report["max_difference"] < 0.005) == (6, True)
    mixed, unfit = pairs["prefill-0", "decode-0"], pairs["decode-1", "decode-0"]
    assert (mixed["mixed_weights"], mixed["drift"] > 0.1, mixed["link_bytes_per_s"] > 0) == (True, True, True)
    assert (unfit["drift"], unfit["alone_drift"] < 0.005, "type_k" in unfit["problem"]) == (None, True, True)
    for options in ({"decode_worker": "nobody"}, {"prefill_worker": "prefill-0"}):
        with pytest.raises(InvalidRequestError) as refusal:
            coordinator.client.generate("a", **options)
        assert [refusal.value.field] == list(options)


def test_demo(tiny):
    status, out, _ = run("demo", "--model", tiny())
    assert status == 0
    for words in ("prefill-0", "decode-0     evaluated 0 prompt tokens", "state moved", "receipt", "first token"):
        assert words in out


@pytest.mark.parametrize("command", [["worker", "--listen", "127.0.0.1:0"], ["up", *FREE_PORTS]], ids=["worker", "up"])
def test_a_bad_model_file_is_named(command, tmp_path, tiny):
    (tmp_path / "text.gguf").write_text("not a model at all")
    (tmp_path / "cut.gguf").write_bytes(tiny().read_bytes()[:100_000])
    for name, words in [("missing.gguf", "missing.gguf"), ("text.gguf", "not a GGUF"), ("cut.gguf", "cannot load")]:
        status, _, err = run(*command, "--model", tmp_path / name)
        assert (status, words in err, "Traceback" in err) == (1, True, False), err


def test_a_port_in_use_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        for args in (
            ["worker", "--model", tiny(), "--listen", address],
            ["coordinator", "--workers", address, "--grpc", address],
            ["up", "--model", tiny(), "--grpc", address],
        ):
            assert run(*args) == (1, "", f"Error: cannot listen on {address}: Address already in use\n")
    status, _, err = run("status", "--grpc", address)
    assert (status, f"no coordinator answers at {address}" in err) == (1, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_up_restarts_a_worker_and_leaves_no_process(tiny, number):
    # With --route auto, the prefill worker would answer if the new worker had measured itself as slower.
    command = [KVRELAY, "up", "--model", tiny(), "--route", "remote", *FREE_PORTS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as up:
        try:
            address = up.stdout.readline().split("gRPC on ")[1].split(",")[0]
            (victim,) = [child for child in psutil.Process(up.pid).children() if "--role=decode" in child.cmdline()]
            victim.kill()
            with kvrelay.Client(address) as client:
                wait_until(lambda: not client.status().workers[1].healthy, "the death")
                wait_until(lambda: client.status().workers[1].healthy, "the restart")
                assert client.generate("a", max_tokens=1).trace.decode_worker == "decode-0"
            children = psutil.Process(up.pid).children(recursive=True)
            assert len(psutil.Process(up.pid).children()) == 3
            os.killpg(up.pid, number)  # as a terminal does
            assert up.wait(30) == (0 if number == signal.SIGINT else -number)
        finally:
            up.kill()

    def gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, children)), "the children to exit")


def test_a_local_cluster_takes_flags_and_reports_a_failed_start(tiny, tmp_path):
    with kvrelay.LocalCluster(tiny(), decode=2, slots=3, cache_type_k="q8_0", cache_ram="1M", alias="mine") as cluster:
        workers = cluster.client.status().workers
        assert [(w.role, w.slots, w.fingerprint["type_k"], w.model) for w in workers] == [
            (role, 3, "q8_0", "mine") for role in ("prefill", "decode", "decode")
        ]
    with (
        pytest.raises(kvrelay.ClusterStartError, match=r"nowhere\.gguf"),
        kvrelay.LocalCluster(tmp_path / "nowhere.gguf"),
    ):
        pass


def test_every_flag_has_an_environment_variable():
    context = click.Context(cli)
    commands = [cli.get_command(context, name) for name in cli.list_commands(context)]
    commands += [inner for command in commands for inner in getattr(command, "commands", {}).values()]
    options = [param for command in commands for param in command.params if isinstance(param, click.Option)]
    visible = [option for option in options if not option.hidden]
    assert len(visible) > 50
    for option in visible:
        assert option.envvar == "KVRELAY_" + option.opts[0][2:].replace("-", "_").upper()
