"""Installs requirements.lock and this clone into the running Python's environment.

llama.cpp is compiled only if the installed build will not do: with CMAKE_ARGS, or else with that build's flags.
No build loses a back end, such as CUDA, except through `make engine` with CMAKE_ARGS set.
"""

import argparse
import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from build_engine import LOCK, PACKAGE, PIP, ROOT, build_wheel, locked_version

# These need no flag.
_DEFAULT_BACKENDS = {"base", "cpu", "rpc", *(("metal", "blas") if sys.platform == "darwin" else ())}
_INSTALL = (*PIP, "install", "--quiet", "--no-deps")


class Build(NamedTuple):
    """An installed llama-cpp-python."""

    version: str
    backends: set[str]
    # None if it was compiled by pip alone.
    cmake_args: str | None


def installed_build() -> Build | None:
    try:
        package = importlib.metadata.distribution(PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        return None
    folder = Path(str(package.locate_file("llama_cpp/lib")))
    backends = {re.split(r"[-.]", path.name)[1] for path in folder.glob("libggml-*")}
    record = folder / "cmake_args.txt"
    return Build(package.version, backends, record.read_text() if record.exists() else None)


def _turned_on(cmake_args: str) -> set[str]:
    """The GGML_ options that these flags turn on, as their back ends are named. Of two values the last counts."""
    values = dict(re.findall(r"-d\s*ggml_(\w+)(?::bool)?=[\"']?(\w*)", cmake_args.lower()))
    return {name for name, value in values.items() if value in ("on", "1", "true", "yes", "y")}


def flags_to_compile(installed: Build | None, given: str | None, is_forced: bool) -> str | None:
    """The CMAKE_ARGS for a new build, or None to keep the installed one. Exits rather than drop a back end unasked."""
    if installed is None or (is_forced and given is not None):
        return given or ""
    flags = given or installed.cmake_args or ""
    has_other_flags = bool(given) and flags.split() != (installed.cmake_args or "").split()
    must_compile = is_forced or has_other_flags or installed.version != locked_version()
    lacks_rpc = "rpc" not in installed.backends and installed.cmake_args is None
    if not must_compile and not lacks_rpc:
        return None
    if not (lost := sorted(installed.backends - _DEFAULT_BACKENDS - _turned_on(flags))):
        return flags
    names = " and ".join(lost)
    command = f"CMAKE_ARGS='{' '.join(f'-DGGML_{name.upper()}=on' for name in lost)}' make engine"
    if must_compile:
        sys.exit(
            f"The installed llama.cpp has {names}, which a new build would lack. Nothing was changed.\n"
            f"To keep {names}, run this with any other flags that you need: {command}\n"
            "For the CPU alone: CMAKE_ARGS= make engine"
        )
    print(f"Keeping the installed llama.cpp, which has {names} but no RPC back end. To add that: {command}")
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="compile llama.cpp even if the installed build will do")
    flags = flags_to_compile(installed_build(), os.environ.get("CMAKE_ARGS"), parser.parse_args().compile)
    with tempfile.TemporaryDirectory() as scratch:
        others = Path(scratch, "requirements.txt")
        others.write_text(re.sub(rf"(?m)^{PACKAGE}==.*", "", LOCK.read_text()))
        print("Installing the Python packages.", flush=True)
        # They download while llama.cpp compiles.
        with subprocess.Popen([*_INSTALL, "--requirement", others, "--editable", ROOT]) as packages:
            wheel = None if flags is None else build_wheel(Path(scratch), flags)
            if wheel and packages.poll() is None:
                print("Waiting for the Python packages.", flush=True)
        if wheel and subprocess.run([*_INSTALL, "--force-reinstall", wheel]).returncode:
            sys.exit("pip could not install llama.cpp.")
        if packages.returncode:
            sys.exit("pip could not install the Python packages.")


if __name__ == "__main__":
    main()
