"""Embeddings and rerank on the two MiniLM models, against llama-server on the same files.

KVRELAY_LLAMA_SERVER names its program, if that is not on PATH. With -s, this prints both sides' CPU time.
"""

import json
import os
import shutil
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

import bert_gguf
from kvrelay_chaos.rig import wait_until

LLAMA_SERVER = os.environ.get("KVRELAY_LLAMA_SERVER") or shutil.which("llama-server")
pytestmark = [pytest.mark.optin, pytest.mark.skipif(not LLAMA_SERVER, reason="llama-server is not installed")]

WORDS = (Path(__file__).parents[2] / "docs/architecture.md").read_text().split()
TEXTS = [" ".join(WORDS[7 * index :][: (8, 20, 60)[index % 3]]) for index in range(96)]


def post(address, route, body):
    request = urllib.request.Request(
        f"http://{address}{route}", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)


@contextmanager
def llama_server(model, flag, log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [LLAMA_SERVER, "-m", model, flag, "-t", "1", "--host", "127.0.0.1", "--port", str(port)]

    def answers():
        try:
            return post(f"127.0.0.1:{port}", "/tokenize", {"content": "a"})
        except OSError:
            return None

    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            wait_until(answers, "llama-server", 60)
            yield f"127.0.0.1:{port}", [process.pid]
        finally:
            process.kill()


def cpu_s(pids):
    family = [one for pid in pids for one in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True))]
    return sum(sum(process.cpu_times()[:2]) for process in family)


def compare(rig, model, flag, ask, tmp_path):
    """Both sides' results for all texts: first in requests of 32, and then one by one from 8 clients."""
    worker, coordinator = rig.worker(model, "both"), rig.coordinator(http="127.0.0.1:0")
    coordinator.wait_ready()
    results = []
    with llama_server(model, flag, tmp_path / "peer.log") as peer, ThreadPoolExecutor(8) as clients:
        ours = coordinator.options["http"], [node.child.process.pid for node in (worker, coordinator)]
        for size in (32, 1):
            seconds = np.zeros(2)
            for side, (address, pids) in [*enumerate([ours, peer])] * 3:
                ask(address, TEXTS[:1])
                batches, before_s = [TEXTS[at : at + size] for at in range(0, len(TEXTS), size)], cpu_s(pids)
                results.append(np.concatenate(list(clients.map(ask, [address] * len(batches), batches))))
                seconds[side] += cpu_s(pids) - before_s
            print(f"\n{flag}, {size} a request: {seconds[0]:.2f} CPU s, and llama-server {seconds[1]:.2f}")
    return np.array(results[::2]), np.array(results[1::2])


def test_embeddings(rig, tmp_path):
    def embed(address, texts):
        return [entry["embedding"] for entry in post(address, "/v1/embeddings", {"input": texts})["data"]]

    model = bert_gguf.convert("sentence-transformers/all-MiniLM-L6-v2", tmp_path / "minilm.gguf")
    ours, theirs = compare(rig, model, "--embedding", embed, tmp_path)
    cosines = (ours * theirs).sum(axis=-1)
    print(f"the least cosine is {cosines.min():.6f}")
    assert cosines.min() > 0.999 > (ours[0, 1:] * theirs[0, :-1]).sum(axis=-1).max()


def test_rerank(rig, tmp_path):
    def rerank(address, texts):
        results = post(address, "/v1/rerank", {"query": "Who checks a handoff?", "documents": texts})["results"]
        return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]

    model = bert_gguf.convert("cross-encoder/ms-marco-MiniLM-L6-v2", tmp_path / "marco.gguf")
    ours, theirs = compare(rig, model, "--reranking", rerank, tmp_path)
    print(f"the scores differ by at most {np.abs(ours - theirs).max():.4f}")
    assert np.abs(ours - theirs).max() < 0.05 < 1 < np.ptp(theirs)
