"""SmolVLM-256M-Instruct, converted by llama.cpp's own converter.

KVRELAY_TORCH_PYTHON names a Python that has torch, transformers, sentencepiece and pillow.
"""

import os
import subprocess
import tarfile

import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from llama_source import source_archive
from pictures import asking, image_drift, saved
from support import Pair

pytestmark = [pytest.mark.optin, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    if not (python := os.environ.get("KVRELAY_TORCH_PYTHON")):
        pytest.skip("set KVRELAY_TORCH_PYTHON to a Python that can run llama.cpp's converter")
    folder = tmp_path_factory.mktemp("smolvlm")
    with tarfile.open(source_archive(folder)) as archive:
        archive.extractall(folder, filter="data")
    (converter,) = folder.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py")
    source = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns=["onnx/*"])
    files = folder / "smolvlm.gguf", folder / "mmproj-smolvlm.gguf"
    for path, flags in zip(files, ([], ["--mmproj"]), strict=True):
        subprocess.run([python, converter, source, "--outtype", "q8_0", "--outfile", path, *flags], check=True)
    return files


def disc(colour):
    image = Image.new("RGB", (1024, 256), "white")
    ImageDraw.Draw(image).ellipse((400, 16, 624, 240), colour)
    return saved(image)


def test_it_sees_across_a_handoff(rig, smolvlm):
    model, mmproj = smolvlm
    # Exact, since on real weights only equality tells right state from wrong.
    pair = Pair.start(rig, model, prefill={"mmproj": str(mmproj), "threads": 2}, exact=True, slots=1, ctx=2048)

    def ask(colour, question):
        messages = asking(disc(colour), question)
        answer = pair.client.generate(messages=messages, temperature=0, max_tokens=20, logprobs=5)
        assert (answer.trace.route, answer.trace.decode_evaluated, answer.trace.fallbacks) == ("remote", 0, [])
        return answer, pair.client.tokenize(messages=messages)

    red, prompt = ask("red", "What colour is the circle?")
    assert "red" in red.text.lower()
    assert red.trace.images_encoded == sum(token < 0 for token in prompt) // 64 > 1
    assert image_drift(model, mmproj, prompt, [disc("red")], red) < 1e-5
    shape, _ = ask("red", "What shape is in the picture?")
    assert ("circle" in shape.text.lower(), shape.trace.images_encoded) == (True, 0)
    blue, _ = ask("blue", "What colour is the circle?")
    assert ("blue" in blue.text.lower(), blue.trace.images_encoded) == (True, red.trace.images_encoded)
