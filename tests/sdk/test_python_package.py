"""sdk/python as a distribution of its own."""

import ast
import json
import subprocess
import sys
import tomllib

import pytest

from tools import ROOT

SDK = ROOT / "sdk" / "python"


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def test_the_sdk_imports_only_grpcio_protobuf_and_the_standard_library():
    """By reading the source, which also finds an import inside a function."""
    imported = set()
    for path in (SDK / "kvrelay").rglob("*.py"):
        for statement in ast.walk(ast.parse(path.read_text())):
            if isinstance(statement, ast.Import):
                imported |= {alias.name for alias in statement.names}
            elif isinstance(statement, ast.ImportFrom) and not statement.level:
                imported |= {f"{statement.module}.{alias.name}" for alias in statement.names}
    packages = {"protobuf" if name.startswith("google.protobuf") else name.partition(".")[0] for name in imported}
    assert packages - sys.stdlib_module_names == {"kvrelay", "grpc", "protobuf"}


def test_the_projects_agree():
    whole, sdk = project(ROOT), project(SDK)
    assert (sdk["version"], sdk["requires-python"]) == (whole["version"], whole["requires-python"])
    assert sdk["dependencies"] == [line for line in whole["dependencies"] if line.startswith(("grpcio>", "protobuf>"))]
    assert json.loads((ROOT / "sdk" / "typescript" / "package.json").read_text())["version"] == whole["version"]


@pytest.mark.optin
@pytest.mark.parametrize("versions", ["newest", "oldest"])
def test_it_installs_alone_from_wheels_and_talks_to_a_cluster(pair, tmp_path, versions):
    def python(*arguments):
        done = subprocess.run([tmp_path / "bin" / "python", "-I", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    floors = [line.replace(">=", "==") for line in project(SDK)["dependencies"] if versions == "oldest"]
    python("-m", "pip", "install", "--only-binary", ":all:", SDK, *floors)
    installed = {package["name"] for package in json.loads(python("-m", "pip", "list", "--format", "json"))}
    assert installed - {"pip", "setuptools", "typing_extensions"} == {"kvrelay-sdk", "grpcio", "protobuf"}

    script = """if True:
        import json, sys, kvrelay
        answer = kvrelay.Client(sys.argv[1]).generate("Hello", max_tokens=5, temperature=0)
        print(json.dumps([kvrelay.__file__, answer.tokens]))
    """
    path, tokens = json.loads(python("-c", script, pair.coordinator.address))
    assert path.startswith(str(tmp_path)) and next(tmp_path.rglob("kvrelay/py.typed"))
    assert tokens == pair.client.generate("Hello", max_tokens=5, temperature=0).tokens
