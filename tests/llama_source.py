"""The source archive of the pinned llama-cpp-python. pip fetches it, unless KVRELAY_LLAMA_ARCHIVE names a copy."""

import os
import subprocess
import sys
from importlib.metadata import version


def source_archive(folder):
    if archive := os.environ.get("KVRELAY_LLAMA_ARCHIVE"):
        return archive
    pinned = f"llama-cpp-python=={version('llama-cpp-python')}"
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python"]
    subprocess.run([*pip, "--dest", folder, pinned], check=True)
    return next(folder.glob("*.tar.gz"))
