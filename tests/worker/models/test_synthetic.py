"""The models that `--model synthetic:NAME` writes."""

import dataclasses
import math

import numpy as np
import pytest

from kvrelay_common.words import COMMON_WORDS
from kvrelay_worker.engine.reference import Reference
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import synthetic


def test_a_model_is_written_once_and_always_alike(tmp_path, monkeypatch):
    written = []
    for home in ("a", "a", "b"):
        monkeypatch.setenv("KVRELAY_HOME", str(tmp_path / home))
        files = synthetic.resolve("wide-state")
        written.append((files.paths[0].stat().st_mtime_ns, files.paths[0].read_bytes()))
    assert (files.name, written[0] == written[1], written[0][1] == written[2][1]) == ("wide-state", True, True)
    with pytest.raises(ModelError, match="choose from wide-vocab, wide-state, 8b, moe"):
        synthetic.resolve("../7b")


def test_a_quantized_mixture_answers_in_words_of_one_token(tmp_path):
    small = {"n_vocab": 2000, "layers": 2, "heads": 2, "kv_heads": 1, "width": 64, "feed_forward": 64, "experts": 16}
    synthetic.write(dataclasses.replace(synthetic.MODELS["moe"], **small), tmp_path / "moe.gguf")
    weights = Weights([tmp_path / "moe.gguf"])
    prompt = weights.vocabulary.tokenize("".join(f" {word}" for word in COMMON_WORDS), parse_special=False)
    assert len(prompt) == len(COMMON_WORDS)
    with Reference(weights, 256) as reference:
        logits = reference.prefill(prompt).copy()
    assert (3 < logits.std() < 7, np.count_nonzero(logits[:261]), logits.argmax() >= 261) == (True, 0, True)


@pytest.mark.parametrize(("name", "billions"), [("8b", 8.03), ("moe", 30.53)])
def test_the_full_sizes(name, billions):
    count = sum(math.prod(tensor.shape) for tensor in synthetic._tensors(synthetic.MODELS[name]))
    assert count / 1e9 == pytest.approx(billions, abs=0.01)
