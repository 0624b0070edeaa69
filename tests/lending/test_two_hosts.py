"""In network namespaces, with limits on memory: a model that loads on neither of two hosts is served by both."""

import json
from pathlib import Path

import pytest

from commandline import make_certs
from deploy.hosts import Network
from kvrelay_chaos.rig import wait_until
from kvrelay_worker.models import synthetic
from support import TOLERANCE

pytestmark = [pytest.mark.optin, pytest.mark.timeout(600)]

LIMIT_BYTES = 1100 << 20
# 1.2 GiB.
DIMENSIONS = synthetic.Dimensions(n_vocab=1024, layers=10, heads=16, kv_heads=4, width=2048, feed_forward=8192)
MODEL = "/shared/large.gguf"
# The limit counts what a process allocates, and so no mapped file.
WORKER = ["worker", "--model", MODEL, "--no-mmap", "--ctx=512", "--threads=1", "--fit-target=64", "--cache-ram=16M"]
ENVIRONMENT = {"KVRELAY_HOME": "/home"}


def command(host, *arguments):
    limit = [] if host.name == "head" else ["prlimit", f"--data={LIMIT_BYTES}"]
    return [*limit, "kvrelay", *arguments, f"--tls-dir=/shared/{host.name}"]


def start(host, *arguments):
    return host.start(command(host, *arguments), "0:0", ENVIRONMENT)


def received_bytes(host):
    lines = Path(f"/proc/{host.pid}/net/dev").read_text().splitlines()
    return next(int(line.partition(":")[2].split()[0]) for line in lines if "eth0:" in line)


def test_a_model_that_loads_on_neither_host_is_served_by_both(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    synthetic.write(DIMENSIONS, shared / "large.gguf")
    assert (shared / "large.gguf").stat().st_size > LIMIT_BYTES
    make_certs(shared, "head", "main", "lender")
    with Network(tmp_path, {"/shared": shared}) as network:
        head, main, lender = (network.add(name) for name in ("head", "main", "lender"))
        for host in (main, lender):
            for flags, error in (([], "does not fit in memory"), (["--fit=off"], "cannot load")):
                alone = host.run(command(host, *WORKER, *flags), environment=ENVIRONMENT)
                assert (alone.returncode, error in alone.stderr) == (1, True), alone.stderr

        start(lender, "lend", "--listen=0.0.0.0:50052", "--threads=1")
        worker = start(main, *WORKER, "--listen=0.0.0.0:50061", "--rpc=lender:50052", "--rpc-wait=5")
        start(head, "coordinator", "--workers=main:50061")

        def wait_for(*states):
            def look():
                done = head.run(command(head, "status", "--json"))
                (status,) = json.loads(done.stdout)["workers"] if done.returncode == 0 else [{"lenders": []}]
                return (
                    status if (status.get("state"), *(each["state"] for each in status["lenders"])) == states else None
                )

            try:
                return wait_until(look, str(states), 200)
            except TimeoutError as error:
                error.add_note(worker.log())
                raise

        def largest_difference():
            verify = command(head, "verify", "--max-tokens=8", "--prompt=the tide turns at noon", "--json")
            return json.loads(head.output(verify, environment=ENVIRONMENT))["max_difference"]

        weight_bytes = wait_for("ready", "ready")["lenders"][0]["sent_weight_bytes"]
        assert LIMIT_BYTES / 2 < weight_bytes < min(received_bytes(lender), LIMIT_BYTES)
        assert largest_difference() < TOLERANCE

        with network.partition(lender):
            assert wait_for("loading", "unreachable")["lenders"][0]["address"] == "lender:50052"
            wait_until(lambda: "waiting for lender:50052, since without" in worker.log(), "a try without it", 100)
            before_bytes = received_bytes(lender)
        wait_for("ready", "ready")
        restart_bytes = received_bytes(lender) - before_bytes
        print(f"{weight_bytes} bytes of weights on the lender, and {restart_bytes} bytes for a restart")
        assert restart_bytes < 0.05 * weight_bytes
        assert largest_difference() < TOLERANCE
