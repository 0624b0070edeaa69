import pytest

from deploy.load import TEMPLATE


@pytest.fixture(scope="session")
def model(tiny):
    return tiny(chat_template=TEMPLATE)
