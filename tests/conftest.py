"""Fixtures that every part of the suite shares."""

import functools

import pytest

from kvrelay_chaos import tiny_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("gemma3") is the path of that family's tiny model; options are those of tiny_models.write."""

    @functools.cache
    def path(family="llama", **options):
        return tiny_models.write(tmp_path_factory.mktemp("model") / f"{family}.gguf", family, **options)

    return path
