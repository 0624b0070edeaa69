"""The protos as general tools see them: grpcurl through reflection, and buf's checks."""

import json
import shutil
import subprocess

import pytest

from tools import ROOT, program

SERVICE = "kvrelay.v1.InferenceService"


def grpcurl(address, *arguments, request=None):
    data = ["-d", json.dumps(request)] if request else []
    return subprocess.run(
        [program("grpcurl"), "-plaintext", *data, address, *arguments], capture_output=True, text=True
    )


def test_grpcurl_lists_and_describes(pair):
    address = pair.coordinator.address
    assert {SERVICE, "grpc.health.v1.Health"} <= set(grpcurl(address, "list").stdout.split())
    assert f"{SERVICE}.Generate" in grpcurl(address, "list", SERVICE).stdout.split()
    assert "returns ( stream .kvrelay.v1.GenerateResponse )" in grpcurl(address, "describe", SERVICE).stdout
    assert "max_tokens = 4;" in grpcurl(address, "describe", "kvrelay.v1.GenerateRequest").stdout
    assert json.loads(grpcurl(address, "grpc.health.v1.Health/Check").stdout) == {"status": "SERVING"}
    assert "rpc Decode" in grpcurl(pair.decode.address, "describe").stdout


def test_grpcurl_streams_an_answer(pair):
    request = {"prompts": [{"text": "Hello"}], "max_tokens": 8, "sampling": {"temperature": 0, "ignore_eos": True}}
    output = grpcurl(pair.coordinator.address, f"{SERVICE}/Generate", request=request).stdout
    first, *rest = json.loads("[" + output.replace("\n}\n{", "\n},\n{") + "]")
    expected = pair.client.generate("Hello", max_tokens=8, temperature=0, ignore_eos=True)
    assert [token for event in rest for token in event["delta"].get("tokens", [])] == expected.tokens
    assert (first["started"]["model"], rest[-1]["delta"]["trace"]["route"]) == (expected.started.model, "remote")

    refused = grpcurl(pair.coordinator.address, f"{SERVICE}/Generate", request={**request, "max_tokens": -1})
    assert "InvalidArgument" in refused.stderr and "max_tokens must be 0 or more" in refused.stderr


@pytest.mark.parametrize(
    ("replacement", "complaint"),
    [
        ("string field = 3; string hint = 99;", None),
        ("", 'Previously present field "3"'),
        ("bool field = 3;", "changed type"),
        ("string field = 3; string camelCase = 99;", "lower_snake_case"),
    ],
)
def test_the_proto_check_passes_only_additions_in_good_style(tmp_path, replacement, complaint):
    program("buf")
    protos = shutil.copytree(ROOT / "proto", tmp_path / "proto")  # with no git history
    path = protos / "kvrelay" / "v1" / "inference.proto"
    path.write_text(path.read_text().replace("string field = 3;", replacement, 1))
    done = subprocess.run([ROOT / "scripts" / "check_proto.sh", protos], capture_output=True, text=True)
    assert (done.returncode != 0) == bool(complaint), done.stdout + done.stderr
    assert (complaint or "") in done.stdout
