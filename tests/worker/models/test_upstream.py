"""Our files against those of llama.cpp's convert_hf_to_gguf.py. upstream.py tells how the facts were recorded."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from kvrelay_worker.engine.reference import Reference
from kvrelay_worker.models import DEFAULT_MODEL, resolve
from worker.models import sources, upstream


def assert_as_recorded(name, spec):
    ours, theirs = upstream.facts(*resolve(spec).paths), json.loads(upstream.RECORD.read_text())[name]
    # Upstream computes these in float32 throughout; we round once, at the end.
    assert ours.pop("rope_divisors") == pytest.approx(theirs.pop("rope_divisors"), rel=1e-6)
    assert ours == theirs


@pytest.mark.parametrize("name", sources.VARIANTS)
def test_small_source_models_match_the_record(tmp_path, name):
    assert_as_recorded(name, str(sources.write(tmp_path / name, **sources.VARIANTS[name])))


@pytest.mark.real_model
def test_the_default_model_matches_the_record():
    assert_as_recorded("default", DEFAULT_MODEL)


def tokens_and_logits(path):
    with upstream.loaded(path) as weights, Reference(weights, 1024) as reference:
        tokens = weights.vocabulary.tokenize(upstream.TRICKY_TEXT * 2, parse_special=True)
        return tokens, reference.logits(tokens[:-32], tokens[-32:])


@pytest.mark.optin
@pytest.mark.real_model
def test_the_default_model_gives_the_tokens_and_logits_of_the_upstream_file():
    theirs = os.environ.get("KVRELAY_UPSTREAM_GGUF")
    if not theirs:
        pytest.skip("set KVRELAY_UPSTREAM_GGUF to the default model as convert_hf_to_gguf.py --outtype q8_0 writes it")
    tokens, logits = tokens_and_logits(*resolve(DEFAULT_MODEL).paths)
    expected_tokens, expected_logits = tokens_and_logits(Path(theirs))
    assert tokens == expected_tokens
    assert np.isfinite(logits).all()
    np.testing.assert_array_equal(logits, expected_logits)
