"""Lenders, a model with layers enough to split, and the cluster's credentials."""

import pytest

from commandline import make_certs
from kvrelay_chaos.lender_node import LenderNode
from kvrelay_worker.models import synthetic


@pytest.fixture(scope="session")
def layered(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "layered.gguf"
    dimensions = synthetic.Dimensions(
        n_vocab=1024, layers=8, heads=2, kv_heads=1, head_width=32, width=64, feed_forward=128
    )
    synthetic.write(dimensions, path)
    return path


@pytest.fixture(scope="session")
def credentials(tmp_path_factory):
    folder = make_certs(tmp_path_factory.mktemp("certs"), "node")
    (folder / "token").write_text("token-5d20e6\n")
    return {"tls_dir": str(folder / "node"), "cluster_token_file": str(folder / "token")}


def _lenders(folder):
    nodes = []

    def start(**options):
        nodes.append(LenderNode(f"lender-{len(nodes)}", folder, options))
        return nodes[-1]

    yield start
    for node in nodes:
        node.kill()
    for node in nodes:
        assert "Traceback" not in node.log(), node.log()


@pytest.fixture
def lend(tmp_path):
    """lend(**flags) starts a lender, which the end of the test kills. Ask for it before `rig`, to outlive that."""
    yield from _lenders(tmp_path)


@pytest.fixture(scope="module")
def module_lend(tmp_path_factory):
    yield from _lenders(tmp_path_factory.mktemp("lenders"))
