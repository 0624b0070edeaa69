"""`kvrelay up` with a command line that was written for llama-server."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

import kvrelay
from kvrelay_cli.commands import up
from kvrelay_cli.options import llama_server


def parse(line):
    with up.command.make_context("up", shlex.split(line)) as context:
        llama_server.apply(values := context.params)
    return {name: value for name, value in values.items() if name not in ("host", "port", "hf_repo", "hf_file")}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-m a.gguf -a x,y --jinja -cb -kvu --no-webui --threads-http 4 -to 600", "--model a.gguf --alias x,y"),
        ("-hf org/repo:Q8_0", "--model hf:org/repo:Q8_0"),
        ("--hf-repo org/repo --hf-file q/m.gguf", "--model hf:org/repo:q/m.gguf"),
        ("--host ::1", "--http [::1]:8080"),
        ("--host 0.0.0.0 --port 8012", "--http 0.0.0.0:8012 --grpc 127.0.0.1:0"),
        ("--port=81 --grpc localhost:82", "--http 127.0.0.1:81 --grpc localhost:82"),
        ("--metrics --slots -fa -c4096 -t -1 -np -1 -mg 0", "--ctx 4096"),
        ("--metrics 127.0.0.1:9 --slots 3 -fa off", "--metrics=127.0.0.1:9 --parallel=3 --flash-attn=off"),
        ("-n -1 -s 7 -nkvo -sm row --ctx_size 9", "--seed 7 --no-kv-offload --split-mode row --ctx 9"),
        ("--predict=5 --embeddings --rerank", "--n-predict 5 --embedding --reranking"),
        ("-md d.gguf --spec-type draft-simple --spec-draft-n-max 4", "--speculate draft:d.gguf --draft-max 4"),
        ("--spec-type ngram-mod --no-mmproj -cram 0", "--speculate ngram --mmproj none --cache-ram 0"),
        ("--typical 0.5 --mirostat-lr 0.2 --reasoning-format auto", "--typical-p 0.5 --mirostat-eta 0.2"),
        ("--reasoning-budget-message -v --api-key --numa", "--reasoning-budget-message=-v --api-key=--numa"),
    ],
)
def test_a_pasted_line_means_what_ours_does(theirs, ours):
    assert parse(theirs) == parse(ours) != parse("")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--numa distribute", "has no --numa. See the table .* docs/flags.md"),
        ("-mg 1", "has no -mg: name the GPU with --device"),
        ("-nocb", "has no -nocb"),
        ("-sp", "has no -sp"),
        ("--no-jinja", "has no --no-jinja"),
        ("--spec-type draft-eagle3", "has no --spec-type: --speculate takes"),
        ("--cache-rom 3", "the nearest flag is --cache-ram"),
        ("--cache-reuse", "--cache-reuse needs a value"),
        ("-m a.gguf -hf org/repo", "not both"),
        ("--port 65536", "65536"),
        ("-m a.gguf b.gguf", "unexpected extra argument"),
    ],
)
def test_what_we_lack_is_named(line, message):
    with pytest.raises(click.UsageError, match=message):
        parse(line)


def test_the_more_direct_of_two_spellings_wins(monkeypatch):
    monkeypatch.setenv("KVRELAY_PORT", "81")
    monkeypatch.setenv("KVRELAY_MODEL", "a.gguf")
    assert (parse("")["http"], parse("--http off")["http"]) == ("127.0.0.1:81", None)
    assert parse("-hf org/repo")["model"] == "hf:org/repo"
    monkeypatch.setenv("KVRELAY_PORT", "tcp://10.96.0.7:8080")
    assert parse("")["http"] == "127.0.0.1:8080"


def test_the_table_in_the_docs_is_whole():
    page = (Path(__file__).parents[2] / "docs/flags.md").read_text()
    known = {*llama_server.TRANSLATED, *llama_server.INSTEAD}
    known |= {*llama_server.UNNEEDED_SWITCHES, *llama_server.UNNEEDED_WITH_VALUE}
    assert known - set(re.findall(r"(?<![\w-])--?\w[\w-]*", page)) == set()


def test_a_pasted_line_serves(tiny):
    line = "-a mine -c 512 -np 2 -ngl 99 --jinja --metrics --port 0 --temp 0 --dry-multiplier 9 --dry-allowed-length 0"
    command = [sys.executable, "-m", "kvrelay_cli", "up", "-m", tiny(), *line.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            with kvrelay.Client(server.stdout.readline().split("gRPC on ")[1].split(",")[0]) as client:

                def answer(**fields):
                    return client.generate("ab" * 20, model="mine", max_tokens=100, ignore_eos=True, **fields).tokens

                assert answer() == answer(dry_multiplier=9, dry_allowed_length=0) != answer(dry_multiplier=0)
        finally:
            server.terminate()
