"""Writes a random model of any architecture, with the test program that llama.cpp's source has for that.

The program is compiled against the installed libraries. llama.cpp's `common` library takes minutes to build, and
writing models needs only its logger, so the rest is left unlinked.
"""

import subprocess
import tarfile
from pathlib import Path

import llama_cpp

from llama_source import source_archive


def write_models(folder):
    """Returns the paths of the models, which are named ARCHITECTURE-dense.gguf and ARCHITECTURE-moe.gguf."""
    with tarfile.open(source_archive(folder)) as archive:
        wanted = [
            member for member in archive if member.name.endswith((".h", "/common/log.cpp", "/test-llama-archs.cpp"))
        ]
        archive.extractall(folder, wanted, filter="data")
    source, libraries = next(folder.glob("*/vendor/llama.cpp")), Path(llama_cpp.__file__).with_name("lib")
    includes = [f"-I{source / path}" for path in ("common", "include", "ggml/include", "vendor")]
    (stand_in := folder / "stand_in.cpp").write_text("bool tty_can_use_colors() { return false; }")
    units = [
        source / "tests/test-llama-archs.cpp",
        source / "common/log.cpp",
        stand_in,
        "-Dcommon_init=llama_backend_init",
    ]
    linked = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml", min(libraries.glob("libggml-base.*"))]
    unlinked = ["-no-pie", "-Wl,--unresolved-symbols=ignore-in-object-files"]
    program = folder / "architectures"
    subprocess.run(["c++", "-std=c++17", "-w", *includes, *units, *linked, *unlinked, "-o", program], check=True)
    subprocess.run([program, "--seed", "1", "--out", folder], check=True)
    return sorted(folder.glob("*.gguf"))
