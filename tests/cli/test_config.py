"""llama-server's spellings, the config file, and what `kvrelay up` tells its children."""

import shlex

import click
import pytest

import kvrelay
from kvrelay._child import flags
from kvrelay_chaos import tiny_models
from kvrelay_cli.main import cli
from kvrelay_worker.config.engine import ALL_LAYERS

ENGINE = (
    "-c 8192 -np 3 -t 2 -tb 4 -b 1024 -ub 128 -fa off -ctk q8_0 -ctv f32 -ngl all -dev CUDA0,CUDA1 -ts 3/1 -cmoe "
    r"-ncmoe 0 -ot 'blk\.\d{1,2}\.ffn=CPU, (?=out)output=CUDA1' -ot a=CPU --no-mmap --mlock -lm dio -fit off -fitc 9 "
    "-fitt 0 --rope-scaling yarn --rope-scale 4 --rope-freq-base 1e6 --rope-freq-scale 0.1 --yarn-orig-ctx 32768 "
    "--yarn-ext-factor 0 --yarn-attn-factor 1.5 --yarn-beta-fast 16 --yarn-beta-slow 2 --exact "
    "--lora 'my a.gguf,b.gguf' --lora c.gguf --lora-scaled d.gguf:-0.5"
)


def parse(name, *args):
    return cli.get_command(None, name).make_context(name, list(map(str, args))).params


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "kvrelay.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        return f"--config={tmp_path / 'kvrelay.toml'}"

    return write


def test_llama_servers_spellings():
    values = parse("up", *shlex.split(ENGINE))
    expected = {
        "ctx": 8192,
        "slots": 3,
        "threads_batch": 4,
        "batch_size": 1024,
        "ubatch_size": 128,
        "gpu_layers": ALL_LAYERS,
        "tensor_split": (3, 1),
        "override_tensor": (r"blk\.\d{1,2}\.ffn=CPU", "(?=out)output=CUDA1", "a=CPU"),
        "mmap": False,
        "lora": ("my a.gguf", "b.gguf", "c.gguf"),
    }
    assert {name: values[name] for name in expected} == expected
    assert parse("up", "--ctx-size=9", "--parallel=2", "--n-gpu-layers=7") == parse("up", "-c9", "-np", 2, "-ngl", 7)


@pytest.mark.parametrize("line", ["", ENGINE])
def test_a_worker_reads_back_the_flags_that_up_was_given(line):
    given = parse("up", *shlex.split(line))
    # `up` gives sizes a unit itself, and supervises its own children.
    shared = given.keys() & parse("worker", "--model=m").keys() - {"cache_ram", "cache_disk", "supervised"}
    received = parse("worker", *flags({name: given[name] for name in shared}))
    assert {name: received[name] for name in shared} == {name: given[name] for name in shared}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-fa auto", "both sides of a handoff must agree"),
        ("-ot exps", "is not PATTERN=DEVICE"),
        ("-ot a=CPU,b", "is not PATTERN=DEVICE"),
        ("-ot (=CPU", "not a regular expression"),
        ("--lora-scaled a.gguf", "is not FILE:SCALE"),
        ("--lora-scaled a.gguf:nan", "is not FILE:SCALE"),
        ("--rope-scale 0", "not between"),
        ("--rope-freq-base nan", "not between"),
        ("-ub 0", "not in the range"),
    ],
)
def test_bad_values(line, message):
    with pytest.raises(click.BadParameter, match=message):
        parse("up", *line.split())


def test_the_command_line_overrules_the_environment_and_that_the_file(config, monkeypatch):
    file = config('model = "m.gguf"\nctx = 100\nslots = 1\nthreads = 1\nexact = true\nlora = ["a", "b"]')
    monkeypatch.setenv("KVRELAY_SLOTS", "2")
    monkeypatch.setenv("KVRELAY_THREADS", "2")
    monkeypatch.setenv("KVRELAY_LORA", "my c,d")
    values = parse("worker", "--threads=3", "--no-exact", file)
    assert [values[name] for name in ("model", "ctx", "slots", "threads", "exact")] == ["m.gguf", 100, 2, 3, False]
    assert values["lora"] == ("my c", "d")
    monkeypatch.setenv("KVRELAY_CONFIG", file.partition("=")[2])
    assert parse("worker")["exact"] is True


def test_a_file_says_what_the_command_line_can(config):
    text = (
        "\ufeff# saved on Windows\r\nctx-size = 8_192\r\nn_gpu_layers = 7\r\nflash-attn = false\r\nno-mmap = true\r\n"
        "cache-ram = 512\r\ntensor-split = [3, 1.5]\r\noverride-tensor = 'a\\.b=CPU'\r\nlora = []\r\nrope-scale = 4\r\n"
    )
    line = r"-c 8192 -ngl 7 -fa off --no-mmap --cache-ram 512M -ts 3,1.5 -ot a\.b=CPU --rope-scale 4"
    assert parse("up", config(text)) == parse("up", *line.split())


def test_one_file_serves_workers_and_coordinators(config, capsys):
    file = config('model = "m"\nworkers = ["127.0.0.1:1", "127.0.0.1:2"]\nroute = "remote"')
    assert parse("coordinator", file)["workers"] == ("127.0.0.1:1", "127.0.0.1:2")
    assert parse("worker", file)["model"] == "m"
    assert "`kvrelay worker` has no use for workers, route" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n-cpu-meo = 3", "there is no flag 'n-cpu-meo': did you mean 'n-cpu-moe'"),
        ("ROUTE = 3", "did you mean 'route'"),
        ("zzz = 3", "--help lists them"),
        ("supervised = true", "there is no flag"),
        ("config = 'other.toml'", "there is no flag"),
        ("[worker]\nctx = 3", "put every key at the top"),
        ("ctx = 3\nctx-size = 4", "are the same flag"),
        ("slots = 0", r"kvrelay\.toml: slots: 0 is not in the range"),
        ("slots = 1.5", "slots: '1.5' is not a valid integer"),
        ("slots = true", "slots: it takes a value, not true"),
        ("exact = 'false'", "exact: it takes true or false"),
        ("ctx: 3", "line 1"),
        ("ctx = 3".encode("utf-16"), "in UTF-8"),
    ],
)
def test_a_mistake_in_the_file_names_its_key(config, text, message):
    with pytest.raises(click.BadParameter, match=message):
        parse("up", config(text))


def test_up_passes_a_file_on_to_its_children(tiny, tmp_path, config):
    adapter = tiny_models.write_adapter(tmp_path / "my adapter.gguf")
    file = config(f"slots = 3\nroute = 'remote'\nexact = true\nrope-scale = 2\nlora = ['{adapter}']")
    with kvrelay.LocalCluster(tiny(), config=file.partition("=")[2], exact=False, ctx=512) as cluster:
        assert cluster.client.generate("hello", max_tokens=1).trace.route == "remote"
        for worker in cluster.client.status().workers:
            parts = worker.fingerprint
            assert (worker.slots, parts["exact"], parts["rope"]) == (3, "false", "rope_freq_scale=0.5")
            assert parts["lora"].endswith(":1.0")
