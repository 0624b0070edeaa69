"""Which GPUs `kvrelay up` gives to each of its workers."""

import pytest

from kvrelay_cli import sharing
from kvrelay_worker.engine import library


@pytest.mark.parametrize(
    ("gpus", "workers", "given", "expected"),
    [
        (2, 2, {}, [("G0", 1), ("G1", 1)]),
        (5, 2, {}, [("G0,G1,G2", 1), ("G3,G4", 1)]),
        (1, 2, {}, [("G0", 2), ("G0", 2)]),
        (2, 3, {}, [("G0", 2), ("G1", 1), ("G0", 2)]),
        (4, 2, {"device": ("G3", "G1")}, [("G3", 1), ("G1", 1)]),
        (2, 2, {"override_tensor": ("exps=CPU",), "fit_share": 3}, [("G0", 3), ("G1", 3)]),
        (2, 2, {"override_tensor": ("exps=G1",)}, [("G0,G1", 2), ("G0,G1", 2)]),
        (2, 2, {"tensor_split": (3, 1)}, [("G0,G1", 2), ("G0,G1", 2)]),
        (2, 2, {"device": ("none",)}, [("none", None), ("none", None)]),
        (2, 1, {}, [("", None)]),
        (0, 2, {}, [("", None), ("", None)]),
    ],
)
def test_each_worker_gets_its_share(monkeypatch, gpus, workers, given, expected):
    monkeypatch.setattr(sharing, "gpu_names", lambda: [f"G{index}" for index in range(gpus)])
    flags = sharing.share_machine(workers, given)
    assert [(",".join(each.get("device", ())), each.get("fit_share")) for each in flags] == expected


def test_a_back_end_that_loads_at_run_time_is_asked(monkeypatch):
    monkeypatch.setattr(library, "default_gpus", lambda: [library.Device("Vulkan0", True, 0)])
    monkeypatch.setenv("GGML_BACKEND_PATH", "libggml-vulkan.so")
    assert sharing.gpu_names() == ["Vulkan0"]
