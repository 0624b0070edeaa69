"""Stands in for pip and the compiler. A wheel is a JSON file, and installing it makes empty libraries beside this."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

CUDA_ERROR = "CMake Error at ggml-cuda/CMakeLists.txt: CUDA Toolkit not found"


def install(site, version, backends, cmake_args=None):
    for old in site.glob("llama_cpp*"):
        shutil.rmtree(old)
    (libraries := site / "llama_cpp/lib").mkdir(parents=True)
    (metadata := site / f"llama_cpp_python-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: llama-cpp-python\nVersion: {version}\n")
    for name in ("base", "cpu", *backends):
        (libraries / f"libggml-{name}.so.1").touch()
    if cmake_args is not None:
        (libraries / "cmake_args.txt").write_text(cmake_args)


def compile_wheel(site, arguments):
    flags = os.environ["CMAKE_ARGS"]
    if "CUDA" in flags and (site / "no-toolkit").exists():
        sys.exit("\n".join(["-- Configuring"] * 50 + [CUDA_ERROR] + ["pip's advice"] * 50))
    print("".join(f"  [{step}/60] /usr/bin/c++ -c file.cpp\n" for step in range(1, 61)))
    backends = ["rpc", *re.findall("ggml_(cuda|vulkan)=on", flags.lower())]
    wheel = Path(arguments[arguments.index("--wheel-dir") + 1], "llama_cpp_python.whl")
    wheel.write_text(json.dumps([arguments[-1].partition("==")[2], backends, flags]))


if __name__ == "__main__":
    site, arguments = Path(__file__).parent, sys.argv[1:]
    if arguments[0] == "wheel":
        with (site / "compiles").open("a") as compiles:
            print(*arguments, file=compiles)
        compile_wheel(site, arguments)
    elif "--requirement" in arguments:
        shutil.copy(arguments[arguments.index("--requirement") + 1], site / "requirements")
    elif "--force-reinstall" in arguments or not any(site.glob("llama_cpp*")):
        install(site, *json.loads(Path(arguments[-1]).read_text()))
