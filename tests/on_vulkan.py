"""A pytest plugin that puts some of each test's workers on Vulkan, and leaves the others on the CPU.

usage: pytest -p on_vulkan --vulkan decode,both TESTS, after scripts/build_vulkan.sh

The first, third and so on of those roles get Mesa's software device, so that handoffs, pulls and failovers
cross back ends. `--vulkan all` gives it to every worker, for tests that demand equal bits.
For a real GPU, set VK_ICD_FILENAMES to its driver's file.

Run as a module, this starts another module with the back end loaded.
"""

import os
import runpy
import sys
from pathlib import Path

BACKEND = Path(__file__).parents[1] / ".tools/vulkan/libggml-vulkan.so"
# A software device's memory is RAM, which the pool must not fill. It is slow, and stops to compile a shader at times.
_DEFAULTS = {"ctx": 16384, "slots": 8, "batch_size": 256, "hang_timeout": 60}
_started = []


def pytest_addoption(parser):
    parser.addoption("--vulkan", default="decode,both", help="The roles whose workers run on Vulkan.")


def pytest_configure(config):
    from kvrelay_chaos.rig import WorkerNode

    if not BACKEND.exists():
        sys.exit(f"{BACKEND} is missing: run scripts/build_vulkan.sh")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    plain_command, roles = WorkerNode._command, config.getoption("--vulkan").split(",")

    def command(node):
        if roles != ["all"] and (node.options["role"] not in roles or node.name[-1] in "13579"):
            return plain_command(node)
        # Naming the device makes its absence an error.
        node.options = {**_DEFAULTS, **node.options, "device": ["Vulkan0"], "gpu_layers": 999}
        _started.append(node.name)
        return ["on_vulkan", *plain_command(node)]

    WorkerNode._command = command


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{len(_started)} workers were started on Vulkan")


if __name__ == "__main__":
    os.environ["GGML_BACKEND_PATH"] = str(BACKEND)
    os.environ.setdefault("VK_ICD_FILENAMES", str(next(BACKEND.parent.glob("conda/share/vulkan/icd.d/lvp_icd.*"))))
    os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", "0")  # llama.cpp passes over a software device unless it is named
    # With 16-bit arithmetic, even an unsplit run of the tiny Gemmas differs from the CPU's by more than TOLERANCE.
    os.environ["GGML_VK_DISABLE_F16"] = "1"
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
