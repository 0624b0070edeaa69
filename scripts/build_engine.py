"""Compiles the locked llama-cpp-python into a wheel, as engine.cmake describes, and shows how far it has come.

CMAKE_ARGS reaches llama.cpp's build. This needs only Python with pip, and a C++ compiler.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LOCK = ROOT / "requirements.lock"
PACKAGE = "llama-cpp-python"
PIP = (sys.executable, "-m", "pip")

# Files for other C programs to link with. libggml-base is loaded by its numbered name.
_LEFT_OUT = ("/include", "/llama_cpp/lib/cmake", "/llama_cpp/lib/pkgconfig", "libggml-base.so", "libggml-base.dylib")
_NINJA_STEP = re.compile(r"\s*\[(\d+)/(\d+)\] ")
_ERROR = re.compile(r"\berror\b[: ]|Killed", re.IGNORECASE)
_PROGRESS_INTERVAL_S = 10
_ERROR_LINES = 15


def locked_version() -> str:
    (version,) = re.findall(rf"(?m)^{PACKAGE}==(\S+)", LOCK.read_text())
    return str(version)


def build_wheel(folder: Path, cmake_args: str) -> Path:
    """Returns the wheel, which it puts in `folder`. If the build fails, this exits with the cause and keeps the log."""
    if not os.environ.get("CXX") and not any(map(shutil.which, ("c++", "g++", "clang++"))):
        sys.exit("llama.cpp needs a C++ compiler. On Debian or Ubuntu: sudo apt-get install build-essential")
    settings = {
        "cmake.define.CMAKE_PROJECT_INCLUDE": ROOT / "scripts/engine.cmake",
        "wheel.exclude": ";".join(_LEFT_OUT),
    }
    scratch = Path(tempfile.mkdtemp(prefix="kvrelay-engine-"))
    command = [
        *PIP,
        *("wheel", "--verbose", "--no-deps", "--wheel-dir", str(scratch)),
        # A wheel from pip's cache or from an index was compiled with other flags.
        *("--no-cache-dir", "--no-binary", PACKAGE),
        *(f"--config-settings={name}={value}" for name, value in settings.items()),
        f"{PACKAGE}=={locked_version()}",
    ]
    environment = {**os.environ, "CMAKE_ARGS": cmake_args, "NINJA_STATUS": "[%f/%t] "}
    # Ninja would look for the job server of the make that started us, whose pipe it does not inherit.
    environment.pop("MAKEFLAGS", None)
    described = f"llama.cpp with {cmake_args}" if cmake_args else "llama.cpp"
    print(f"Downloading and compiling {described}. The log: {scratch / 'log'}", flush=True)
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as pip:
        _follow(pip.stdout or (), scratch / "log")
    if pip.returncode:
        sys.exit(f"{_cause(scratch / 'log')}\nllama.cpp was not compiled. The whole log: {scratch / 'log'}")
    (wheel,) = scratch.glob("*.whl")
    folder.mkdir(parents=True, exist_ok=True)
    shutil.move(wheel, folder / wheel.name)
    shutil.rmtree(scratch)
    return folder / wheel.name


def _follow(output: Iterable[str], log_path: Path) -> None:
    """Logs the build's output, and prints the step that it has reached: the first, the last, and some between."""
    started_at, next_report_at = time.monotonic(), 0.0
    with log_path.open("w", buffering=1) as log:
        for line in output:
            log.write(line)
            step, now = _NINJA_STEP.match(line), time.monotonic()
            if step and (now >= next_report_at or step[1] == step[2]):
                minutes, seconds = divmod(int(now - started_at), 60)
                print(f"  {minutes}:{seconds:02}  step {step[1]} of {step[2]}", flush=True)
                next_report_at = now + _PROGRESS_INTERVAL_S


def _cause(log_path: Path) -> str:
    """The log from its first error on. pip's own last words are the same for every failure."""
    lines = [line for line in log_path.read_text().splitlines() if not _NINJA_STEP.match(line)]
    first = next((index for index, line in enumerate(lines) if _ERROR.search(line)), -_ERROR_LINES)
    return "\n".join(lines[first:][:_ERROR_LINES])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the wheel goes")
    parser.add_argument("--portable", action="store_true", help="for every CPU of this architecture, not only this one")
    options = parser.parse_args()
    portable = "-DGGML_CPU_ALL_VARIANTS=ON" if options.portable else ""
    print("Wrote", build_wheel(options.folder, f"{portable} {os.environ.get('CMAKE_ARGS', '')}".strip()))


if __name__ == "__main__":
    main()
