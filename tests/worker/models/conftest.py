import pytest

from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import resolve


@pytest.fixture(autouse=True)
def home(request, tmp_path, monkeypatch):
    """An empty cache for each test. The real model stays in the user's, where other tests find it too."""
    if not request.node.get_closest_marker("real_model"):
        monkeypatch.setenv("KVRELAY_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def refusal():
    """refusal(spec) is the message that `resolve` refuses it with."""

    def message(spec):
        with pytest.raises(ModelError) as caught:
            resolve(str(spec))
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return message
